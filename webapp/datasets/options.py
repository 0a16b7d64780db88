"""The options of the jobs that import, download and derive datasets, and that freeze feedback."""

from typing import Any, Literal

from webapp.datasets import formats, versions
from webapp.datasets.curation import rubric_filter
from webapp.datasets.curation.recipe import Derivation, parse_weighted_sources
from webapp.datasets.formats.templates import TEMPLATES
from webapp.datasets.models import Labels, SharedExchange
from webapp.datasets.uploads import Upload
from webapp.jobs.options import JobOptions, define_option


class ReadingOptions(JobOptions):
    """What a file cannot say about itself."""

    mapping: dict[str, str] = define_option({}, help="The column that holds each field.")
    template: str = define_option(
        "",
        label="Task template",
        help=f"Makes records from a task's table: {', '.join(TEMPLATES)}.",
        choices={"": "None"} | {name: template.label for name, template in TEMPLATES.items()},
    )
    style: Literal["instruction", "chat"] = define_option(
        "instruction", label="Write rows as", choices={"instruction": "Instructions", "chat": "Chats"}
    )
    source_language: str = define_option("", max_length=50)
    target_language: str = define_option("", max_length=50)
    label_names: list[str] = define_option(
        [], help="What the labels or winners 0, 1, ... mean; or a ranker's buckets from best to worst."
    )
    lower_is_better: bool = define_option(False, label="A lower score is better")
    lines: Literal["", "prompts", "texts", "paragraphs"] = define_option(
        "",
        label="Read a text file as",
        choices={
            "": "Plain text, divided as the file suggests",
            "prompts": "One prompt per line",
            "texts": "One text per line",
            "paragraphs": "Paragraphs",
        },
    )
    separator: Literal["", "tab", ",", ";", "|"] = define_option(
        "",
        label="Cells are separated by",
        choices={"": "What the header suggests", ",": "Commas", ";": "Semicolons", "tab": "Tabs", "|": "Bars"},
    )
    decimal: Literal["", ".", ","] = define_option(
        "", label="Decimal mark", choices={"": "What the scores suggest", ".": "Point", ",": "Comma"}
    )
    unranked: bool = define_option(False, label="No column says which response is better")
    test_set: bool = define_option(False, label="Test set: scored whole, and never trained on")

    def to_import_options(self) -> formats.ImportOptions:
        return formats.ImportOptions(**self.model_dump())


class NamedOptions(JobOptions):
    name: str = define_option(positional=True, help="An existing name gets a new version.")


class NamingOptions(NamedOptions):
    labels: Literal["", "people", "model", "mixed", "unknown"] = define_option(
        "", label="Who wrote or ranked the responses", choices={"": "As the format suggests", **dict(Labels.choices)}
    )


class ImportJob(NamingOptions):
    options: ReadingOptions = define_option(internal=True)
    upload: Upload = define_option(internal=True)


class HubOptions(JobOptions):
    repository: str = define_option(label="Name on the hub", max_length=200, pattern=r"^[\w.-]+(/[\w.-]+)?$")
    subset: str = define_option("", max_length=200, help="Of a dataset on the hub that has several.")
    split: str = define_option("", max_length=200, help="Of a dataset on the hub; train by default.")


class DeriveOptions(JobOptions):
    sources: list[str] = define_option(
        flag="--from", metavar="DATASET[:WEIGHT]", help="NAME, NAME@NUMBER or NAME:WEIGHT."
    )
    dedupe: bool = define_option(False, label="Drop exact and near duplicates")
    mask_personal: bool = define_option(False, label="Mask e-mail addresses, phone and card numbers, and keys")
    where: list[str] = define_option([], metavar="EXPRESSION", help='A filter, such as: id == "q7" or length < 500.')
    remove: list[int] = define_option([], help="The numbers of records to remove, from 1.")
    not_in: list[str] = define_option([], metavar="DATASET", help="Drop what overlaps the prompts of this dataset.")
    not_in_benchmarks: list[str] = define_option(
        [], flag="--not-in-benchmark", metavar="TASK[=PATH]", help="Drop what overlaps this benchmark."
    )
    rubric: str = define_option(
        "", choices=rubric_filter.list_rubric_choices, help="Keep the records whose best response passes this rubric."
    )
    judge: str = define_option(
        "",
        choices=rubric_filter.list_judge_choices,
        metavar="MODEL",
        help="Of the rubric, by default its own. A preview leaves out a rubric that needs a judge.",
    )

    def to_derivation(self, **other_steps: Any) -> Derivation:
        """Return the derivation from the versions that `sources` and `not_in` name now."""
        pinned = rubric_filter.build_filter(self.rubric, self.judge) if self.rubric else None
        sources, weights = parse_weighted_sources(self.sources)
        return Derivation(
            sources=sources,
            weights=weights,
            not_in_versions=[versions.find(reference).pk for reference in self.not_in],
            rubric=pinned.reference if pinned else "",
            judge=pinned.judge_name if pinned else "",
            **self.model_dump(exclude={"sources", "not_in", "rubric", "judge"}),
            **other_steps,
        )


class DeriveJob(NamedOptions):
    derivation: Derivation = define_option(internal=True)

    def list_references(self, kind: str) -> list[Any]:
        name = {"rubric": self.derivation.rubric, "model": self.derivation.judge}.get(kind)
        return [name] if name else []


class FeedbackOptions(NamedOptions):
    kinds: list[SharedExchange.Kind] = define_option(label="Approved exchanges to include", min_length=1)
    unreviewed: bool = define_option(
        False,
        label="Also those that nobody has reviewed",
        help="KTO learns from liked and disliked answers together.",
    )
