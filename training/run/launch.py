"""A run on several devices. `torchrun` starts this module once for each, and the first prints its events."""

import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from pkgutil import resolve_name

from pydantic import TypeAdapter

from inference.errors import Refused
from inference.garbage_collection import reduce_collection_frequency
from training.config.task import Event, TrainingTask
from training.records import Record

EVENT_PREFIX = "event "  # Libraries print too.
_EVENTS: TypeAdapter[Event] = TypeAdapter(Event)


def run_task(task: TrainingTask, records: Sequence[Record]) -> Iterator[Event]:
    """The task's session, in this process or on several."""
    session = train_distributed if task.settings.devices > 1 else resolve_name(task.settings.description.session)
    return session(task, records)


def train_distributed(task: TrainingTask, records: Sequence[Record]) -> Iterator[Event]:
    """Like `session.train`, on `task.settings.devices` processes."""
    (task_path := task.directory / "task.pickle").touch(mode=0o600)  # A judge's client holds the engine's secret.
    task_path.write_bytes(pickle.dumps((task, records)))
    command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command += [
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={task.settings.devices}",
        "-m",
        __name__,
        str(task.directory),
    ]
    log = task.directory / "torchrun.log"
    with log.open("wb") as errors, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as ranks:
        try:
            yield from (
                _EVENTS.validate_json(line[len(EVENT_PREFIX) :])
                for line in ranks.stdout or ()
                if line.startswith(EVENT_PREFIX)
            )
            ranks.wait()
        finally:
            ranks.terminate()
    if (error_path := task.directory / "refusal.txt").exists():
        raise Refused(error_path.read_text())
    if ranks.returncode:
        raise RuntimeError(f"torchrun failed:\n{log.read_text(errors='replace')[-4000:]}")


def _exit_with_parent(parent: int) -> None:
    """torchrun puts each rank in a session of its own, so killing the job's process group misses them."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def main(directory: Path) -> None:
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    reduce_collection_frequency()
    import torch

    task, records = pickle.loads((directory / "task.pickle").read_bytes())
    torch.distributed.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    try:
        for event in resolve_name(task.settings.description.session)(task, records):
            if torch.distributed.get_rank() == 0:
                print(EVENT_PREFIX + _EVENTS.dump_json(event).decode(), flush=True)
    except Refused as error:
        (directory / "refusal.txt").write_text(str(error))
        sys.exit(1)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
