"""How long light commands and `serve` take to start, in this checkout and in another, taking turns.

python -m benchmarks.startup OTHER_CHECKOUT
"""

import argparse
import compileall
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from tests.support.site import ROOT, Site

COMMANDS = ["--help", "user somebody", "model list", "dataset list", "job list", "project list"]
REPEATS = 9


def time_command(site: Site, line: str) -> float:
    """For `serve`, until it answers a request."""
    began = time.perf_counter()
    if line == "serve":
        with site.serve():
            return time.perf_counter() - began
    site.run(*line.split()).check_returncode()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path)
    checkouts = {"other": parser.parse_args().other.resolve(), "this": ROOT}
    for root in checkouts.values():  # With PYTHONDONTWRITEBYTECODE set, a first run would not do this.
        for package in "annotate", "evaluation", "inference", "training", "webapp":
            compileall.compile_dir(root / package, quiet=2)
    with tempfile.TemporaryDirectory() as directory:
        sites = {
            name: Site(Path(directory, name), migrate=True, PYTHONPATH=str(root)) for name, root in checkouts.items()
        }
        for line in [*COMMANDS, "serve"]:
            durations = defaultdict(list)
            for _ in range(1 + REPEATS):  # The first run migrates the home.
                for name, site in sites.items():
                    durations[name].append(time_command(site, line))
            other, this = (statistics.median(durations[name][1:]) for name in sites)
            print(f"{line}: {other:.2f} s there, {this:.2f} s here, {this / other:.2f}x")


if __name__ == "__main__":
    main()
