"""Loading on a GPU that other programs use too. test_server.py covers eviction by the budget."""

import pytest
import torch

from inference.devices import InsufficientMemoryError
from inference.model_cache import ModelCache
from tests.support import fake_backend


async def test_running_out_of_gpu_memory_evicts_idle_models_before_it_refuses(monkeypatch):
    model_cache, load = ModelCache(2**30, fake_backend.BACKENDS), fake_backend.load

    def load_alone(spec):
        if spec.name == "huge" or any(entry.backend for entry in model_cache.entries.values()):
            raise torch.OutOfMemoryError
        return load(spec)

    monkeypatch.setattr(fake_backend, "load", load_alone)
    for name in "first", "second":
        async with model_cache.acquire(fake_backend.make_spec(name)):
            assert [model["name"] for model in model_cache.get_status()["models"]] == [name]
    with pytest.raises(InsufficientMemoryError, match="no room for huge"):
        async with model_cache.acquire(fake_backend.make_spec("huge")):
            pass
