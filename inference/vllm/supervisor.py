"""Keeping a vLLM server running for one base model, with the adapters that requests ask for."""

import asyncio
import hashlib
import logging
import shutil
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from inference import devices
from inference.errors import Refused, Unavailable, Unsupported
from inference.home import get_cache_directory
from inference.llm import adapters
from inference.protocol import ModelSource, ModelSpec
from inference.sources import fetch
from inference.transport import Server
from inference.vllm import plan
from inference.vllm.adapter_files import convert_adapter, get_converted_directory
from inference.vllm.footprint import Footprint
from inference.vllm.options import BASE_NAME, build_launch_settings
from inference.vllm.process import VllmProcess

log = logging.getLogger(__name__)
DRAIN_SECONDS = 60
FAILED_RANK_SECONDS = 600  # After a failed restart for a rank, requests that need it fail without another attempt.
_start_lock = threading.Lock()  # A server that is starting has not yet taken the memory that it will.


class Supervisor:
    """Starts the server again when it has died, or when an adapter needs a higher rank than it has reserved."""

    def __init__(
        self, spec: ModelSpec, footprint: Footprint, placement: plan.Placement, log_name: str = "serving"
    ) -> None:
        self._spec, self._footprint = spec, footprint
        self._log_file = get_cache_directory("vllm", repr((log_name, spec.base))).with_suffix(".log")
        self._supports_lora = True
        self._adapter_names: dict[str, str] = {}  # identity -> vLLM's name for it
        self._failed_ranks: dict[int, tuple[float, Refused]] = {}  # rank -> when to try again, and the error
        self._request_counts: Counter[VllmProcess] = Counter()
        self._lock = threading.Lock()
        self._accepting = True  # False while the server is drained and restarted
        self._start(placement)

    @asynccontextmanager
    async def acquire_server(self, spec: ModelSpec) -> AsyncIterator[tuple[Server, str]]:
        """Yield the running server, and the name by which it knows `spec`."""
        name = self._adapter_names.get(spec.adapter.identity) if spec.adapter else BASE_NAME
        if name is None or not self._accepting or not self._process.alive:
            name = await asyncio.to_thread(self._prepare_model, spec)
        process = self._process
        self._request_counts[process] += 1
        try:
            yield process.server, name
        except Unavailable:
            await asyncio.to_thread(process.check)
            raise
        finally:
            self._request_counts[process] -= 1

    async def unload_adapter(self, adapter: ModelSource) -> None:
        if name := self._adapter_names.pop(adapter.identity, None):
            await self._process.server.post("/unload_lora_adapter", {"lora_name": name})
            shutil.rmtree(get_converted_directory(fetch(adapter)), ignore_errors=True)

    def stop(self) -> None:
        with self._lock:
            self._process.stop()

    def _prepare_model(self, spec: ModelSpec) -> str:
        with self._lock:
            if not self._process.alive:
                cause = self._process.read_last_error()
                log.error("vLLM has ended (%s), and is started again. Its logs are in %s", cause, self._log_file.parent)
                self._restart(self.placement)
            if spec.adapter is None:
                return BASE_NAME
            identity = spec.adapter.identity
            if identity not in self._adapter_names:
                self._adapter_names[identity] = self._load_adapter(spec, identity, fetch(spec.adapter))
            return self._adapter_names[identity]

    def _load_adapter(self, spec: ModelSpec, identity: str, directory: Path) -> str:
        rank = plan.round_up_rank(adapters.read_rank(directory))
        if self._supports_lora and rank > self.placement.lora.rank:
            self._reserve_rank(spec, rank)
        if not self._supports_lora:
            raise Unsupported(f"vLLM has no LoRA for the family of {spec.name}. Export it merged, and add that.")
        name = "adapter-" + hashlib.sha256(identity.encode()).hexdigest()[:16]
        body = {
            "lora_name": name,
            "lora_path": str(convert_adapter(spec.source, self._footprint.architecture, directory)),
            "is_3d_lora_weight": bool(self._footprint.architecture.experts),
        }
        try:
            asyncio.run(self._process.server.post("/load_lora_adapter", body))
        except Refused as error:
            if any(phrase in str(error) for phrase in ("vLLM would skip", "expected target modules")):
                message = f"vLLM cannot apply all of the adapter of {spec.name}. Export it merged, and add that."
                raise Unsupported(f"{message} {error}") from None
            raise
        return name

    def _reserve_rank(self, spec: ModelSpec, rank: int) -> None:
        """Restart the server with a plan for `rank`. If that fails, the previous plan is started again."""
        retry_time, error = self._failed_ranks.get(rank, (0.0, None))
        if error and time.monotonic() < retry_time:
            raise error.with_traceback(None)
        budget_bytes = devices.get_memory_budget(for_vllm=True)
        placement = plan.plan_placement(spec, self._footprint, devices.list_gpus(), budget_bytes, rank)
        previous = self.placement
        self._accepting = False
        try:
            self._drain()
            self._restart(placement)
        except Refused as error:
            log.error("vLLM did not start with LoRA rank %d, so it is started as before: %s", rank, error)
            self._restart(previous)
            failure = Unavailable(str(error))  # Not `Busy`, which clients would retry.
            self._failed_ranks[rank] = time.monotonic() + FAILED_RANK_SECONDS, failure
            raise failure from None
        finally:
            self._accepting = True

    def _drain(self) -> None:
        deadline = time.monotonic() + DRAIN_SECONDS
        while self._request_counts[self._process] and time.monotonic() < deadline:
            time.sleep(0.1)

    def _restart(self, placement: plan.Placement) -> None:
        self._adapter_names.clear()
        self._process.stop()
        self._start(placement)

    def _start(self, placement: plan.Placement) -> None:
        with _start_lock:
            try:
                process = self._launch(placement)
            except Unavailable:
                if not placement.lora.rank or b"does not support LoRA" not in self._log_file.read_bytes():
                    raise
                log.warning("vLLM has no LoRA for the family of %s, so it serves only the base.", self._spec.name)
                self._supports_lora = False
                placement = replace(placement, lora=plan.NO_LORA)
                process = self._launch(placement)
        self._process, self.placement = process, placement
        listing = asyncio.run(process.server.request_json("/models"))
        self.context_length = int(listing["data"][0]["max_model_len"])

    def _launch(self, placement: plan.Placement) -> VllmProcess:
        options, environment = build_launch_settings(self._spec, self._footprint, placement)
        return VllmProcess(self._spec.name, options, environment, self._log_file)
