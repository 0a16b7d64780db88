import pickle
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.support.tiny import save_tiny_model
from tests.support.tuning import assert_same, load_weights, make_preferences, make_task, run_to_completion
from training.config.estimate import MemoryPlan
from training.methods import language
from training.records import is_held_out
from training.run import session


def test_two_sharded_ranks_equal_one_and_resume(tmp_path, monkeypatch):
    """Five records in batches of four, a micro-batch each: the ranks' numbers of passes differ in every other step."""
    monkeypatch.setattr(language, "SAMPLE_TOKENS", 2)
    model = save_tiny_model(tmp_path / "m", tie_word_embeddings=True)
    records = [r for r in make_preferences(40) if not is_held_out(r)][:5] + list(
        filter(is_held_out, make_preferences(40))
    )
    options = {"batch_size": 4, "epochs": 2, "learning_rate": 1e-3, "checkpoint_seconds": 0}
    tasks = [
        make_task(
            method, model, tmp_path, tuning=tuning, plan=MemoryPlan("float32", 1, recompute, sharded=True), **options
        )
        for method, tuning, recompute in [("dpo", "full", False), ("kto", "lora", True), ("reward", "full", False)]
    ]
    (tmp_path / "runs").write_bytes(pickle.dumps([(task, records) for task in tasks]))
    torchrun = "torch.distributed.run --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    command = f"-m {torchrun} --nproc-per-node=2 -m tests.training.sharded_ranks"
    subprocess.run([sys.executable, *command.split(), tmp_path], check=True, timeout=300)

    for task, (two, resumed) in zip(tasks, pickle.loads((tmp_path / "results").read_bytes()), strict=True):
        unsharded_task = replace(task, directory=task.directory / "alone", plan=MemoryPlan(), checkpoint_seconds=600)
        single_rank = run_to_completion(session.train(unsharded_task, records))
        assert_same(single_rank, two)
        assert two.result["held_out"]["after"] == pytest.approx(
            single_rank.result["held_out"]["after"], rel=1e-2, abs=1e-4
        )
        assert resumed.result["losses"] == two.result["losses"] and torch.equal(
            load_weights(resumed), load_weights(two)
        )
