import numpy as np
import pytest
import torch

from inference.llm.loading import load_model
from inference.llm.runners.base import Segment
from inference.ngram.queries import Correct
from inference.protocol import Generate, Sampling
from tests.inference.llm.helpers import complete, compute_reference_logits, make_spec, open_backend
from tests.support.requirements import require_model

TEXT = (
    "The harbour froze over in the second week of January, and the fishing boats stayed where they lay. Children "
    "walked out to the lighthouse across the ice, while their parents argued about whether the thaw would come before "
    "the coal ran out. Nobody could remember a colder winter, although the oldest of them said that they could."
)


@pytest.fixture(scope="module")
def spec():
    return make_spec(require_model(), quantize="int8", dtype=None)


@pytest.fixture(scope="module")
def model(spec):
    with open_backend(spec) as model:
        yield model


def test_it_answers_and_stops(model, spec):
    prompt = [{"role": "user", "content": "Hello!"}]
    [reply] = complete(model, Generate(model=spec, prompt=prompt, sampling=Sampling(temperature=0, max_tokens=100)))
    assert "help" in reply.text and "<|" not in reply.text and reply.finish.reason == "stop"


def test_int8_stays_close_to_float32(model, spec):
    ids = model.chat.encode_prompt(TEXT)
    exact = compute_reference_logits(load_model(spec.source), ids).log_softmax(-1)
    logits = model.plan.build().forward([Segment(ids, 0, list(range(8)), len(ids))])
    assert (exact.exp() * (exact - torch.tensor(np.array(logits)).log_softmax(-1))).sum(-1).mean() < 0.01


def test_it_corrects_spelling(model, spec):
    corrections = model.correct(Correct(model=spec, text="It is in teh sea"))
    assert [(c.typed, c.suggestions[0][0]) for c in corrections] == [("teh", "the")]
