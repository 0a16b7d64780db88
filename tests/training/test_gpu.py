"""Training on an NVIDIA GPU gives what it gives on the CPU. Skipped without one. Needs no Django and no conftest."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import distributed

from inference.llm import loading
from inference.llm.runners.paged import PagedRunner
from inference.protocol import Sampling
from tests.support.tiny import save_tiny_model
from tests.support.tuning import (
    assert_same,
    compute_gradient,
    make_instructions,
    make_loop,
    make_preferences,
    make_spec,
    make_task,
    make_unpaired_labels,
    run_to_completion,
    score_exclamation,
    train,
)
from training.config.estimate import MemoryPlan
from training.data.packing import Example, Pack, TokenSequence
from training.methods import language
from training.model.attention import BlockTree
from training.model.flex import FlexTree, build_block_mask
from training.run import session

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU that torch can use")
GPU = torch.device("cuda", 0)
BFLOAT16 = MemoryPlan("bfloat16")
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2}
LINEAR_ATTENTION |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("m"), tie_word_embeddings=True)


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(language, "SAMPLE_TOKENS", 2)


def make_random_pack(max_length):
    draw = np.random.default_rng(0)
    prompts = [draw.integers(0, 9, draw.integers(max_length // 2, max_length)) for _ in range(2)]
    sequences = [
        [TokenSequence.from_prompt_and_answer(p, draw.integers(0, 9, draw.integers(2, max_length))) for _ in range(2)]
        for p in prompts
    ]
    return Pack(list(map(Example, sequences)), GPU)


def compute_relative_error(actual, expected):
    return float((actual.float().cpu() - expected.cpu()).norm() / expected.norm())


def compute_dense_attention(pack, query, key, value, scale, window, sinks):
    """The definition, with the scores of all nodes by all nodes."""
    nodes, ends, depths = (pack.to_tensor(part) for part in (np.arange(len(pack.ids)), pack.ends, pack.positions))
    seen = (nodes <= nodes[:, None]) & (nodes[:, None] < ends) & (depths[:, None] - depths < (window or len(nodes)))
    key, value = (part.repeat_interleave(query.shape[1] // key.shape[1], 1) for part in (key, value))
    scores = (query @ key.mT * scale).masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(1, -1, len(nodes), 1)], -1)
    return (scores.softmax(-1)[..., : len(nodes)] @ value).transpose(1, 2)


@pytest.mark.parametrize("tree", [FlexTree, BlockTree])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.02)])
@pytest.mark.parametrize(
    ("max_length", "window", "with_sinks"), [(900, None, False), (900, 200, True), (9, None, False)]
)
def test_tree_attention_and_its_gradients_equal_the_dense_ones(tree, dtype, tolerance, max_length, window, with_sinks):
    pack = make_random_pack(max_length)
    torch.manual_seed(0)
    inputs = [torch.randn(1, heads, len(pack.ids), 16, device=GPU, requires_grad=True) for heads in (4, 2, 2)]
    sinks = torch.randn(4, device=GPU, requires_grad=True) if with_sinks else None

    def append_gradients(output):
        return output.detach(), *torch.autograd.grad(output.float().square().sum(), inputs + [sinks] * with_sinks)

    actual = append_gradients(tree(pack).attend(*(part.to(dtype) for part in inputs), 0.25, window, sinks))
    expected = append_gradients(compute_dense_attention(pack, *inputs, 0.25, window, sinks))
    assert max(map(compute_relative_error, actual, expected)) < tolerance


def test_flex_attention_holds_nothing_of_tokens_by_tokens():
    pack = make_random_pack(8000)
    inputs = [torch.randn(1, h, len(pack.ids), 16, device=GPU).bfloat16().requires_grad_() for h in (4, 2, 2)]
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    FlexTree(pack).attend(*inputs, 0.25, None, None).sum().backward()
    assert torch.cuda.max_memory_allocated() - before < len(pack.ids) ** 2 / 8
    assert build_block_mask(pack, None).sparsity() > 60


def assert_step_as_on_the_cpu(monkeypatch, method, model, records, directory, plan, tolerance, tuning="lora"):
    with monkeypatch.context() as patch:
        patch.setattr(loading, "get_device", lambda: torch.device("cpu"))
        cpu, examples = make_loop(method, model, records, directory, tuning=tuning.removeprefix("q"))
    gpu, _ = make_loop(method, model, records, directory, tuning=tuning, plan=plan)
    assert gpu.method.student.device == GPU and gpu.method.student.tree_class is FlexTree
    for gpu_parameter, cpu_parameter in zip(
        gpu.method.get_trainable_parameters().values(), cpu.method.get_trainable_parameters().values(), strict=True
    ):
        gpu_parameter.data.copy_(cpu_parameter)
    (expected_measures, expected), (measures, gradient) = (
        compute_gradient(cpu, examples),
        compute_gradient(gpu, examples),
    )
    assert measures["loss"] == pytest.approx(expected_measures["loss"], rel=tolerance)
    assert compute_relative_error(gradient, expected) < tolerance


@pytest.mark.parametrize("method", ["sft", "dpo", "cpo", "kto", "reward"])
def test_each_method_takes_the_step_that_it_takes_on_the_cpu(monkeypatch, model, tmp_path, method):
    records = make_unpaired_labels(8) if method == "kto" else make_preferences(8)
    assert_step_as_on_the_cpu(monkeypatch, method, model, records, tmp_path, MemoryPlan(), 2e-3)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("tuning", "tolerance"), [("lora", 0.05), ("full", 0.05), ("qlora", 0.5)])
def test_bfloat16_gives_nearly_that_step(monkeypatch, model, tmp_path, tuning, tolerance, checkpointing):
    if tuning == "qlora":
        pytest.importorskip("bitsandbytes")
    plan = replace(BFLOAT16, checkpointing=checkpointing)
    assert_step_as_on_the_cpu(monkeypatch, "sft", model, make_instructions(8), tmp_path, plan, tolerance, tuning)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3_moe", EXPERTS),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 16}),
        ("qwen3_5_text", LINEAR_ATTENTION),
    ],
)
def test_so_do_experts_sinks_and_linear_attention(monkeypatch, tmp_path, family, config):
    model = save_tiny_model(tmp_path / "m", family, **config)
    assert_step_as_on_the_cpu(monkeypatch, "sft", model, make_instructions(8), tmp_path, BFLOAT16, 0.2)


@pytest.mark.parametrize("tuning", ["lora", "full"])
@pytest.mark.parametrize("method", ["ppo", "grpo"])
def test_rollouts_are_batched_and_follow_the_weights_as_they_change(model, tmp_path, method, tuning):
    def count_letters(cases):
        return [float(sum(map(str.isalpha, reply["content"]))) for _, reply in cases]

    options = {"tuning": tuning, "plan": BFLOAT16, "reward": count_letters, "max_new_tokens": 6, "samples": 8}
    loop, examples = make_loop(method, model, make_instructions(4), tmp_path, **options)
    assert all(loop.run_step(examples, step, 1e-2)["gradient_norm"] > 0 for step in range(3))
    student, prompt = loop.method.student, examples[0].sequences[0].ids.tolist()
    [samples] = student.sample([prompt], Sampling(temperature=1, max_tokens=20, seed=0), 8, logprobs=True)
    assert student._rollouts._runner_class is PagedRunner
    pack, sampled = (
        Pack([Example([TokenSequence.from_prompt_and_answer(prompt, s.ids) for s in samples])], GPU),
        [s.logprob for s in samples],
    )
    assert pack.sum_per_sequence(student.compute_logprobs(pack)).tolist() == pytest.approx(sampled, abs=0.15)
    with student.switch_to_reference() as original:
        assert pack.sum_per_sequence(original.compute_logprobs(pack)).tolist() != pytest.approx(sampled, abs=0.15)


@pytest.mark.parametrize(("family", "config"), [("llama", {}), ("gemma3_text", {"sliding_window": 16, "head_dim": 16})])
def test_cuda_graphs_sample_what_plain_steps_do(monkeypatch, tmp_path, caplog, family, config):
    loop, _ = make_loop(
        "grpo", save_tiny_model(tmp_path / "m", family, **config), [], tmp_path, reward=score_exclamation
    )
    prompts, sampling = [[5, 6, 7], list(range(10, 250))], Sampling(temperature=1, max_tokens=40, seed=0)
    replays = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", count_calls(torch.cuda.CUDAGraph.replay, replays))
    with_graphs = loop.method.student.sample(prompts, sampling, 10)
    assert len(replays) >= 30, caplog.text
    monkeypatch.setattr(PagedRunner, "enable_cuda_graphs", lambda runner: None)
    assert with_graphs == loop.method.student.sample(prompts, sampling, 10)


def count_calls(function, calls):
    return lambda *arguments: calls.append(function(*arguments))


def test_a_reward_model_and_a_teacher_run_beside_the_student(model, tmp_path):
    options = {"plan": BFLOAT16, "epochs": 1, "max_new_tokens": 4}
    scorer = make_spec(
        model, train("reward", model, make_preferences(16), tmp_path, **options).directory, kind="reward"
    )
    for method, guide in ("ppo", scorer), ("distill", make_spec(model)):
        assert np.isfinite(
            train(method, model, make_instructions(16), tmp_path, guide=guide, **options).result["losses"][-1]
        )


def run_and_resume(task, records):
    uninterrupted = run_to_completion(session.train(task, records))
    again = replace(task, directory=task.directory / "again", resume=task.directory / "step-2.safetensors")
    again.directory.mkdir()
    assert_same(uninterrupted, run_to_completion(session.train(again, records)))
    return uninterrupted


@pytest.mark.parametrize(("method", "tuning"), [("dpo", "lora"), ("dpo", "full"), ("sft", "qlora"), ("grpo", "lora")])
def test_a_resumed_run_equals_an_unbroken_one(model, tmp_path, method, tuning):
    if tuning == "qlora":
        pytest.importorskip("bitsandbytes")
    options = {
        "epochs": 2,
        "learning_rate": 1e-3,
        "checkpoint_seconds": 0,
        "max_new_tokens": 4,
        "reward": score_exclamation,
    }
    run_and_resume(make_task(method, model, tmp_path, tuning=tuning, **options), make_preferences(20))


@pytest.fixture(scope="module")
def one_rank():
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1, device_id=GPU)
    yield
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("tuning", "plan"),
    [("full", MemoryPlan()), ("lora", MemoryPlan(checkpointing=True)), ("full", replace(BFLOAT16, checkpointing=True))],
)
def test_fsdp_on_one_rank_equals_a_plain_run_and_resumes(one_rank, model, tmp_path, tuning, plan):
    options = {"tuning": tuning, "epochs": 2, "learning_rate": 1e-3, "checkpoint_seconds": 0}
    plain = train("sft", model, make_instructions(20), tmp_path, plan=plan, **options)
    task = make_task("sft", model, tmp_path, plan=replace(plan, sharded=True), **options)
    sharded = run_and_resume(task, make_instructions(20))
    assert sharded.result["losses"] == pytest.approx(plain.result["losses"], rel=5e-3)
    if plan.precision == "float32":
        assert_same(plain, sharded)
