"""Starting the labelling job on a dataset."""

from inference.errors import Refused
from webapp.accounts.models import User
from webapp.datasets import versions
from webapp.datasets.models import DatasetKind, Labels
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.serving import routing
from webapp.tuning import planning
from webapp.tuning.labelling.options import LabelJob, LabelOptions
from webapp.tuning.models import Input


def submit(options: LabelOptions, user: User | None = None) -> Job:
    """Queue a job that ranks the answers which `options.model` samples, or else the dataset's own."""
    version, reward = versions.find(options.dataset), options.reward
    versions.check_name(options.name)
    versions.check_labels(options.name, Labels.MODEL)
    reward.find()
    if options.pairwise and reward.kind != "judge":
        raise Refused("Comparing pairs needs a judge, and no reward model, checker or rubric.")
    if options.model:
        routing.resolve(options.model)
    if version.kind == DatasetKind.TEXT:
        raise Refused(f"{version} holds plain text, and ranking needs prompts.")
    if not options.model and version.kind != DatasetKind.PREFERENCES:
        raise Refused(f"{version} has no answers to compare. Choose a model to write them.")
    reward.filter_scorable(planning.sample_records([version]))
    pinned_rubric = {"rubric": reward.name, "judge": reward.judge} if reward.kind == "rubric" else {}
    stored = LabelJob.parse(dict(options) | pinned_rubric | {"version": version.pk})
    job = jobs.submit("label", f"Rank {version} with {reward}", stored, user=user)
    Input.objects.create(job=job, version=version)
    return job
