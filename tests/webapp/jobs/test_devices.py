import pytest

from inference import devices
from webapp.jobs.devices import discover_devices


@pytest.mark.parametrize(("problem", "offered"), [("", "GPU-1"), ("The NVIDIA driver is too old.", "cpu")])
def test_a_worker_offers_only_a_gpu_that_torch_can_use(monkeypatch, caplog, problem, offered):
    monkeypatch.setattr(devices, "list_gpus", lambda: [devices.Gpu(0, "GPU-1", "A card", 2**33, 2**33, "470")])
    monkeypatch.setattr(devices, "get_torch_error", lambda: problem)
    assert [device["id"] for device in discover_devices()] == [offered]
    assert problem in caplog.text
