"""Checks a machine with a GPU and times training on it, with no network. The report can be pasted into a bug.

    python -m benchmarks.gpu [--only checks|timings] [--logs DIRECTORY]

It runs `doctor`, the GPU tests and the whole loop. Then it times SFT, DPO, GRPO and QLoRA on a model of Llama 3.1 8B's
shape, beside TRL (with Liger, if that is installed) and Unsloth (if installed). It needs 20 GB of disk.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu.workload import CASES, SHAPES
from inference import devices, vllm

ROOT = Path(__file__).parents[2]
PACKAGES = ("torch", "transformers", "triton", "bitsandbytes", "trl", "liger-kernel", "unsloth")
OFFLINE = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1", "PYTHONUNBUFFERED": "1"}
PYTEST = ("-m", "pytest", "-q", "--tb=short", "-p", "no:django", "-p", "no:cacheprovider")


@dataclass
class StepResult:
    name: str
    status: str  # "passed", "failed" or "timed out"
    seconds: float
    lines: list[str]  # of its output


class StepRunner:
    """Runs each step as a child process with a log of its own, and ends it at a deadline that all steps share."""

    def __init__(self, log_directory: Path, home: Path, total_seconds: float) -> None:
        self._log_directory, self._deadline = log_directory, time.monotonic() + total_seconds
        self._environment = os.environ | OFFLINE | {"WHETSTONE_HOME": str(home)}

    def run(self, name: str, *arguments: object, python: str = sys.executable) -> StepResult:
        print(f"Running {name}", file=sys.stderr, flush=True)
        log_file, started = self._log_directory / f"{name.replace(' ', '-')}.log", time.monotonic()
        with log_file.open("wb") as log:
            options = {"cwd": ROOT, "env": self._environment, "stdout": log, "stderr": log, "process_group": 0}
            child = subprocess.Popen([python, *map(str, arguments)], **options)
        try:
            status = "failed" if child.wait(max(0, self._deadline - started)) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()
        return StepResult(name, status, time.monotonic() - started, log_file.read_text(errors="replace").splitlines())


def run_checks(runner: StepRunner, directory: Path) -> list[StepResult]:
    workers = ("-n", min(6, os.cpu_count() or 1)) if find_spec("xdist") else ()
    steps = [
        ("doctor", "-m", "webapp", "doctor"),
        ("training tests", *PYTEST, "--noconftest", *workers, "tests/training/test_gpu.py"),
        ("whole loop", "-m", "benchmarks.gpu.loop", directory),
    ]
    with ThreadPoolExecutor() as pool:  # These mostly wait for imports and compilers.
        results = list(pool.map(lambda step: runner.run(*step), steps))
    # These measure the card's free memory, so they run alone.
    return [*results, runner.run("serving tests", *PYTEST, "--confcutdir", "tests/gpu", "tests/gpu")]


def run_timings(runner: StepRunner, directory: Path, options: argparse.Namespace) -> list[StepResult]:
    creation = runner.run("model creation", "-m", "benchmarks.gpu.workload", directory, options.shape)
    if creation.status != "passed":
        return [creation]
    pythons = {"Whetstone": sys.executable, "TRL": find_spec("trl") and sys.executable}
    pythons["Unsloth"] = options.unsloth_python or (find_spec("unsloth") and sys.executable)
    return [
        runner.run(trainer, "-m", "benchmarks.gpu.trainers", trainer, directory, *options.cases, python=python)
        for trainer, python in pythons.items()
        if python
    ]


def describe_machine() -> list[str]:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    gpus = [f"{gpu.name}, {gpu.total_bytes >> 30} GB, driver {gpu.driver}" for gpu in devices.list_gpus()]
    serving = "vLLM" if vllm.get_command() else "Whetstone's engine"
    return [f"- {line}" for line in [*(gpus or ["No GPU"]), ", ".join(versions), f"Serving by {serving}"]]


def format_steps(results: list[StepResult]) -> list[str]:
    lines = ["| Step | Result | Seconds |", "|---|---|---|"]
    lines += [f"| {result.name} | {result.status} | {result.seconds:.0f} |" for result in results]
    for result in results:
        if result.status != "passed":
            lines += ["", f"The end of the log of {result.name}:", "```", *result.lines[-25:], "```"]
    return lines


def format_timings(runs: list[dict]) -> list[str]:
    lines = ["| Case | Trainer | Settings | Seconds | Against Whetstone | Peak GB |", "|---" * 6 + "|"]
    for case in CASES:
        case_runs = [run for run in runs if run["case"] == case]
        baseline = next((run.get("seconds") for run in case_runs if run["trainer"] == "Whetstone"), None)
        for run in case_runs:
            settings = ", ".join(f"{name}={value}" for name, value in run["settings"].items()) or "defaults"
            if "error" in run:
                figures = f"{run['error']} | |"
            else:
                ratio = f"{run['seconds'] / baseline:.2f}x" if baseline else ""
                figures = f"{run['seconds']:.2f} | {ratio} | {run['memory_gb']:.1f}"
            lines.append(f"| {case} | {run['trainer']} | {settings} | {figures} |")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=["checks", "timings"])
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--shape", choices=list(SHAPES), default="8b", help="tiny also runs without a GPU")
    parser.add_argument("--minutes", type=float, default=9.5, help="steps that are unfinished by then are ended")
    parser.add_argument("--logs", type=Path, help="a directory in which to keep each step's output")
    parser.add_argument("--unsloth-python", help="the Python of an environment that has Unsloth")
    options = parser.parse_args()
    if options.shape != "tiny" and not devices.list_gpus():
        sys.exit("nvidia-smi lists no GPU. `--shape tiny` tries this command on a CPU.")
    results: list[StepResult] = []
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        log_directory = options.logs or directory
        log_directory.mkdir(parents=True, exist_ok=True)
        runner = StepRunner(log_directory, directory / "whetstone", 60 * options.minutes)
        if options.only != "timings":
            results += run_checks(runner, directory)
        if options.only != "checks":
            results += run_timings(runner, directory, options)
    runs = [json.loads(line) for result in results for line in result.lines if line.startswith('{"trainer"')]
    print(*describe_machine(), "", *format_steps(results), "", *(format_timings(runs) if runs else ()), sep="\n")
    has_own_error = any("error" in run and run["trainer"] == "Whetstone" for run in runs)
    sys.exit(int(has_own_error or any(result.status != "passed" for result in results)))


if __name__ == "__main__":
    main()
