"""A model of Llama 3.1 8B's shape with random weights, and records with the lengths of Open-Assistant's."""

import json
import random
import string
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from training.records import Record, Response

# Tokens at every 5th percentile of 212 ranked contexts and their 641 replies, from 100 English trees of Open-Assistant.
CONTEXT_LENGTHS = (2, 8, 11, 14, 18, 21, 24, 33, 42, 55, 72, 97, 118, 148, 175, 228, 262, 339, 442, 637, 1231)
REPLY_LENGTHS = (4, 15, 24, 32, 44, 53, 69, 80, 93, 105, 123, 142, 163, 190, 219, 253, 295, 343, 390, 536, 1139)
SHAPES = {
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128_256},
    "tiny": {"hidden_size": 512, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 320},
}
BATCH_SIZE, LORA_RANK, MAX_LENGTH = 8, 16, 4096
GRPO_SAMPLES, GRPO_TOKENS = 8, 128


@dataclass(frozen=True)
class Case:
    method: str
    steps: int
    is_quantized: bool = False

    def make_records(self, steps: int) -> list[Record]:
        """Texts are random letters of one token each, so only the chat template and a record's context are shared."""
        rng = random.Random(0)

        def make_text(percentiles: tuple[int, ...]) -> str:
            length = np.interp(rng.random(), np.linspace(0, 1, len(percentiles)), percentiles)
            return "".join(rng.choices(string.ascii_letters, k=round(length)))

        ranks = range(2 if self.method == "dpo" else 1)
        return [
            Record(
                [{"role": "user", "content": make_text(CONTEXT_LENGTHS)}],
                [Response(make_text(REPLY_LENGTHS), rank) for rank in ranks],
            )
            for _ in range(steps * BATCH_SIZE)
        ]


CASES = {"SFT": Case("sft", 12), "DPO": Case("dpo", 8), "GRPO": Case("grpo", 2), "QLoRA": Case("sft", 12, True)}


def save_models(directory: Path, shape_name: str) -> None:
    """Write `directory`/full, and `directory`/warmup, which has one layer and so compiles the same kernels quickly."""
    import torch
    from tokenizers import Tokenizer
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

    from inference.llm import loading
    from tests.support.tiny import TEMPLATE, make_tiny_tokenizer

    shape = SHAPES[shape_name] | {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    description = json.loads(make_tiny_tokenizer().backend_tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    # Every id decodes to text, so that sampled replies differ in length and get different rewards.
    vocabulary |= {f"w{index}": index for index in range(len(vocabulary), shape["vocab_size"])}
    special_tokens = {"pad_token": "<|endoftext|>", "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    core = Tokenizer.from_str(json.dumps(description))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special_tokens)
    for name, layer_count in ("full", shape["num_hidden_layers"]), ("warmup", 1):
        config = LlamaConfig(**shape | {"num_hidden_layers": layer_count}, eos_token_id=tokenizer.eos_token_id)
        torch.manual_seed(0)
        with loading.get_device():
            AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory / name)
        tokenizer.save_pretrained(directory / name)


if __name__ == "__main__":
    save_models(Path(sys.argv[1]), sys.argv[2])
