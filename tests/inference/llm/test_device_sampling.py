"""The parts of decoding on a GPU that also compute on a CPU: sampling in torch, and the step that a graph replays."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from inference.errors import Refused
from inference.llm.loading import load_model
from inference.llm.runners.base import Segment
from inference.llm.runners.decode_graphs import build_decode_table, run_decode_table
from inference.llm.runners.device_sampling import sample_tokens
from inference.llm.runners.paged import PagedRunner
from inference.llm.scheduler import Scheduler
from inference.llm.sequences import GenerationSequence
from inference.protocol import ModelSource, Sampling
from inference.sampling import Draw, Sampler, log_probabilities, make_rng
from tests.support.tiny import save_tiny_model

GRID = (np.arange(400) + 0.5) / 400


class FixedUniforms:
    def __init__(self):
        self.random = iter(GRID).__next__


@given(
    st.sampled_from([0, 0.3, 1, 4]),
    st.sampled_from([0, 1, 5, 1000]),
    st.sampled_from([0.3, 0.9, 1]),
    st.sampled_from([0, 0.2]),
    st.integers(0, 99),
)
def test_the_distribution_equals_that_of_the_host_sampler(temperature, top_k, top_p, min_p, seed):
    logits = np.random.default_rng(seed).normal(0, 2, 30).astype(np.float32)
    logits[3] = -np.inf
    sampler = Sampler(Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p), FixedUniforms())
    expected = Counter(sampler.choose(logits) for _ in GRID)
    draws = [Draw(temperature, top_k, top_p, min_p, uniform) for uniform in GRID]
    sampled = sample_tokens(torch.from_numpy(logits).expand(len(GRID), -1), draws)
    actual = Counter(result.token for result in sampled)
    assert all(abs(actual[token] - expected[token]) <= 1 for token in range(30)) and 3 not in actual
    assert sampled[0].logprob == pytest.approx(log_probabilities(logits)[sampled[0].token], abs=1e-5)


def test_logits_that_are_not_numbers_are_refused():
    sampler = Sampler(Sampling(), make_rng(0))
    [sampled] = sample_tokens(torch.full((1, 8), torch.nan), sampler.plan_draws(1))
    with pytest.raises(Refused, match="not a number"):
        sampler.accept(sampled)


def test_seeded_samples_equal_the_hosts_beside_drafts_and_rows_that_need_their_logits(tiny_model):
    model = load_model(ModelSource(location=str(tiny_model)))

    def generate(samples_on_device):
        runner = PagedRunner(model, 40)
        runner.samples_on_device, runner.row_cost = samples_on_device, 0.001
        options = [{"temperature": 1}, {"temperature": 0}, {"repetition_penalty": 2}, {"temperature": 0.02}]
        samplings = [Sampling(max_tokens=24, **option) for option in options]
        sequences = [GenerationSequence([5, 6] * 4, s, make_rng(0, i), (), 99) for i, s in enumerate(samplings)]
        scheduler = Scheduler(runner)
        for sequence in sequences:
            scheduler.add(sequence)
        while scheduler.busy:
            scheduler.step()
        return [sequence.tokens for sequence in sequences]

    assert generate(samples_on_device=True) == generate(samples_on_device=False)


def test_a_padded_decoding_step_gives_the_logits_of_a_plain_one(tmp_path):
    model = load_model(ModelSource(location=str(save_tiny_model(tmp_path, "mistral", sliding_window=9))))
    runner = PagedRunner(model, 8)
    runner.forward([Segment([1], 0, [0], 0)])
    for layer in runner.cache.layers:
        for store in layer:
            store.fill_(torch.nan)  # as unwritten memory may be
    runner.forward([Segment(list(range(10, 30)), 0, [5, 2], 0), Segment([7, 8], 0, [3], 0)])
    step = [Segment([40], 20, [5, 2], 1), Segment([41], 2, [3], 1)]
    with torch.no_grad():
        actual = run_decode_table(model, runner.cache, build_decode_table(step))
    np.testing.assert_allclose(actual[:2], runner.forward(step), atol=1e-5)
