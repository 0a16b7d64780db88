from typing import TYPE_CHECKING

from django.db import transaction
from django.db.models import OuterRef, ProtectedError, QuerySet, Subquery

from evaluation.rubrics.builtin import BUILTIN_RUBRICS
from inference.errors import Refused
from webapp.accounts.models import User
from webapp.catalog.models import LanguageModel
from webapp.datasets import counters, versions
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.rubrics import lookup
from webapp.rubrics.models import Rubric, RubricVersion

if TYPE_CHECKING:
    from evaluation.rubrics import schema
    from webapp.rubrics.options import AgreementOptions, FitOptions

FIT_JOB_KIND, AGREEMENT_JOB_KIND = "rubric-fit", "rubric-agreement"


def list_latest_versions() -> QuerySet[RubricVersion]:
    latest_number = RubricVersion.objects.filter(rubric=OuterRef("rubric")).values("number")[:1]
    latest = RubricVersion.objects.filter(number=Subquery(latest_number))
    return latest.select_related("rubric__judge").order_by("rubric__name")


def check_name(name: str) -> None:
    if not lookup.NAME.fullmatch(name):
        raise Refused("A rubric's name has up to 100 letters, digits, dots, hyphens and underscores.")
    if name in BUILTIN_RUBRICS:
        raise Refused(f"{name} is a built-in rubric. Choose another name.")


def save_rubric(
    name: str,
    rubric: "schema.Rubric",
    *,
    user: User | None = None,
    note: str = "",
    judge: LanguageModel | None = None,
    previous_number: int | None = None,
) -> RubricVersion:
    """Store `rubric` as the next version of `name`, unless it equals the latest one. `judge` becomes the default.

    With `previous_number`, 0 for a new rubric, it is refused if somebody else has saved a version since that one.
    """
    from webapp.rubrics.filters import compile_filter

    check_name(name)
    for expression in filter(None, (criterion.where for criterion in rubric.criteria)):
        compile_filter(expression)
    definition = rubric.to_data()
    with transaction.atomic():
        row, _ = Rubric.objects.select_for_update().get_or_create(name=name)
        if judge:
            row.judge = judge
            row.save(update_fields=["judge"])
        latest = row.versions.first()
        if latest and latest.definition == definition:
            return latest
        if latest and previous_number == 0:
            raise Refused(f"There is a rubric called {name} already.")
        if latest and previous_number not in (None, latest.number):
            raise Refused(f"{latest} was saved after you began. Open it in another tab, and make your change there.")
        # Results and jobs name NAME@NUMBER, so a number is not given again after a deletion.
        number = counters.allocate_number(f"rubric {name}")
        return row.versions.create(number=number, definition=definition, note=note[:200], user=user)


def delete_rubric(rubric: Rubric) -> None:
    for job in Job.objects.filter(status__in=(Job.Status.QUEUED, Job.Status.RUNNING)):
        if rubric.name in (reference.partition("@")[0] for reference in job.list_references("rubric")):
            raise Refused(f"{rubric} is used by job {job.pk}. Wait for it, or cancel it.")
    try:
        rubric.delete()
    except ProtectedError as error:
        raise Refused(f"{rubric} is used by {next(iter(error.protected_objects))}.") from None


def submit_fit(options: "FitOptions", user: User | None = None) -> Job:
    """Queue a fit, with its dataset pinned to a version. The judge is by default the rubric's own."""
    check_name(options.name)
    if not (options.dataset or options.guidelines.strip()):
        raise Refused("A fit needs rankings or guidelines. Give --dataset, --guidelines or both.")
    dataset = versions.find(options.dataset) if options.dataset else None
    if dataset and dataset.is_test_set:
        raise Refused(f"{dataset} is a test set, so no rubric may be fitted to it.")
    rubric = Rubric.objects.filter(name=options.name).first()
    judge_name = options.judge or (rubric.judge.name if rubric and rubric.judge else "")
    if judge_name:
        lookup.find_judge(judge_name)
    pinned = options.model_copy(update={"dataset": str(dataset or ""), "judge": judge_name})
    return jobs.submit(FIT_JOB_KIND, f"Fit the rubric {options.name}", pinned, user=user)


def submit_agreement(options: "AgreementOptions", user: User | None = None) -> Job:
    resolved, dataset = lookup.resolve_rubric(options.rubric), versions.find(options.dataset)
    judge = lookup.resolve_judge(resolved, options.judge)
    if not dataset.pairs:
        raise Refused(f"Agreement is measured on rankings, and no record of {dataset} prefers one response.")
    update = {"rubric": resolved.reference, "dataset": str(dataset), "judge": judge.name if judge else ""}
    title = f"Agreement of {resolved} with {dataset}"
    return jobs.submit(AGREEMENT_JOB_KIND, title, options.model_copy(update=update), user=user)
