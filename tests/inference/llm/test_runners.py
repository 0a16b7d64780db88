import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from inference.errors import Refused
from inference.llm import adapters, loading, plan
from inference.llm.adapters import Adapter
from inference.llm.families.checkpoint import CheckpointReader
from inference.llm.families.registry import FAMILIES
from inference.llm.kernels import compiler, program
from inference.llm.kernels.targets import list_runnable_targets
from inference.llm.loading import load_model
from inference.llm.plan import LoadPlan
from inference.llm.rollout import RolloutSampler
from inference.llm.runners.base import Segment
from inference.protocol import Sampling
from tests.inference.llm.helpers import compute_reference_logits, compute_reference_logprob, make_spec
from tests.inference.test_architecture import QWEN3_30B
from tests.support.families import FUSED, OTHERS, save_family
from tests.support.tiny import save_tiny_model

TOKENS = np.random.default_rng(0).integers(3, 259, 560).tolist()
BLOCKS = list(range(60, 20, -1))
RUNNERS = {"gpt2": "PagedRunner", "olmoe": "PagedRunner", "bloom": "SerialRunner", "mamba": "SerialRunner"}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directories = {}

    def save(name):
        if name not in directories:
            directories[name] = save_family(tmp_path_factory.mktemp("model"), name)
        return directories[name]

    return save


def run(runner, cuts):
    state, spans = {}, zip([0, *cuts], cuts, strict=False)
    segments = [Segment(TOKENS[a:b], a, BLOCKS, b - a, state=state, length=cuts[-1]) for a, b in spans]
    return np.concatenate([runner.forward([segment]).copy() for segment in segments])


def compute_relative_error(actual, expected):
    """Of the median row, since rounding sends a few tokens to other experts."""
    return np.median(np.linalg.norm(actual - expected.numpy(), axis=1) / np.linalg.norm(expected, axis=1))


def make_random_adapter(model, rank, is_target=lambda name: True):
    shapes = {name: shape for name, shape in adapters.get_adaptable_shapes(model).items() if is_target(name)}
    factors = {
        name: (torch.randn(*stack, rank, inputs) * 0.1, torch.randn(*stack, outputs, rank) * 0.1)
        for name, (*stack, outputs, inputs) in shapes.items()
    }
    return Adapter(str(rank), factors)


def test_every_family_is_tested():
    assert {name.split("/")[0] for name in FUSED} == set(FAMILIES)


@pytest.mark.parametrize("name", FUSED | OTHERS)
def test_logits_equal_those_of_transformers_with_a_different_adapter_for_each_sequence(saved, name):
    runner, model = LoadPlan(spec := make_spec(saved(name))).build(), load_model(spec.source)
    assert type(runner).__name__ == RUNNERS.get(name, "FusedRunner")
    cuts = [20, 21, 25] if name == "mamba" else [1, 120, 121, 128, 250, 378, 500, 559, 560]
    np.testing.assert_allclose(run(runner, cuts), compute_reference_logits(model, TOKENS[: cuts[-1]]), atol=1e-3)
    if name == "mamba":  # Its mixer reads some weights without calling their modules.
        return
    torch.manual_seed(0)
    every, some = make_random_adapter(model, 6), make_random_adapter(model, 3, lambda name: len(name) % 2)
    order = [some, None, every, every, some]
    segments = [Segment(TOKENS[i : i + 9], 0, [i], 2, its, slot=i) for i, its in enumerate(order)]
    expected = []
    for segment in segments:
        with adapters.apply_adapter(model, segment.adapter or Adapter("", {})):
            expected.append(compute_reference_logits(model, segment.tokens)[-2:])
    np.testing.assert_allclose(runner.forward(segments), torch.cat(expected), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "quantize"),
    [("llama", "nf4"), ("qwen3_5_moe_text", "int4"), ("gemma4_text", "int4")]
    + [(name, "int8") for name in ("lfm2", "qwen3_moe", *OTHERS)],
)
def test_quantized_logits_stay_close(saved, name, quantize):
    runner = LoadPlan(spec := make_spec(saved(name), quantize=quantize)).build()
    assert type(runner).__name__ == RUNNERS.get(name, "FusedRunner")
    expected = compute_reference_logits(load_model(spec.source), TOKENS[:30])
    assert 1e-4 < compute_relative_error(run(runner, [25, 26, 30]), expected) < 0.08
    if hasattr(runner, "model"):
        floats = [name for name, weight in runner.model.named_parameters() if len(weight) == 259 or "experts" in name]
        assert not floats


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe_text"])
def test_the_fused_path_gives_the_same_bits_however_a_text_is_cut(saved, name):
    runner = LoadPlan(make_spec(saved(name), quantize="int4")).build()
    even, uneven = [*range(112, 561, 112)], [1, 7, 130, 255, 257, 380, 505, 511, 513, 560]
    assert np.array_equal(run(runner, even), run(runner, uneven))


@pytest.mark.parametrize("target", list(list_runnable_targets())[1:][-2:])
def test_lesser_cpus_compute_the_same(saved, target, monkeypatch):
    monkeypatch.setenv("WHETSTONE_KERNELS", target)
    load_plan = LoadPlan(spec := make_spec(saved("qwen3_5_moe_text")))
    assert list_runnable_targets()[target].title in load_plan.path
    expected = compute_reference_logits(load_model(spec.source), TOKENS[:40])
    np.testing.assert_allclose(run(load_plan.build(), [39, 40]), expected, atol=1e-3)


@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "granitemoehybrid"])
def test_a_sequence_goes_on_from_a_snapshot_taken_in_the_middle_of_a_step(saved, name):
    runner = LoadPlan(make_spec(saved(name))).build()
    full_logits = runner.forward([Segment(TOKENS[:30], 0, BLOCKS, 5, slot=1, snapshots={11: 2, 27: 3})]).copy()
    runner.copy_state(2, 0)
    assert np.array_equal(runner.forward([Segment(TOKENS[11:30], 11, BLOCKS, 5, slot=0)]), full_logits)
    assert np.array_equal(runner.forward([Segment(TOKENS[27:30], 27, BLOCKS, 3, slot=3)]), full_logits[2:])


def test_experts_in_mxfp4_are_served_as_they_are(saved, tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, tensors = load_model(make_spec(saved("gpt_oss")).source), load_file(saved("gpt_oss") / "model.safetensors")
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16)).byte()
        scales = tensors[f"{name}_scales"] = torch.randint(119, 124, blocks.shape[:3]).byte()
        model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
    save_file(tensors, tmp_path / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    runner = LoadPlan(make_spec(tmp_path, quantize="int8")).build()
    assert compute_relative_error(run(runner, [30]), compute_reference_logits(model, TOKENS[:30])) < 0.08


def test_a_30b_mixture_of_experts_fits_in_20_gb_and_the_kv_cache_follows_the_memory(tmp_path, monkeypatch):
    from transformers import AutoConfig

    AutoConfig.for_model("qwen3_moe", **QWEN3_30B, max_position_embeddings=262_144).save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").touch()
    plans = []
    for gigabytes in 18, 64:
        for name in "get_memory_budget", "_get_memory_limit":
            monkeypatch.setattr(plan, name, lambda gigabytes=gigabytes: gigabytes * 2**30)
        plans.append(LoadPlan(make_spec(tmp_path, quantize="int4")))
    assert plans[0].memory_bytes < min(0.65 * plans[0].parameters, 18 * 2**30)
    assert 16_000 < plans[0].context_length < 160_000 < plans[1].context_length


@pytest.mark.parametrize(("gigabytes", "precision"), [(1, "float32"), (1e-4, "int8")])
def test_a_gpu_uses_llm_int8_only_for_a_model_that_would_not_fit(saved, monkeypatch, gigabytes, precision):
    spec = make_spec(saved("llama"), quantize="int8")
    monkeypatch.setattr(loading, "get_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (int(gigabytes * 2**30), 2**30))
    assert LoadPlan(spec).path == f"transformers, {precision} on the GPU"


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_where_kernels_do_not_compile_transformers_serves_and_says_so(saved, name, monkeypatch):
    def raise_permission_error():
        raise PermissionError("no executable memory")

    monkeypatch.setattr(compiler.llvm, "check_jit_execution", raise_permission_error)
    monkeypatch.setattr(program._interpreter, "_engines", {})
    load_plan = LoadPlan(spec := make_spec(saved(name), quantize="int8"))
    actual = run(load_plan.build(), [9])
    assert load_plan.path == "transformers, float32 (no fused kernels: they did not compile: no executable memory)"
    np.testing.assert_allclose(actual, compute_reference_logits(load_model(spec.source), TOKENS[:9]), atol=1e-3)


def test_a_shape_that_the_kernels_cannot_take_is_served_by_transformers(tmp_path):
    load_plan = LoadPlan(make_spec(save_tiny_model(tmp_path, intermediate_size=40), quantize="int8"))
    assert "not multiples of 32" in load_plan.path and type(load_plan.build()).__name__ == "PagedRunner"


@pytest.mark.parametrize(("change", "message"), [(None, "lacks model.norm"), (torch.ones(65), "has the shape")])
def test_a_checkpoint_that_does_not_match_its_config_is_refused(tmp_path, change, message):
    tensors = load_file(file := save_tiny_model(tmp_path) / "model.safetensors") | {"model.norm.weight": change}
    save_file({name: tensor.clone() for name, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(Refused, match=message):
        LoadPlan(make_spec(tmp_path)).build()


def test_quantized_weights_are_kept_on_disk_and_made_again_when_damaged_or_stale(tmp_path, monkeypatch):
    monkeypatch.setenv("WHETSTONE_HOME", str(tmp_path / "home"))
    spec, checkpoints = make_spec(save_tiny_model(tmp_path / "model"), quantize="int4"), []
    monkeypatch.setattr(
        plan, "CheckpointReader", lambda *arguments: checkpoints.append(CheckpointReader(*arguments)) or checkpoints[-1]
    )

    def compute_logits(from_disk):
        result = run(LoadPlan(spec).build(), [5])
        assert from_disk == ("_tensors" not in vars(checkpoints[-1]))
        return result

    first = compute_logits(from_disk=False)
    assert np.array_equal(compute_logits(from_disk=True), first)
    [file] = (tmp_path / "home").rglob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    assert np.array_equal(compute_logits(from_disk=False), first)
    save_tiny_model(tmp_path / "model", seed=1)
    assert not np.array_equal(compute_logits(from_disk=False), first)


def test_rollouts_of_a_lora_model_run_on_the_fused_path_and_follow_its_adapter(saved):
    model, greedy = load_model((spec := make_spec(saved("llama"))).source), Sampling(temperature=0, max_tokens=8)
    with adapters.apply_adapter(model, adapter := make_random_adapter(model, 4)):
        expected = RolloutSampler(model, ()).sample([TOKENS[:9]], greedy)
    rollouts = RolloutSampler(model, (), spec)
    assert rollouts.sample([TOKENS[:9]], greedy, layers=adapter.layers) == expected
    [[sample]] = rollouts.sample([TOKENS[:9]], greedy, logprobs=True)
    assert sample.ids != expected[0][0].ids
    assert sample.logprob == pytest.approx(compute_reference_logprob(model, TOKENS[:9], sample.ids), abs=1e-3)
