"""GGUF files, loaded in real llama.cpp."""

import json

import httpx
import pytest
import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from inference.errors import Unsupported
from inference.export import checkpoints, gguf_file, gguf_vocabulary
from inference.llm import loading
from inference.protocol import ModelSource, ModelSpec
from tests.support.llama_cpp_server import serve_gguf
from tests.support.tiny import save_tiny_model

LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 512}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
CASES = [
    ("llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 16}, "tie_word_embeddings": True}),
    ("mistral", {"vocab_size": 300, "intermediate_size": 80}),
    ("mixtral", EXPERTS),
    ("smollm3", {"num_hidden_layers": 4, "pad_token_id": 0}),
    ("granite", {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5}),
    ("qwen2", {"rope_parameters": YARN}),
    ("qwen3", {"head_dim": 32}),
    ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 32, "norm_topk_prob": True}),
    ("gemma3_text", {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8, "num_hidden_layers": 6}),
]
TEXT = "It's 12345 o'clock,  isn't it?\n\n  Hello hello WORLD: café 你好 x=f(1.5);\n"


def export_gguf(directory, quantization="q8_0"):
    spec = ModelSpec(name="tiny", kind="causal", source=ModelSource(location=str(directory)))
    gguf_file.write(spec, loading.load_format(spec.source), directory / f"{quantization}.gguf", quantization)
    return spec, directory / f"{quantization}.gguf"


def assert_generates_the_tokenizers_text(url, tokenizer):
    """Have llama.cpp generate each ASCII token of TEXT once, and compare its text with the tokenizer's."""
    ids = {token for token in tokenizer.encode(TEXT, add_special_tokens=False) if tokenizer.decode(token).isascii()}
    body = {"prompt": [0], "n_predict": len(ids), "temperature": 0, "return_tokens": True}
    body |= {"logit_bias": [[token, 100] for token in ids], "presence_penalty": 100, "repeat_last_n": len(ids)}
    reply = httpx.post(url + "/completion", json=body, timeout=60).json()
    assert set(reply["tokens"]) == ids
    assert reply["content"] == tokenizer.decode(reply["tokens"], clean_up_tokenization_spaces=False)


def measure_logprob_error(path, spec):
    """How far llama.cpp's log-probabilities of the next token are from transformers', relative to their spread."""
    ids = list(range(40, 100, 2))
    with serve_gguf(path) as url:
        body = {"prompt": ids, "n_predict": 1, "n_probs": 100, "temperature": 0, "logit_bias": [[70, 100]]}
        [step] = httpx.post(url + "/completion", json=body, timeout=60).json()["completion_probabilities"]
        assert_generates_the_tokenizers_text(url, loading.load_tokenizer(spec.source))
    with torch.no_grad():
        expected = checkpoints.load_merged(spec)(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    errors = torch.tensor([entry["logprob"] - expected[entry["id"]] for entry in step["top_logprobs"]])
    return errors.square().mean().sqrt() / expected.std()


@pytest.mark.parametrize(("family", "config"), CASES, ids=[family for family, _ in CASES])
def test_llama_cpp_computes_what_transformers_does(tmp_path, family, config):
    assert {family for family, _ in CASES} == set(gguf_file.FAMILIES)
    spec, path = export_gguf(save_tiny_model(tmp_path, family, initializer_range=0.12, **config))
    assert measure_logprob_error(path, spec) < 0.06


def test_four_bits_are_smaller_and_close(tmp_path):
    spec, path = export_gguf(save_tiny_model(tmp_path, initializer_range=0.05), "q4_0")
    assert path.stat().st_size < 0.8 * export_gguf(tmp_path)[1].stat().st_size
    assert measure_logprob_error(path, spec) < 0.3


def train_tokenizer(splits):
    special = ["<unk>", "<s>", "</s>"]
    core = Tokenizer(models.BPE(byte_fallback=splits is None))
    if splits is None:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
        alphabet = list("▁Hcehiklnost'\n,123()")  # Left to choose, the trainer breaks ties at random.
        options = {"special_tokens": special + [f"<0x{byte:02X}>" for byte in range(256)]}
        options |= {"initial_alphabet": alphabet, "limit_alphabet": len(alphabet)}
    else:
        steps = [pre_tokenizers.Split(Regex(split), "isolated") for split in splits if split.startswith(("(", "["))]
        steps += [pre_tokenizers.Digits(individual_digits=True)] * ("Digits" in splits)
        bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex="ByteLevel" in splits)
        core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence([*steps, bytewise]), decoders.ByteLevel()
        options = {"special_tokens": special, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator([TEXT] * 3, trainers.BpeTrainer(vocab_size=310, show_progress=False, **options))
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    described = json.loads(core.to_str())
    described["added_tokens"] = described["added_tokens"][:3]  # Bytes are ordinary entries of the vocabulary.
    if splits is None:  # As in Gemma 3, a run of spaces is also an added token.
        vocabulary = described["model"]["vocab"]
        run = vocabulary.setdefault("▁▁", len(vocabulary))
        # SentencePiece joins any two pieces that make a third, so a converted tokenizer lists each split as a merge.
        pairs = [
            [piece[:end], piece[end:]] for piece in dict.fromkeys(["▁▁", *vocabulary]) for end in range(1, len(piece))
        ]
        described["model"]["merges"] = [pair for pair in pairs if set(pair) <= vocabulary.keys()]
        described["added_tokens"].append(described["added_tokens"][0] | {"id": run, "content": "▁▁", "special": False})
    core = Tokenizer.from_str(json.dumps(described))
    return PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize(
    "splits", [*gguf_vocabulary.PRE_TOKENIZERS, None], ids=[*gguf_vocabulary.PRE_TOKENIZERS.values(), "sentencepiece"]
)
def test_llama_cpp_splits_and_generates_text_as_the_tokenizer_does(tmp_path, splits):
    tokenizer = train_tokenizer(splits)
    tokenizer.save_pretrained(save_tiny_model(tmp_path, template=None, vocab_size=320))
    with serve_gguf(export_gguf(tmp_path)[1]) as url:
        actual = httpx.post(url + "/tokenize", json={"content": TEXT, "add_special": True}).json()["tokens"]
        assert_generates_the_tokenizers_text(url, tokenizer)
    assert actual == tokenizer.encode(TEXT)


def test_another_family_is_refused_by_name(tmp_path):
    with pytest.raises(Unsupported, match="tiny is a gpt2 model"):
        export_gguf(save_tiny_model(tmp_path, "gpt2"))
