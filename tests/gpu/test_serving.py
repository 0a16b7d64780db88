"""Serving on a GPU, against plain transformers in float32 on the CPU.

Where vLLM is installed, tests/inference/vllm/test_both_backends.py also runs on the GPU.
"""

import asyncio
import shutil
import string
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from inference import devices
from inference.llm import adapters, loading, reward
from inference.model_cache import ModelCache
from inference.protocol import Continuation, Describe, Generate, ModelSource, ModelSpec, RewardRequest, Sampling, Score
from inference.streams import collect
from inference.vllm.plan import GB, LoraCapacity, Placement
from tests.support.tiny import make_tiny_tokenizer, save_tiny_model
from webapp.site import doctor

SHAPE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64, "vocab_size": 320}
FAMILIES = {
    "llama": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64},
    "gemma3_text": {"sliding_window": 16, "num_key_value_heads": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
PROMPTS = "Hi", "The cat sat on the mat, and then", "A long text." * 30


class Engine:
    """The engine without its HTTP server."""

    def __init__(self, runner):
        self.run, self.residency = runner.run, ModelCache(devices.get_memory_budget(for_vllm=True))

    def query(self, query):
        async def run_query():
            async with self.residency.acquire(query.model) as backend:
                return await asyncio.to_thread(getattr(backend, query.name), query)

        return self.run(run_query())

    def complete(self, requests):
        """All at once."""

        async def complete_request(request):
            async with self.residency.acquire(request.model) as backend:
                return (await collect(backend.generate(request)))[0]

        async def complete_all():
            return await asyncio.gather(*map(complete_request, requests))

        return self.run(complete_all())

    def release(self):
        self.run(self.residency.release())


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr("inference.vllm.get_command", list)
    with asyncio.Runner() as runner:
        yield (engine := Engine(runner))
        engine.release()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Half a billion parameters, with the context and the KV cache per token of Llama 3.1 8B."""
    directory, tokenizer = tmp_path_factory.mktemp("large"), make_tiny_tokenizer()
    shape = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 128, "num_key_value_heads": 8}
    config = AutoConfig.for_model("llama", vocab_size=320, max_position_embeddings=2**17, **shape)
    with loading.get_device():
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cpu().save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    torch.cuda.empty_cache()
    return ModelSpec(name="large", kind="causal", source=ModelSource(location=str(directory)), quantize="int8")


def create_base_and_tuned(directory, family="llama", quantize="none", head=None):
    """The adapter is random, and changes the model by much more than rounding does."""
    save_tiny_model(directory / "base", family, initializer_range=0.05, **SHAPE | FAMILIES[family])
    source = ModelSource(location=str(directory / "base"))
    shapes = adapters.get_adaptable_shapes(loading.load_model(source))
    factors = {
        name: (torch.randn(*stack, 8, inputs) * 0.1, torch.randn(*stack, outputs, 8) * 0.1)
        for name, (*stack, outputs, inputs) in shapes.items()
        if name != "lm_head"
    }
    adapters.write(directory / "adapter", factors, source, head)
    base = ModelSpec(name="tiny", kind="reward" if head else "causal", source=source, quantize=quantize)
    return base, base.model_copy(update={"adapter": ModelSource(location=str(directory / "adapter"))})


def build_letters_request(spec, prompt, count=24):
    bias = dict.fromkeys(make_tiny_tokenizer().convert_tokens_to_ids(list(string.ascii_lowercase)), 100)
    return Generate(model=spec, prompt=prompt, logprobs=0, sampling=Sampling(seed=1, max_tokens=count, logit_bias=bias))


@torch.no_grad()
def load_reference(spec):
    """Return the model in float32 on the CPU. A 4-bit spec gets the weights that NF4 keeps, under its adapter."""
    model = loading.load_model(spec.source)
    if spec.quantize in ("int4", "nf4"):
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit

        for layer in model.model.modules():
            if isinstance(layer, torch.nn.Linear):
                packed = quantize_4bit(layer.weight.bfloat16(), quant_type="nf4", compress_statistics=True)
                layer.weight.copy_(dequantize_4bit(*packed))
    if spec.adapter:
        adapters.merge(model, adapters.read(Path(spec.adapter.location), adapters.get_adaptable_shapes(model)))
    return model


@torch.no_grad()
def measure_logprob_error(spec, prompt, tokens):
    """The mean difference of the tokens' log-probabilities from the CPU's."""
    ids, count = loading.load_format(spec.source).encode_prompt(prompt + "".join(t.text for t in tokens)), len(tokens)
    logprobs = load_reference(spec)(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)[range(-count, 0), ids[-count:]]
    return float((logprobs - torch.tensor([token.logprob for token in tokens])).abs().mean())


def assert_equals_the_cpu(engine, base, tuned, tolerance):
    requests = [build_letters_request(spec, prompt) for prompt in PROMPTS for spec in (base, tuned)]
    for request, reply in zip(requests, engine.complete(requests), strict=True):
        assert measure_logprob_error(request.model, request.prompt, reply.tokens) < tolerance
    item = Continuation(context=PROMPTS[1], text=" it went to sleep in the sun")
    [scored] = engine.query(Score(model=tuned, items=[item], logprobs=0))
    assert (
        measure_logprob_error(tuned, item.context, scored.tokens)
        < tolerance
        < measure_logprob_error(base, item.context, scored.tokens)
    )


def get_free_bytes():
    return sum(gpu.free_bytes for gpu in devices.list_gpus())


def test_the_budget_is_the_cards_memory_unless_it_is_set(gpus, monkeypatch):
    monkeypatch.delenv("ENGINE_MEMORY_GB", raising=False)
    assert len(gpus) == torch.cuda.device_count()
    assert devices.get_memory_budget() == pytest.approx(0.9 * torch.cuda.mem_get_info()[1], rel=0.05)
    monkeypatch.setenv("ENGINE_MEMORY_GB", "3")
    assert devices.get_memory_budget() == 3 * GB


@pytest.mark.parametrize(
    ("family", "quantize"), [*((family, "int8") for family in FAMILIES), ("llama", "int4"), ("llama", "nf4")]
)
def test_a_base_and_its_adapter_in_one_batch_equal_the_cpu(engine, tmp_path, family, quantize):
    base, tuned = create_base_and_tuned(tmp_path, family, quantize)
    assert engine.query(Describe(model=base)).device == loading.get_device().type
    assert_equals_the_cpu(engine, base, tuned, 0.04)


def test_tokens_that_are_sampled_on_the_gpu_are_those_sampled_on_the_host(engine, tmp_path):
    base, _ = create_base_and_tuned(tmp_path)
    base = base.model_copy(update={"dtype": "float32"})
    on_gpu = Generate(model=base, prompt=PROMPTS[1], sampling=Sampling(temperature=1, seed=1, max_tokens=24))
    on_host = on_gpu.model_copy(update={"logprobs": 0})  # which needs the logits
    assert len({reply.text for reply in engine.complete([on_gpu, on_host])}) == 1


def test_a_reward_model_equals_the_cpu(engine, tmp_path):
    torch.manual_seed(0)
    _, spec = create_base_and_tuned(tmp_path, head={"score.weight": torch.randn(1, SHAPE["hidden_size"]) * 0.1})
    replies = [("Who naps?", text) for text in PROMPTS]
    on_cpu = reward.RewardBackend(spec.model_copy(update={"dtype": "float32"}), torch.device("cpu"))
    scores = engine.query(RewardRequest(model=spec, items=[Continuation(context=c, text=text) for c, text in replies]))
    assert scores == pytest.approx(on_cpu.score_replies(spec, replies), abs=0.1)


def test_the_default_is_bfloat16_and_int8_only_where_that_does_not_fit(engine, large, monkeypatch):
    expected = "bfloat16" if loading.is_bfloat16_fast() else "float32"
    assert expected in engine.query(Describe(model=large)).serving_path
    engine.release()
    monkeypatch.setenv("ENGINE_MEMORY_GB", "1.2")
    assert "int8" in engine.query(Describe(model=large)).serving_path
    assert len(engine.complete([build_letters_request(large, "Hello", 4)])[0].text) == 4


def test_the_kv_cache_is_sized_from_the_card_and_unloading_gives_all_of_it_back(engine, large):
    engine.query(Describe(model=large))  # CUDA keeps its context and the kernels that have run.
    engine.release()
    before, reserved = get_free_bytes(), torch.cuda.memory_reserved()
    info = engine.query(Describe(model=large))
    assert info.context_length > 16_384
    replies = engine.complete(
        [build_letters_request(large, "x" * 16_000, 8), *(build_letters_request(large, f"{i}", 32) for i in range(64))]
    )
    assert [len(reply.text) for reply in replies] == [8] + [32] * 64
    assert before - get_free_bytes() == pytest.approx(info.memory_bytes, rel=0.25)
    engine.release()
    assert torch.cuda.memory_reserved() - reserved < GB / 8 and reserved < GB / 2
    assert before - get_free_bytes() < GB / 2


@pytest.mark.parametrize("count", [1, 2])
def test_vllm_equals_the_cpu_on_one_gpu_or_two_and_gives_its_memory_back(engine, gpus, monkeypatch, tmp_path, count):
    if not (program := shutil.which("vllm")) or len(gpus) < count:
        pytest.skip(f"it needs vllm and {count} GPUs")
    monkeypatch.setattr("inference.vllm.get_command", lambda: [program, "serve"])
    if count == 2:
        monkeypatch.setattr(
            "inference.vllm.plan.plan_placement", lambda *_: Placement(2, 3 * GB, 4 * GB, GB, lora=LoraCapacity(8, 1))
        )
    assert_equals_the_cpu(engine, *create_base_and_tuned(tmp_path), 0.04)
    loaded = get_free_bytes()
    engine.release()
    assert get_free_bytes() - loaded > GB / 2


def test_doctor_finds_every_device_in_order(gpus):
    checks = list(doctor.run_checks())
    print(doctor.describe_hardware(), *checks, sep="\n")
    assert all(check["ok"] for check in checks)
    assert {f"GPU {gpu.index}" for gpu in gpus} < {check["device"] for check in checks}
