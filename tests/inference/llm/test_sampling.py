from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from inference.protocol import Sampling
from inference.sampling import Sampler

DRAWS = 2000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty"),
    [
        (1.0, 0, 1.0, 1.0),
        (0.7, 0, 0.9, 1.0),
        (1.5, 12, 1.0, 1.0),
        (0.8, 40, 0.6, 1.4),
        (3.0, 3, 1.0, 1.0),
        (2.0, 5000, 0.001, 1.0),
    ],
)
@pytest.mark.parametrize("min_p", [0, 0.1])
def test_tokens_are_drawn_from_the_distribution_that_transformers_defines(temperature, top_k, top_p, penalty, min_p):
    logits, seen = np.random.default_rng(0).normal(0, 3, 700).astype(np.float32), list(range(0, 700, 3))
    steps = [RepetitionPenaltyLogitsProcessor(penalty), TemperatureLogitsWarper(temperature)]
    steps += [TopKLogitsWarper(top_k or 700), TopPLogitsWarper(top_p), MinPLogitsWarper(min_p)]
    expected = LogitsProcessorList(steps)(torch.tensor([seen]), torch.tensor(logits[None]))[0].softmax(0).numpy()
    sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=penalty)
    evenly = SimpleNamespace(random=iter((np.arange(DRAWS) + 0.5) / DRAWS).__next__)
    counts = np.bincount([Sampler(sampling, evenly, seen).choose(logits) for _ in range(DRAWS)], minlength=700)
    np.testing.assert_allclose(counts / DRAWS, expected, atol=1.01 / DRAWS)
    assert not counts[expected == 0].any()


def test_bias_and_penalties_are_added_as_openai_defines_them():
    sampling = Sampling(temperature=0, frequency_penalty=0.5, presence_penalty=1, logit_bias={2: 0.75})
    sampler, logits, chosen = Sampler(sampling, None, prompt=[0]), np.array([3, 1.25, 0], np.float32), []
    for _ in range(4):
        chosen.append(sampler.choose(logits))
        sampler.record_token(chosen[-1])
    assert chosen == [0, 0, 1, 0]  # Token 0 falls to 1.5, then 1.0; token 1 to -0.25.
    assert sampler.choose(logits) == 2
    assert sampler.choose(logits, allowed=np.array([0, 1])) == 0


def test_only_values_that_were_left_out_come_from_the_model():
    model = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    resolved = Sampling(top_k=0, top_p=None, max_tokens=3).apply_defaults(model)
    assert (resolved.temperature, resolved.top_k, resolved.top_p, resolved.max_tokens) == (0.6, 0, 0.95, 3)
    assert Sampling(fallback_temperature=1).apply_defaults().temperature == 1
