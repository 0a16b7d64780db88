"""Rollouts from a vLLM server that shares a GPU with the training run, and loads its adapter anew for each batch."""

import asyncio
import tempfile
from collections.abc import Collection
from pathlib import Path

from inference import devices
from inference.llm import adapters
from inference.protocol import ModelSource, ModelSpec, Sampling
from inference.sampling import make_rng
from inference.transport import Server
from inference.vllm import plan
from inference.vllm.bodies import build_request_body, build_sampling_options
from inference.vllm.footprint import measure_footprint
from inference.vllm.supervisor import Supervisor

Rollout = tuple[list[int], list[float]]  # the sampled ids, and vLLM's log-probability of each


class VllmRollouts:
    def __init__(self, base: ModelSpec, stop_ids: Collection[int], rank: int, budget_bytes: int) -> None:
        """Start vLLM in at most `budget_bytes` of GPU memory, for adapters of `rank`. Raises `Refused` if it cannot."""
        self._base = base.model_copy(update={"quantize": "none"})  # FP8 would widen the gap from the trainer.
        self._stop_ids = stop_ids
        footprint = measure_footprint(base.source)
        placement = plan.plan_placement(self._base, footprint, devices.list_gpus()[:1], budget_bytes, rank)
        self._supervisor = Supervisor(self._base, footprint, placement, log_name="rollouts")

    def sample(
        self, prompts: list[list[int]], sampling: Sampling, n: int, layers: dict[str, adapters.Factors]
    ) -> list[list[Rollout]]:
        """Return `n` rollouts for each prompt, from the base plus `layers`."""
        # vLLM keys its prefix cache by the adapter's name, which follows from this directory and so is never reused.
        with tempfile.TemporaryDirectory(prefix="rollout-adapter-") as directory:
            adapters.write(Path(directory), layers, self._base.source)
            return asyncio.run(self._sample_all(ModelSource(location=directory), prompts, sampling, n))

    def close(self) -> None:
        self._supervisor.stop()

    async def _sample_all(
        self, adapter: ModelSource, prompts: list[list[int]], sampling: Sampling, n: int
    ) -> list[list[Rollout]]:
        connections = asyncio.Semaphore(plan.MAX_SEQUENCES)

        async def sample_one(server: Server, name: str, prompt_index: int, sample_index: int) -> Rollout:
            prompt, rng = prompts[prompt_index], make_rng(sampling.seed, prompt_index, sample_index)
            options = build_sampling_options(prompt, sampling, self._stop_ids, self._supervisor.context_length, rng)
            body = build_request_body(name, "rollouts", "chat") | options | {"logprobs": 0}
            async with connections:
                [choice] = (await server.request_json("/completions", body))["choices"]
            return choice["token_ids"], choice["logprobs"]["token_logprobs"]

        async with self._supervisor.acquire_server(self._base.model_copy(update={"adapter": adapter})) as served:
            requests = [sample_one(*served, i, j) for i in range(len(prompts)) for j in range(n)]
            samples = await asyncio.gather(*requests)
        await self._supervisor.unload_adapter(adapter)
        return [samples[start : start + n] for start in range(0, len(samples), n)]
