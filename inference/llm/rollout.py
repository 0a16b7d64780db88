"""Sampling from a model that lives in this process, such as one that is being trained."""

import copy
import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch

from inference import vllm
from inference.architecture import get_context_length
from inference.errors import ContextFull, Refused
from inference.llm.adapters import Adapter, Factors
from inference.llm.plan import LoadPlan
from inference.llm.runners.base import BLOCK, Output, Runner, count_blocks
from inference.llm.runners.paged import PagedRunner, select_runner_class
from inference.llm.scheduler import MAX_RUNNING, Scheduler
from inference.llm.sequences import GenerationSequence, ScoringSequence
from inference.protocol import ModelSpec, Sampling
from inference.sampling import SampledToken, log_probabilities, make_rng
from inference.vllm.rollout import VllmRollouts

TRAINING_MEMORY_MARGIN = 1.1  # on the estimated peak of training, before the rest of the GPU goes to vLLM
log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Sample:
    ids: list[int]
    complete: bool  # it ends with a stop token
    logprob: float = 0.0  # of all its tokens under the model itself, before temperature; only with `logprobs`
    token_logprobs: list[float] | None = None  # set if vLLM sampled it, whose arithmetic differs from the model's


class RolloutSampler:
    """Each call uses the weights as they are then, and reuses no cached tokens of an earlier call.

    When `model` is `base` plus low-rank changes, and `base` can run on the fused CPU kernels, sampling runs there as it
    does in serving: on `base` packed as its `quantize` says, with the changes as an adapter. After `enable_vllm` it
    runs in vLLM. Otherwise it calls the model's own modules, and on a GPU replays decoding steps as CUDA graphs.
    """

    def __init__(self, model: Any, stop_ids: Collection[int], base: ModelSpec | None = None) -> None:
        self._model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._stop_ids, self._base = stop_ids, base
        self._vllm: VllmRollouts | None = None

    def enable_vllm(self, rank: int, training_bytes: int) -> None:
        """Start vLLM for adapters of `rank`, if it is installed and fits on the GPU beside `training_bytes`."""
        if not self._base or not vllm.can_serve(self._base) or os.environ.get("WHETSTONE_ROLLOUTS") == "local":
            return
        budget_bytes = _count_usable_bytes(self._model.device) - TRAINING_MEMORY_MARGIN * training_bytes
        try:
            self._vllm = VllmRollouts(self._base, self._stop_ids, rank, max(0, int(budget_bytes)))
        except Refused as error:
            log.warning("Rollouts run in the training process, and not in vLLM: %s", error)
        else:
            weakref.finalize(self, self._vllm.close)

    @property
    def needs_layers(self) -> bool:
        """Whether `sample` reads its `layers`, which cost a copy of the adapter."""
        return self._vllm is not None or self.is_fused

    def sample(
        self,
        prompts: list[list[int]],
        sampling: Sampling,
        n: int = 1,
        layers: dict[str, Factors] | None = None,
        logprobs: bool = False,
    ) -> list[list[Sample]]:
        """`n` samples of each prompt, which depend on the seed and on their place in the result. No stop strings.

        `layers` holds all that the model adds to `base`, in the form of `Adapter.layers`.
        """
        context = get_context_length(self._model.config)
        if self._fused:
            context = min(context, self._fused.blocks * BLOCK)
        max_prompt_length = max(map(len, prompts), default=0)
        if max_prompt_length >= context:
            raise ContextFull(
                f"A prompt takes {max_prompt_length:,} tokens, and the model's context holds {context:,}."
            )
        sampling = sampling.apply_defaults()
        if self._vllm and layers:
            try:
                groups = self._vllm.sample(prompts, sampling, n, layers)
            except Refused as error:
                log.warning("Rollouts continue in the training process, since vLLM failed: %s", error)
                self._vllm.close()
                self._vllm = None
            else:
                return [[self._make_vllm_sample(*result) for result in group] for group in groups]
        adapter = Adapter("", layers) if self._fused and layers else None
        sequences = [
            GenerationSequence(prompt, sampling, make_rng(sampling.seed, i, j), self._stop_ids, context, adapter)
            for i, prompt in enumerate(prompts)
            for j in range(n)
        ]
        block_counts = sorted(count_blocks(min(len(s.tokens) + sampling.max_tokens, context)) for s in sequences)
        samples = self._run_sequences(sequences, sum(block_counts[-MAX_RUNNING:]), logprobs)
        return [samples[start : start + n] for start in range(0, len(samples), n)]

    def _make_vllm_sample(self, ids: list[int], token_logprobs: list[float]) -> Sample:
        return Sample(ids, ids[-1] in self._stop_ids, sum(token_logprobs), token_logprobs)

    def _run_sequences(self, sequences: list[GenerationSequence], blocks: int, logprobs: bool) -> list[Sample]:
        totals: defaultdict[GenerationSequence, float] = defaultdict(float)

        def add_logprob(sequence: GenerationSequence, output: Output) -> None:
            if isinstance(output, SampledToken):
                totals[sequence] += output.logprob
            else:
                totals[sequence] += float(log_probabilities(output)[sequence.tokens[-1]])

        with _set_eval_mode(self._model):
            scheduler = Scheduler(self._create_runner(blocks))
            for sequence in sequences:
                sequence.on_token = add_logprob if logprobs else None
                scheduler.add(sequence)
            while scheduler.busy:
                scheduler.step()
        return [Sample(s.tokens[s.prompt_length :], s.stopped, totals[s]) for s in sequences]

    def _create_runner(self, blocks: int) -> Runner:
        if self._fused:
            runner = copy.copy(self._fused)
            runner.blocks = min(runner.blocks, blocks)  # Blocks that are never used take no memory.
            return runner
        runner = self._runner_class(self._model, blocks)
        # A sharded model gathers its weights anew in each pass, so a graph would read freed memory.
        if isinstance(runner, PagedRunner) and runner.device.type == "cuda" and not _is_sharded(self._model):
            runner.enable_cuda_graphs()
        return runner

    @property
    def is_fused(self) -> bool:
        return self._fused is not None

    def iter_logits(self, texts: Sequence[tuple[list[int], int]], layers: dict[str, Factors]) -> Iterator[np.ndarray]:
        """For each text's ids and a position, the logits of `base` plus `layers` from there on. Needs `is_fused`."""
        assert self._fused
        scheduler = Scheduler(self._create_runner(2 * count_blocks(max(len(ids) for ids, _ in texts))))
        adapter = Adapter("", layers) if layers else None
        rows: list[np.ndarray] = []
        for ids, first in texts:
            scheduler.add(ScoringSequence(ids, first, lambda _, row: rows.append(row.copy()), adapter))
            while scheduler.busy:
                scheduler.step()
            yield np.stack(rows)
            rows.clear()

    @cached_property
    def _fused(self) -> Runner | None:
        plan = LoadPlan(self._base) if self._base and self._model.device == torch.device("cpu") else None
        with torch.autocast("cpu", enabled=False):
            runner = plan.build() if plan and plan.fused else None
        return runner if plan and plan.fused else None

    @cached_property
    def _runner_class(self) -> Any:
        return select_runner_class(self._model)


def _count_usable_bytes(device: torch.device) -> int:
    """Return the memory of `device` that is free or held by this process."""
    if device.type != "cuda":
        return psutil.virtual_memory().available
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)


def _is_sharded(model: Any) -> bool:
    return any(hasattr(module, "reshard") for module in model.modules())


@contextmanager
def _set_eval_mode(model: Any) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
