"""The prompts, the parent's answers and their scores for the learning benchmark, each made once and kept."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.learning_preferences import Reply, judge
from inference.llm import backend
from inference.protocol import Generate, ModelSource, ModelSpec, Sampling
from inference.streams import collect
from webapp.datasets import formats

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNSEEN, SAMPLES, MAX_TOKENS = 100, 4, 96
PROJECT_TEMPERATURE = 0.9
load_backend = cache(lambda location: backend.load(make_spec(location)))


def make_spec(model: str, adapter: Path | None = None, **extra: Any) -> ModelSpec:
    extra |= {"adapter": ModelSource(location=str(adapter))} if adapter else {}
    return ModelSpec(name="model", kind="causal", source=ModelSource(location=model), quantize="int8", **extra)


def read_prompts(paths: Sequence[Path]) -> list[str]:
    """Short prompts that call for more than a few words, in a fixed random order."""
    records = [row.record for path in paths for row in formats.read(path) if isinstance(row, formats.Row)]
    open_ended = [r for r in records if all(len(response.text.split()) >= 12 for response in r.responses)]
    prompts = sorted({record.prompt for record in open_ended if len(record.prompt) <= 300})
    return [prompts[i] for i in np.random.default_rng(0).permutation(len(prompts))]


def sample(spec: ModelSpec, prompts: Sequence[str], count: int, seed: int, **sampling: Any) -> list[list[Reply]]:
    async def generate_replies(number: int, prompt: str, slots: asyncio.Semaphore) -> list[Reply]:
        settings = Sampling(max_tokens=MAX_TOKENS, seed=seed * 10_000 + number, **sampling)
        request = Generate(model=spec, prompt=[{"role": "user", "content": prompt}], sampling=settings, n=count)
        async with slots:
            completions = await collect(load_backend(spec.source.location).generate(request))
        return [Reply(prompt, completion.text, completion.finish.complete) for completion in completions]

    async def generate_all() -> list[list[Reply]]:
        slots = asyncio.Semaphore(64 // count)
        return await asyncio.gather(*(generate_replies(number, prompt, slots) for number, prompt in enumerate(prompts)))

    return asyncio.run(generate_all())


class BenchmarkData:
    """The first UNSEEN prompts are for judging, and those after them for ranking."""

    def __init__(self, directory: Path, model: str, prompt_files: Sequence[Path] | None, test_count: int) -> None:
        self.directory, self.model = directory, model
        directory.mkdir(parents=True, exist_ok=True)
        if prompt_files:
            (directory / "prompts.json").write_text(json.dumps(read_prompts(prompt_files)))
        self.prompts: list[str] = json.loads((directory / "prompts.json").read_text())
        self.test_prompts = self.prompts[: min(test_count, UNSEEN)]

    def get_unseen_replies(self) -> list[list[Reply]]:
        return self._get_samples("unseen", self.test_prompts, 1000)

    def get_ranked_replies(self, count: int) -> list[list[Reply]]:
        return self._get_samples("ranked", self.prompts[UNSEEN : UNSEEN + count], 2000, temperature=PROJECT_TEMPERATURE)

    def get_scores(self, preference: str, count: int) -> np.ndarray:
        """(count, SAMPLES), of the ranked answers."""

        def compute_from(start: int) -> list[list[float]]:
            replies = [reply for group in self.get_ranked_replies(count)[start:] for reply in group]
            return judge(preference, replies).reshape(-1, SAMPLES).tolist()

        return np.array(self._load_or_compute(f"scores {preference}", count, compute_from))

    def _get_samples(self, name: str, prompts: Sequence[str], seed: int, **sampling: Any) -> list[list[Reply]]:
        def compute_from(start: int) -> list[list[dict[str, Any]]]:
            groups = sample(make_spec(self.model), prompts[start:], SAMPLES, seed + start, **sampling)
            return [[asdict(reply) for reply in group] for group in groups]

        return [
            [Reply(**reply) for reply in group] for group in self._load_or_compute(name, len(prompts), compute_from)
        ]

    def _load_or_compute(self, name: str, count: int, compute_from: Callable[[int], list[Any]]) -> list[Any]:
        path = self.directory / f"{name}.json"
        cached = json.loads(path.read_text()) if path.exists() else []
        if len(cached) < count:
            cached += compute_from(len(cached))
            path.write_text(json.dumps(cached))
        return cached[:count]
