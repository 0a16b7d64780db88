import gguf
import numpy as np
import pytest
import torch

from inference.errors import Refused
from inference.export import gguf_file
from inference.llm import backend
from inference.llm.families import checkpoint
from inference.llm.loading import build_skeleton, load_config, load_format, load_model
from inference.llm.rollout import RolloutSampler
from inference.protocol import Continuation, ModelSource, Score
from tests.inference.export.test_gguf_file import CASES
from tests.inference.llm.helpers import compute_reference_logprob, make_spec, open_backend
from tests.support.tiny import TEMPLATE, make_tiny_tokenizer, save_tiny_model


def write_gguf(model, path, kind):
    writer, config = gguf.GGUFWriter(path, "llama"), model.config
    vocabulary = make_tiny_tokenizer().convert_ids_to_tokens(list(range(259)))
    writer.add_name("tiny")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([*vocabulary, "~~"])
    writer.add_token_types([gguf.TokenType.CONTROL] * 3 + [gguf.TokenType.NORMAL] * 257)
    writer.add_token_merges(["~ ~"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_chat_template(TEMPLATE)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.state_dict().items():
        weight = tensor.numpy()
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, transformers halves.
            weight = (
                weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size).swapaxes(1, 2).reshape(weight.shape)
            )
        tensor_type = kind if weight.ndim == 2 else gguf.GGMLQuantizationType.F32
        data = gguf.quantize(np.ascontiguousarray(weight), tensor_type)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), data, raw_dtype=tensor_type)
    return finish_gguf(writer, path)


def finish_gguf(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(("kind", "tolerance"), [("F32", 1e-5), ("BF16", 0.01), ("Q8_0", 0.01), ("Q5_0", 0.05)])
def test_a_gguf_file_scores_like_the_model_it_was_made_from(tmp_path, kind, tolerance):
    directory = save_tiny_model(tmp_path / "model", vocab_size=260, initializer_range=0.15)
    original = load_model(ModelSource(location=str(directory)))
    spec = make_spec(
        write_gguf(original, tmp_path / "m.gguf", gguf.GGMLQuantizationType[kind]), kind="gguf", dtype=None
    )
    with open_backend(spec) as model:
        [score] = model.score(Score(model=spec, items=[Continuation(context="Hello", text=" there, world")]))
        assert len(model.chat.encode_prompt([{"role": "user", "content": "Hello"}])) == 24
    encode = make_tiny_tokenizer().encode
    expected = compute_reference_logprob(original, encode("Hello"), encode(" there, world"))
    assert score.logprob == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize(("family", "config"), [case for case in CASES if case[0].startswith(("qwen", "gemma"))])
def test_a_file_read_in_pieces_equals_the_model_that_it_was_made_from(tmp_path, monkeypatch, family, config):
    spec = make_spec(save_tiny_model(tmp_path / "model", family, initializer_range=0.12, **config))
    gguf_file.write(spec, load_format(spec.source), tmp_path / "m.gguf", "q8_0")
    monkeypatch.setattr(checkpoint, "_CHUNK_ELEMENTS", 1024)
    original, text = load_model(spec.source), list(range(40, 100, 2))
    rollouts = RolloutSampler(original, [], make_spec(tmp_path / "m.gguf", kind="gguf"))
    monkeypatch.setattr("inference.llm.loading.load_model", None)
    [logits] = rollouts.iter_logits([(text, 0)], {})
    expected = original(torch.tensor([text])).logits[0].detach().numpy()
    assert np.median(abs(logits - expected)) < 0.03 * expected.std()


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    original = load_model(ModelSource(location=str(save_tiny_model(tmp_path / "model", vocab_size=260))))
    path = write_gguf(original, tmp_path / "m.gguf", gguf.GGMLQuantizationType.Q8_0)
    path.write_bytes(path.read_bytes()[:-2000])
    with pytest.raises(Refused, match="cut short"):
        backend.load(make_spec(path, kind="gguf"))


def test_a_damaged_gguf_file_is_refused(tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"GGUF\x03\x00\x00\x00cut short")
    with pytest.raises(Refused, match="Could not load"):
        backend.load(make_spec(tmp_path / "m.gguf", kind="gguf"))


def test_a_family_under_transformers_newer_rules_is_read_as_transformers_reads_it(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "qwen35moe")
    sizes = {"block_count": 1, "context_length": 64, "embedding_length": 32, "full_attention_interval": 4}
    sizes |= {"attention.head_count": 2, "attention.head_count_kv": 1, "attention.key_length": 16}
    sizes |= {"expert_count": 2, "expert_used_count": 1, "rope.dimension_count": 4, "vocab_size": 48}
    sizes |= {"expert_feed_forward_length": 32, "expert_shared_feed_forward_length": 32, "ssm.conv_kernel": 4}
    sizes |= {"ssm.state_size": 8, "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.inner_size": 32}
    for key, size in sizes.items():
        writer.add_uint32(f"qwen35moe.{key}", size)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e4)
    writer.add_rope_dimension_sections([1, 1, 0, 0])
    writer.add_token_list([f"t{number}" for number in range(48)])
    block = {"attn_qkv": (64, 32), "ssm_conv1d": (64, 4), "ssm_alpha": (4, 32), "ssm_beta": (4, 32), "ssm_norm": (8,)}
    block |= {"attn_norm": (32,), "post_attention_norm": (32,), "ffn_gate_inp": (2, 32), "ffn_gate_inp_shexp": (32,)}
    block |= dict.fromkeys(["attn_gate", "ssm_out", "ffn_gate_shexp", "ffn_up_shexp", "ffn_down_shexp"], (32, 32))
    block |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps", "ffn_down_exps"], (2, 32, 32))
    shapes = {f"blk.0.{name}.weight": shape for name, shape in block.items()}
    shapes |= {
        "blk.0.ssm_a": (4,),
        "blk.0.ssm_dt.bias": (4,),
        "token_embd.weight": (48, 32),
        "output_norm.weight": (32,),
    }
    for seed, (name, shape) in enumerate(shapes.items()):
        writer.add_tensor(name, -np.random.default_rng(seed).random(shape, np.float32))
    source = ModelSource(location=str(finish_gguf(writer, tmp_path / "m.gguf")))
    reader = checkpoint.CheckpointReader(source, build_skeleton(source, load_config(source)))
    for name, expected in load_model(source).named_parameters():
        assert torch.equal(reader.read_tensor(name), expected), name
        assert ".experts." not in name or torch.equal(reader.read_expert(name, 1, False), expected[1])
