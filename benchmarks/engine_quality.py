"""Mean KL divergence from transformers in float32, on real text, of each quantization and of llama.cpp's files.

python -m benchmarks.engine_quality MODEL TEXT... --gguf Q8_0.gguf Q4_0.gguf
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.engine_peer import LlamaCpp
from inference.llm.loading import load_format, load_model
from inference.llm.plan import LoadPlan
from inference.llm.runners.base import Runner, Segment, count_blocks
from inference.protocol import ModelSource, ModelSpec

LENGTH = 512


def compute_engine_logits(runner: Runner, tokens: list[int]) -> np.ndarray:
    blocks = list(range(count_blocks(len(tokens))))
    parts = [(start, tokens[start : start + runner.max_rows]) for start in range(0, len(tokens), runner.max_rows)]
    return np.concatenate([runner.forward([Segment(part, start, blocks, len(part))]).copy() for start, part in parts])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a hub name or an absolute path")
    parser.add_argument("texts", type=Path, nargs="+", help=f"{LENGTH} tokens are taken from the middle of each")
    parser.add_argument("--quantize", nargs="*", default=["int8", "int4", "nf4"])
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    options = parser.parse_args()
    source = ModelSource(location=options.model)
    chat, model = load_format(source), load_model(source)
    texts = [path.read_text("utf-8-sig") for path in options.texts]
    passages = [chat.encode_prompt(text[len(text) // 2 :][: LENGTH * 10])[:LENGTH] for text in texts]
    exact = [model(torch.tensor([tokens])).logits[0].log_softmax(-1) for tokens in passages]

    def report(name: str, logits: Callable[[list[int]], np.ndarray]) -> None:
        divergences = [
            (expected.exp() * (expected - torch.from_numpy(logits(tokens)).log_softmax(-1))).sum(-1).mean().item()
            for tokens, expected in zip(passages, exact, strict=True)
        ]
        print(f"{name:24} KL {np.mean(divergences):.4f}  by text {np.round(divergences, 4)}", flush=True)

    for quantize in options.quantize:
        plan = LoadPlan(ModelSpec(name="model", kind="causal", source=source, quantize=quantize))
        report(quantize, partial(compute_engine_logits, plan.build()))
    for path in options.gguf:
        report(path.name, LlamaCpp(path, torch.get_num_threads()).compute_logits)


if __name__ == "__main__":
    main()
