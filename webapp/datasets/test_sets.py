"""Test sets: datasets that are scored whole, and whose prompts are kept out of every training run."""

from collections.abc import Iterable, Iterator

from inference.errors import Refused
from training.records import Record
from webapp.datasets import versions
from webapp.datasets.curation.prompt_index import PromptIndex
from webapp.datasets.models import Version
from webapp.jobs.models import Job
from webapp.jobs.run import Run

STATE_KEY = "excluded_test_sets"  # in a training job's state: the ids of the versions that it left out


def set_test_set(version: Version, is_test_set: bool = True) -> None:
    """Make every version of the dataset a test set, or an ordinary dataset again."""
    Version.objects.filter(name=version.name).update(is_test_set=is_test_set)
    version.is_test_set = is_test_set


def find_test_set(reference: str) -> Version:
    version = versions.find(reference)
    if not version.is_test_set:
        raise Refused(
            f"{version} is not a test set. Make it one on its page, or with `dataset test-set {version.name}`."
        )
    return version


def require_trainable(version: Version) -> None:
    if version.is_test_set:
        raise Refused(f"{version} is a test set, so no model may be trained on it.")


def exclude_test_cases(run: Run, records: Iterable[Record]) -> list[Record]:
    """Return the records whose prompts are in no test set, exactly or nearly.

    The test sets are pinned at the first call, so that a resumed job trains on the same records.
    """
    if STATE_KEY not in run.state:
        run.save(**{STATE_KEY: list(Version.objects.published().test_sets().values_list("pk", flat=True))})
    candidates = list(records)
    remaining = list(iter_remaining_records(run.job, candidates))
    if candidates and not remaining:
        raise Refused("Every record repeats a prompt of a test set, so there is nothing to train on.")
    if dropped_count := len(candidates) - len(remaining):
        run.log(
            f"Left out {dropped_count:,} of {len(candidates):,} records: their prompts are in a test set, or nearly."
        )
    return remaining


def iter_remaining_records(job: Job, records: Iterable[Record]) -> Iterator[Record]:
    """Yield `records` without the prompts of the test sets that the training job `job` left out."""
    excluded = Version.objects.published().filter(pk__in=job.state.get(STATE_KEY, []))
    index = PromptIndex(case for version in excluded for case in versions.read(version))
    return (record for record in records if not index.find_matches(record))
