"""Training and decoding on a simulated GPU: no step mixes devices, or waits for the device more often than stated."""

import pytest
import torch

from inference.llm import loading
from inference.llm.rollout import RolloutSampler
from inference.protocol import Sampling
from tests.support.simulated_gpu import DEVICE, SimulatedGpu
from tests.support.tuning import make_loop, make_preferences, make_spec, make_unpaired_labels

# For a step of 8 records in one micro-batch. DPO and KTO store each record's reference log-probabilities.
MAX_TRANSFERS_PER_STEP = {"sft": 4, "dpo": 17, "cpo": 7, "kto": 16, "reward": 6}
# Apart from decoding, for 16 rollouts. PPO computes the advantages of each on the host.
MAX_TRANSFERS_PER_ON_POLICY_STEP = {"grpo": 12, "ppo": 40}
MAX_TRANSFERS_PER_DECODING_STEP = 1
NEW_TOKENS = 6


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(loading, "get_device", lambda: DEVICE)
    with SimulatedGpu() as simulated:
        yield simulated


def test_the_simulation_notices_mixed_devices_and_transfers(gpu):
    on_device = torch.ones(3, device=DEVICE) * 2
    assert on_device.device == DEVICE and on_device.sum().item() == 6 and on_device.cpu().device != DEVICE
    assert (gpu.transfers.total(), gpu.transferred_elements) == (2, 4)
    with pytest.raises(AssertionError, match="mixes"):
        on_device + torch.ones(3)


@pytest.mark.parametrize("method", MAX_TRANSFERS_PER_STEP)
def test_a_training_step(gpu, tiny_model, tmp_path, method):
    records = make_unpaired_labels(8) if method == "kto" else make_preferences(8)
    loop, examples = make_loop(method, tiny_model, records, tmp_path)
    assert loop.method.student.model.device == DEVICE
    gpu.reset_counts()
    loop.run_step(examples, 0, 1e-3)
    assert gpu.transfers.total() <= MAX_TRANSFERS_PER_STEP[method], gpu.transfers


@pytest.mark.parametrize("method", MAX_TRANSFERS_PER_ON_POLICY_STEP)
def test_an_on_policy_step_transfers_no_logits(gpu, tiny_model, tmp_path, method):
    def score_length(cases):
        return [float(len(reply["content"].encode())) for _, reply in cases]

    options = {"reward": score_length, "max_new_tokens": NEW_TOKENS, "samples": 4}
    loop, examples = make_loop(method, tiny_model, make_preferences(4), tmp_path, **options)
    loop.run_step(examples, 0, 1e-3)  # The first one also probes the model.
    gpu.reset_counts()
    loop.run_step(examples, 1, 1e-3)
    token_count = len(examples) * 4 * NEW_TOKENS
    assert gpu.transferred_elements <= 4 * token_count, gpu.transfers
    assert gpu.transfers.total() <= NEW_TOKENS + MAX_TRANSFERS_PER_ON_POLICY_STEP[method], gpu.transfers


def test_a_decoding_step_transfers_two_numbers_for_each_sequence(gpu, tiny_model):
    sampler = RolloutSampler(loading.load_model(make_spec(tiny_model).source).to(DEVICE), stop_ids=())
    prompts, sampling = [[5, 6, 7], [8, 9]], Sampling(top_k=50, top_p=0.9, max_tokens=NEW_TOKENS, seed=0)
    sampler.sample(prompts, sampling)
    gpu.reset_counts()
    sampler.sample(prompts, sampling, logprobs=True)
    assert gpu.transfers.total() <= MAX_TRANSFERS_PER_DECODING_STEP * NEW_TOKENS
    assert gpu.transferred_elements == 2 * len(prompts) * NEW_TOKENS
