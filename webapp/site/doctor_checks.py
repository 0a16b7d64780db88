"""A program that serves and tunes a tiny model on the device that it sees, and prints how far it is from the CPU.

Its arguments are "cpu", "gpu" or "vllm", and a directory. "cpu" comes first, and leaves the model and results there.
"""

import asyncio
import json
import shutil
import sys
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from inference import devices
from inference.errors import Refused
from inference.export.checkpoints import load_merged
from inference.llm import loading
from inference.model_cache import BACKENDS, ModelCache
from inference.protocol import Continuation, Describe, Generate, ModelSource, ModelSpec, Sampling, Score
from inference.streams import collect
from training.config.estimate import MemoryPlan
from training.config.settings import Settings
from training.config.task import Finished, TrainingTask
from training.records import Record, Response
from training.run import session

QUESTION: Any = [{"role": "user", "content": "Are you well?"}]
ANSWER = "Quite well."
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
TOLERANCE = 0.05  # relative; quantized weights and bfloat16 stay within it
Result = tuple[str, bool, str]  # the check's name, whether it passed, and what was seen


def write_model(directory: Path) -> None:
    vocabulary = {token: i for i, token in enumerate(["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())])}
    core = Tokenizer(models.BPE(vocabulary, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE).save_pretrained(directory)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=320, max_position_embeddings=512, initializer_range=0.1, eos_token_id=0, **shape)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained(directory)


def tune(spec: ModelSpec, directory: Path) -> Finished:
    settings = Settings.from_defaults("sft", epochs=30, learning_rate=3e-3, held_out=0, batch_size=1, max_new_tokens=1)
    on_gpu = loading.get_device().type == "cuda"
    plan = MemoryPlan(precision="bfloat16" if on_gpu and loading.is_bfloat16_fast() else "float32")
    directory.mkdir(exist_ok=True)
    *_, finished = session.train(TrainingTask(settings, plan, directory, spec), [Record(QUESTION, [Response(ANSWER)])])
    assert isinstance(finished, Finished)
    return finished


@torch.no_grad()
def compute_reference_logprob(spec: ModelSpec) -> float:
    """Return the log-probability of ANSWER, from plain transformers in float32."""
    chat = loading.load_format(spec.source)
    prompt, answer = chat.encode_prompt(QUESTION), chat.encode_text(ANSWER)
    logprobs = load_merged(spec)(torch.tensor([prompt + answer[:-1]])).logits[0, -len(answer) :].log_softmax(-1)
    return float(logprobs[range(len(answer)), answer].sum())


async def check(kind: str, directory: Path) -> AsyncIterator[Result]:
    source = ModelSource(location=str(directory / "model"))
    base = ModelSpec(name="the test model", kind="causal", source=source, quantize="int8")
    tuned = base.model_copy(update={"adapter": ModelSource(location=str(directory / "adapter"))})
    stored = directory / "reference.json"
    if kind == "cpu":
        write_model(directory / "model")
        finished = tune(base, directory / "training")
        shutil.copytree(str(finished.directory), directory / "adapter")
        stored.write_text(json.dumps({"losses": finished.result["losses"], "logprob": compute_reference_logprob(base)}))
    reference = json.loads(stored.read_text())

    if kind != "vllm":
        losses = reference["losses"] if kind == "cpu" else tune(base, directory / "training").result["losses"]
        relative_error = (
            max(abs(actual - cpu) for actual, cpu in zip(losses, reference["losses"], strict=True)) / losses[0]
        )
        detail = f"the loss fell from {losses[0]:.2f} to {losses[-1]:.2f}"
        detail += f", within {relative_error:.1%} of the CPU's" * (kind != "cpu")
        yield "tune", losses[-1] < losses[0] / 4 and relative_error < TOLERANCE, detail

    backends = {name: module for name, module in BACKENDS.items() if name != "vllm" or kind == "vllm"}
    model_cache = ModelCache(devices.get_memory_budget(for_vllm=kind == "vllm"), backends)
    try:
        yield "serve", *await compare_score(model_cache, base, reference["logprob"])
        async with model_cache.acquire(tuned) as backend:
            request = Generate(model=tuned, prompt=QUESTION, sampling=Sampling(temperature=0, max_tokens=20))
            [reply] = await collect(backend.generate(request))
        yield "adapter", reply.text == ANSWER, f"it was taught {ANSWER!r}, and answers {reply.text!r}"
        if kind == "gpu":  # QLoRA needs bitsandbytes, whose native code is built for particular CUDA versions.
            nf4 = base.model_copy(update={"quantize": "nf4"})
            yield "4-bit", *await compare_score(model_cache, nf4, reference["logprob"])
    finally:
        await model_cache.release()


async def compare_score(model_cache: ModelCache, spec: ModelSpec, reference: float) -> tuple[bool, str]:
    backend: Any
    async with model_cache.acquire(spec) as backend:
        info = await asyncio.to_thread(backend.describe, Describe(model=spec))
        query = Score(model=spec, items=[Continuation(context=QUESTION, text=ANSWER)])
        [scored] = await asyncio.to_thread(backend.score, query)
    relative_error = abs(scored.logprob / reference - 1)
    return relative_error < TOLERANCE, f"{info.serving_path}: a score within {relative_error:.1%} of float32 on the CPU"


async def main(kind: str, directory: Path) -> None:
    print(
        json.dumps([{"check": name, "ok": ok, "detail": detail} async for name, ok, detail in check(kind, directory)])
    )


if __name__ == "__main__":
    try:
        asyncio.run(main(sys.argv[1], Path(sys.argv[2])))
    except Refused as error:
        sys.exit(str(error))
