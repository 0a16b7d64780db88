"""What a model and its ancestors were trained on."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from inference.errors import Refused
from training.records import DEFAULT_HELD_OUT, Record, compute_split_point
from webapp.catalog.models import LanguageModel
from webapp.datasets import test_sets, versions
from webapp.datasets.models import Version
from webapp.evals.models import WHOLE
from webapp.evals.options import TrainingSplit


def get_training_versions(model: LanguageModel) -> dict[Version, float]:
    """Each version, and the fraction of it that no stage has seen."""
    fractions: dict[Version, float] = {}
    for stage in model.get_lineage():
        for version in stage.versions.all():
            fractions[version] = min(_get_stage_held_out_fraction(stage), fractions.get(version, 1.0))
    return fractions


def collect_trained_split_points(model: LanguageModel, below: float) -> frozenset[float]:
    """The split points under `below` of the prompts that the model or an ancestor trained on, in any dataset."""
    seen: set[float] = set()
    for stage in model.get_lineage():
        if (fraction := _get_stage_held_out_fraction(stage)) < below:
            points = (
                compute_split_point(record) for version in stage.versions.all() for record in versions.read(version)
            )
            held_out_points = _get_held_out_points(stage)
            seen.update(point for point in points if fraction <= point < below and point not in held_out_points)
    return frozenset(seen)


def _get_stage_held_out_fraction(stage: LanguageModel) -> float:
    """Improve holds out no fraction. It learns from every ranking, and lists the prompts that it spared."""
    if stage.method == "improve":
        return 0
    return _get_training_split(stage).held_out


def compute_held_out_fraction(models: list[LanguageModel], version: Version) -> float:
    """The largest split of a dataset that none of these models has been trained on."""
    fractions = []
    for model in models:
        model_fractions = [
            fraction for seen, fraction in get_training_versions(model).items() if seen.name == version.name
        ]
        if 0 in model_fractions:
            raise Refused(f"{model} was trained on all of {version.name}, so none of it is held out.")
        fractions += model_fractions
    return min(fractions, default=DEFAULT_HELD_OUT)


def list_held_out_data(model: LanguageModel) -> list[dict[str, Any]]:
    """Return, as fields of `Evaluation`, each set of records that the model's or an ancestor's training left out."""
    fractions = get_training_versions(model)
    sets = []
    for stage in model.get_lineage():
        for fields in list_stage_held_out_data(stage, stage.job.result if stage.job else {}):
            if fields["held_out"] < WHOLE:  # A later stage may have trained on more of the version.
                fields["held_out"] = fractions[fields["version"]]
            if fields not in sets:
                sets.append(fields)
    return sets


def list_stage_held_out_data(stage: LanguageModel, result: Mapping[str, Any]) -> list[dict[str, Any]]:
    """As `list_held_out_data`, for the one training job that made `stage` and gave `result`."""
    trained = list(stage.versions.order_by("pk"))
    validation = Version.objects.published().filter(pk__in=_get_training_split(stage).validation)
    if validation:
        return [{"version": version, "held_out": WHOLE, "data_name": str(version)} for version in validation]
    if trained and (split_points := result.get("held_out_prompts")):
        selection = {"versions": [version.pk for version in trained], "split_points": split_points}
        data_name = f"the held-out prompts of {stage}"
        return [{"version": trained[0], "held_out": WHOLE, "selection": selection, "data_name": data_name}]
    fraction = _get_stage_held_out_fraction(stage)
    return [{"version": version, "held_out": fraction, "data_name": f"{version} held out"} for version in trained]


def iter_training_records(model: LanguageModel) -> Iterator[tuple[str, Record]]:
    """Yield (version name, record) for all that the model or an ancestor was trained on."""
    for stage in model.get_lineage():
        held_out_points = _get_held_out_points(stage)
        for version in stage.versions.all():
            records: Iterable[Record] = versions.read(version, "train", _get_stage_held_out_fraction(stage))
            if stage.job:
                records = test_sets.iter_remaining_records(stage.job, records)
            for record in records:
                if not (held_out_points and compute_split_point(record) in held_out_points):
                    yield str(version), record


def iter_training_texts(records: Iterable[tuple[str, Record]]) -> Iterator[tuple[str, str]]:
    """Yield (source, text). A response is joined to its question, so that a short question is found with its answer."""
    for source, record in records:
        turns = [turn["content"] for turn in record.context]
        if len(turns) > 1 or not record.responses:
            yield source, "\n".join(turns)
        for response in record.responses:
            yield source, "\n".join([*turns[-1:], response.text, response.reasoning])


def _get_held_out_points(stage: LanguageModel) -> set[float]:
    """Return the split points of the prompts that Improve kept out of its rollouts."""
    if stage.job is None:
        return set()
    result = stage.job.result or stage.job.state.get("result", {})  # The job may still be reaching its verdict.
    return set(result.get("held_out_prompts", ()))


def _get_training_split(stage: LanguageModel) -> TrainingSplit:
    return stage.job.get_options(TrainingSplit) if stage.job else TrainingSplit()
