import json
import os

import torch

from tests.support.site import Site
from tests.support.vllm_parts import mock_gpus


def test_the_cpu_passes_and_a_gpu_or_a_vllm_that_cannot_be_used_fails(tmp_path, monkeypatch):
    mock_gpus(monkeypatch, tmp_path, 70)
    # Where there is a real GPU, the pretended one's id hides it.
    hidden = {"CUDA_VISIBLE_DEVICES": "GPU-0abc"} if torch.cuda.is_available() else {}
    done = Site(tmp_path / "home", VLLM_COMMAND=f"{os.devnull} serve", **hidden).run("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["driver"], report["training"]) == (1, False, "470.57", "the CPU")
    assert [(check["device"], check["check"], check["ok"]) for check in report["checks"]] == [
        *(("CPU", name, True) for name in ("tune", "serve", "adapter")),
        ("GPU 0", "start", False),
        ("vLLM", "start", False),
    ], report
    assert "torch" in report["checks"][3]["detail"] and "cannot be run" in report["checks"][4]["detail"]
