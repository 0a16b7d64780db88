"""SFT or DPO with LoRA beside TRL, for each model family, on small models with random weights.

    python -m benchmarks.training_families --pairs PAIRS.json [FAMILY...]

The models have SmolLM2's tokenizer and template. Both sides run in this process, after one step each to warm up.
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import training
from benchmarks.training_runs import TrainingBenchmark
from tests.support.requirements import SMALL_MODEL

SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 256}
LINEAR_ATTENTION = {"linear_num_key_heads": 8, "linear_num_value_heads": 8}
FAMILIES: dict[str, dict[str, Any]] = {
    "gemma3_text": {},
    "gemma4_text": {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 49152, "global_head_dim": 128},
    "qwen3_moe": EXPERTS,
    "qwen3_5_text": LINEAR_ATTENTION,
    "qwen3_5_moe_text": LINEAR_ATTENTION | EXPERTS | {"shared_expert_intermediate_size": 256},
    "gpt_oss": {"num_local_experts": 16, "num_experts_per_tok": 4, "intermediate_size": 256},
    "phi3": {},
    "smollm3": {},
    "granite": {},
    "lfm2": {"layer_types": ["conv", "conv", "full_attention", "conv"]},
}


def save_model(family: str, directory: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    config = AutoConfig.for_model(family, vocab_size=len(tokenizer), **SHAPE | FAMILIES[family])
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)
    tokenizer.save_pretrained(directory)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--pairs", type=Path, required=True, help="short instructions, each with two ranked answers")
    parser.add_argument("--case", default="sft", choices=("sft", "dpo"))
    parser.add_argument("--records", type=int, default=16)
    parser.add_argument("--precision", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--trl-micro-batch", default="4", help="its rows in one pass; the best of these is shown")
    options = parser.parse_args()
    method, batch_size = training.CASES[options.case]
    records = training.select_records(options.case, options.records, options)
    print("| Family | TRL | Whetstone | Ratio |", "|---|---|---|---|", sep="\n")
    for family in options.families:
        with tempfile.TemporaryDirectory() as directory:
            save_model(family, Path(directory))
            work = TrainingBenchmark(directory, method, records, batch_size, options.precision)
            if family == options.families[0]:
                short = replace(work, records=records[:1])
                short.run_whetstone(), short.run_trl("1")
            whetstone_seconds = work.run_whetstone().seconds
            trl = min(work.run_trl(micro_batch).seconds for micro_batch in options.trl_micro_batch.split(","))
        print(f"| {family} | {trl:.2f} s | {whetstone_seconds:.2f} s | {trl / whetstone_seconds:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
