"""These tests need an NVIDIA GPU. Without one they are skipped, under CI too.

They need neither Django nor a network: `pytest -p no:django --confcutdir tests/gpu tests/gpu` runs them alone.
"""

import pytest

from inference import devices


@pytest.fixture(autouse=True, scope="session")
def gpus():
    return devices.list_usable_gpus() or pytest.skip("there is no GPU that torch can use")


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("WHETSTONE_HOME", str(tmp_path / "home"))
