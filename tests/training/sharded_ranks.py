"""Run by `torchrun` for test_sharding.py: several sharded runs in one launch, since starting the ranks is slow."""

import pickle
import sys
from dataclasses import replace
from pathlib import Path

from torch import distributed

from training.methods import language
from training.run import session

if __name__ == "__main__":
    language.SAMPLE_TOKENS = 2
    directory = Path(sys.argv[1])
    distributed.init_process_group("gloo")
    results = []
    for task, records in pickle.loads((directory / "runs").read_bytes()):
        events = list(session.train(task, records))
        again = replace(task, directory=task.directory / "again", resume=task.directory / "step-2.safetensors")
        again.directory.mkdir(exist_ok=True)
        distributed.barrier()
        *_, resumed = session.train(again, records)
        results.append((events[-1], resumed))
    if distributed.get_rank() == 0:
        (directory / "results").write_bytes(pickle.dumps(results))
    distributed.destroy_process_group()
