import pytest
import torch

from tests.support.tiny import save_tiny_model
from tests.support.tuning import compute_gradient, make_loop, make_prompt
from training.config.estimate import MemoryPlan
from training.records import Record, Response

RECORDS = [
    Record(
        make_prompt("Why is the sky blue? " * 4),
        [Response("Because of air."), Response("Because it is."), Response("No")],
    ),
    Record(make_prompt("Why not?"), [Response("It scatters light, " * 6)]),
    Record(make_prompt("Why not?"), [Response("It scatters")]),
]
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 16}
LINEAR_ATTENTION = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16, "linear_num_key_heads": 2}
LINEAR_ATTENTION |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
ARCHITECTURES = [
    ("llama", {}, True),
    ("llama", {"attention_bias": True, "mlp_bias": True}, True),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, True),
    ("qwen3", {"head_dim": 32}, True),
    ("mistral", {"sliding_window": 16}, True),
    ("gpt2", {}, True),
    ("phi", {}, True),  # a bias in the output layer
    ("granite", {"logits_scaling": 4.0}, True),
    ("gemma2", {"head_dim": 16, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None}, True),
    ("qwen3_moe", EXPERTS, True),
    ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 16}, True),
    ("bloom", {}, False),  # positions as a bias of the scores
    ("lfm2", {"layer_types": ["conv", "full_attention"]}, True),
    ("qwen3_5_text", LINEAR_ATTENTION, True),
]


def compute_unpacked_gradient(loop, examples):
    """Plain transformers, one whole sequence at a time."""
    model, total, count = loop.method.student.model, 0, 0
    for sequence in (sequence for example in examples for sequence in example.sequences):
        logits = model(torch.tensor(sequence.ids)[None].long(), use_cache=False).logits[0, sequence.reads.tolist()]
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(sequence.labels).long(), reduction="sum")
        count += len(sequence.labels)
    loop.optimizer.gradient.zero_()
    (total / count).backward()
    return total.item() / count, loop.optimizer.gradient.clone()


@pytest.mark.parametrize(("architecture", "config", "shares"), ARCHITECTURES)
def test_a_pack_gives_the_loss_and_gradients_of_each_sequence_alone(tmp_path, architecture, config, shares):
    loop, examples = make_loop("sft", save_tiny_model(tmp_path / "m", architecture, **config), RECORDS, tmp_path)
    assert loop.method.student.shares_prefixes == shares
    assert bool(loop.method.student.fallback_reason) != shares
    measures, gradient = compute_gradient(loop, examples)
    loss, expected = compute_unpacked_gradient(loop, examples)
    assert measures["loss"] == pytest.approx(loss, rel=1e-5)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("architecture", "config"), [("llama", {}), ("qwen3_5_text", LINEAR_ATTENTION)])
def test_so_does_tuning_all_weights_with_checkpointing(tmp_path, architecture, config):
    model = save_tiny_model(tmp_path / "m", architecture, tie_word_embeddings=True, **config)
    loop, examples = make_loop("sft", model, RECORDS, tmp_path, tuning="full", plan=MemoryPlan(checkpointing=True))
    _, gradient = compute_gradient(loop, examples)
    _, expected = compute_unpacked_gradient(loop, examples)
    assert len(gradient) == loop.method.student.model.num_parameters()
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("tuning", "precision", "error"),
    [("lora", "bfloat16", 0.05), ("full", "bfloat16", 0.05), ("qlora", "float32", 0.5)],
)
def test_fewer_bits_give_nearly_the_same_gradient(tiny_model, tmp_path, tuning, precision, error):
    exact = make_loop("sft", tiny_model, RECORDS, tmp_path, tuning=tuning.removeprefix("q"))
    rough = make_loop("sft", tiny_model, RECORDS, tmp_path, tuning=tuning, plan=MemoryPlan(precision))
    (first, expected), (second, gradient) = compute_gradient(*exact), compute_gradient(*rough)
    assert rough[0].method.student.shares_prefixes
    assert second["loss"] == pytest.approx(first["loss"], rel=0.01)
    assert 0 < (gradient - expected).norm() < error * expected.norm()


def test_qlora_holds_nf4_weights_with_double_quantization(tiny_model, tmp_path):
    loop, _ = make_loop("sft", tiny_model, RECORDS, tmp_path, tuning="qlora")
    for layer in loop.method.student.adapted.values():
        state = layer.base.weight.quant_state
        assert (layer.base.weight.dtype, state.quant_type, state.nested) == (torch.uint8, "nf4", True)
