"""Which models the engine holds: loaded on demand, within a memory budget, the longest idle evicted first."""

import asyncio
import gc
import importlib
import logging
import math
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from inference import devices, vllm
from inference.backend import MODEL_BUILD_LOCK, Backend
from inference.errors import Busy, Refused, Unsupported
from inference.protocol import ModelSpec
from inference.sources import check_fingerprint

log = logging.getLogger(__name__)

# Each has `estimate_bytes(spec)` and `load(spec)`, and is imported when a model of its kind is first asked for.
BACKENDS = {
    "causal": "inference.llm.backend",
    "gguf": "inference.llm.backend",
    "ngram": "inference.ngram.backend",
    "encoder": "inference.encoder.backend",
    "classifier": "inference.encoder.classifier",
    "reward": "inference.llm.reward",
    "vllm": "inference.vllm.backend",  # in place of "causal", where `vllm.serves` says so
}
MEMORY_WAIT_SECONDS = 120.0
IDLE_WAIT_SECONDS = 60.0  # for the answers of a vLLM server whose GPU a training job wants
VLLM_RESTART_DELAY_SECONDS = 120.0  # in which that job takes the memory, before vLLM may start again in what is left


@dataclass(eq=False)
class CacheEntry:
    key: tuple[str, ...]
    spec: ModelSpec
    loading: "asyncio.Task[None]" = field(init=False)
    backend: Backend | None = None
    on_vllm: bool = False
    reserved: int = 0  # the estimate, which stands until the backend can say
    users: int = 0
    loaded_at: float = 0  # Unix time
    last_used: float = field(default_factory=time.monotonic)

    @property
    def size(self) -> int:
        return self.backend.memory_bytes if self.backend else self.reserved


class ModelCache:
    """Used from the server's event loop only. Slow steps run on threads."""

    def __init__(self, budget_bytes: int, backends: Mapping[str, str] = BACKENDS) -> None:
        self.budget = budget_bytes
        self.backends = backends
        self.entries: dict[tuple[str, ...], CacheEntry] = {}
        self._changed = asyncio.Event()
        self._reservation_lock = asyncio.Lock()
        self._vllm_blocked_until = 0.0

    @asynccontextmanager
    async def acquire(self, spec: ModelSpec) -> AsyncIterator[Backend]:
        """The backend of `spec`, which is not evicted meanwhile."""
        key = (*spec.base, check_fingerprint(spec.source))  # Weights that were replaced on disk are loaded anew.
        entry = self.entries.get(key)
        if entry is None:
            entry = self.entries[key] = CacheEntry(key, spec)
            entry.loading = asyncio.create_task(self._load(entry))
            entry.loading.add_done_callback(lambda task: task.cancelled() or task.exception())
        entry.users += 1
        try:
            await asyncio.shield(entry.loading)  # others may be waiting for it too
            assert entry.backend
            yield entry.backend
        finally:
            entry.users -= 1
            entry.last_used = time.monotonic()
            self._changed.set()

    def get_used_bytes(self) -> int:
        return sum(entry.size for entry in self.entries.values())

    def get_status(self) -> dict[str, Any]:
        models = [
            {
                "name": entry.spec.name,
                "kind": entry.spec.kind,
                "memory_bytes": int(entry.size),
                "loaded": entry.backend is not None,
                "loaded_at": entry.loaded_at,
                "requests": entry.users,
            }
            for entry in self.entries.values()
        ]
        return {"budget_bytes": self.budget, "used_bytes": int(self.get_used_bytes()), "models": models}

    async def release(self, requested_bytes: int | None = None) -> int:
        """Unload models until this much is freed, or all that are idle. Gives the bytes freed.

        A training job asks this for its GPU's sake. So vLLM servers go first, and their answers are waited for.
        """
        target_bytes, freed = math.inf if requested_bytes is None else requested_bytes, 0
        with suppress(TimeoutError):
            deadline = asyncio.get_running_loop().time() + IDLE_WAIT_SECONDS
            while freed < target_bytes and any(entry.on_vllm for entry in self.entries.values()):
                self._changed.clear()
                if not (more := await self._evict(target_bytes - freed, lambda entry: entry.on_vllm)):
                    async with asyncio.timeout_at(deadline):
                        await self._changed.wait()
                freed += more
        if freed and requested_bytes:
            self._vllm_blocked_until = time.monotonic() + VLLM_RESTART_DELAY_SECONDS
        return freed + await self._evict(target_bytes - freed)

    async def _evict(self, target_bytes: float, predicate: Callable[[CacheEntry], bool] = lambda entry: True) -> int:
        freed = 0
        while freed < target_bytes and (idle := list(filter(predicate, self._list_idle()))):
            entry = min(idle, key=lambda entry: entry.last_used)
            freed += int(entry.size)
            del self.entries[entry.key]
            await asyncio.to_thread(_unload, entry)
            self._changed.set()
        return freed

    def _list_idle(self) -> list[CacheEntry]:
        return [entry for entry in self.entries.values() if entry.backend and not entry.users]

    async def _load(self, entry: CacheEntry) -> None:
        spec = entry.spec

        def import_backend() -> ModuleType:
            entry.on_vllm = "vllm" in self.backends and vllm.can_serve(spec)
            with nullcontext() if spec.kind == "ngram" else MODEL_BUILD_LOCK:
                return importlib.import_module(self.backends["vllm" if entry.on_vllm else spec.kind])

        def load(module: ModuleType) -> Backend:
            with nullcontext() if spec.kind == "ngram" or entry.on_vllm else MODEL_BUILD_LOCK:
                try:
                    return module.load(spec)
                except RuntimeError as error:
                    if not ((torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError)):
                        raise
            _free_memory()  # Out here, since the error's traceback holds the weights that were loaded.
            raise devices.InsufficientMemoryError(
                f"The GPU has no room for {spec.name}. Try again when other work has finished."
            )

        try:
            if spec.kind not in self.backends:
                raise Unsupported(f"The engine does not serve models of the kind {spec.kind}.")
            module = await asyncio.to_thread(import_backend)
            if entry.on_vllm:
                await asyncio.sleep(self._vllm_blocked_until - time.monotonic())
            await self._reserve(entry, await asyncio.to_thread(module.estimate_bytes, spec))
            while entry.backend is None:
                try:
                    entry.backend = await asyncio.to_thread(load, module)
                except (
                    devices.InsufficientMemoryError
                ):  # The budget is of all GPUs together, and other programs use them too.
                    if not await self._evict(1):
                        raise
            entry.loaded_at = time.time()
            log.info("Loaded %s (%s)", spec.name, _format_megabytes(entry.size))
        except BaseException as error:
            del self.entries[entry.key]
            if isinstance(error, Refused) and spec.source.location.startswith("/"):  # Any user may read this.
                error.args = (str(error).replace(spec.source.location, spec.name),)
            raise
        finally:
            self._changed.set()

    async def _reserve(self, entry: CacheEntry, needed: int) -> None:
        needs = f"{entry.spec.name} needs about {_format_megabytes(needed)} of memory"
        if needed > self.budget:
            raise Refused(
                f"{needs}, and the engine has {_format_megabytes(self.budget)}. Quantize it or choose a smaller one."
            )
        try:
            async with asyncio.timeout(MEMORY_WAIT_SECONDS):
                while not await self._try_to_reserve(entry, needed):
                    await self._changed.wait()
        except TimeoutError:
            usage = (
                f"models in use hold {_format_megabytes(self.get_used_bytes())} of the engine's "
                f"{_format_megabytes(self.budget)}"
            )
            raise Busy(f"{needs}, and {usage}. Try again when they have finished.") from None

    async def _try_to_reserve(self, entry: CacheEntry, needed: int) -> bool:
        async with self._reservation_lock:
            self._changed.clear()
            shortfall = self.get_used_bytes() + needed - self.budget
            if shortfall > sum(idle.size for idle in self._list_idle()):
                return False
            await self._evict(shortfall)
            if self.get_used_bytes() + needed > self.budget:  # a model that was idle has been taken up again
                return False
            entry.reserved = needed
            return True


def _unload(entry: CacheEntry) -> None:
    if entry.backend:
        entry.backend.close()
    entry.backend = None
    _free_memory()
    log.info("Unloaded %s", entry.spec.name)


def _free_memory() -> None:
    gc.collect()  # a model's modules refer to each other
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # Otherwise torch keeps the memory, and no other process can have it.


def _format_megabytes(size: int) -> str:
    return f"{size / 2**20:,.0f} MB"
