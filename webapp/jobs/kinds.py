"""The kinds of job that apps have registered. Their code is named, not imported, so the web process loads none."""

from dataclasses import dataclass
from typing import Literal

Queue = Literal["training", "light"]
QUEUES: tuple[Queue, ...] = ("training", "light")


@dataclass(frozen=True)
class JobKind:
    function: str
    queue: Queue
    label: str
    outcome: str
    options: str
    list_page: str


KINDS: dict[str, JobKind] = {}


def register(
    name: str,
    function: str,
    *,
    queue: Queue = "light",
    label: str,
    options: str,
    outcome: str = "",
    list_page: str = "jobs:list",
) -> None:
    """`function` is the dotted path of `(run: Run) -> dict`. It may be run again after a crash, with `run.state`.

    `options` names the `JobOptions` class of its parameters.
    `outcome` names a `(job: Job) -> dict`, whose fields commands and the API report beside the job's result.
    `list_page` is the name of the URL that the sidebar marks on a job's page.
    """
    KINDS[name] = JobKind(function, queue, label, outcome, options, list_page)
