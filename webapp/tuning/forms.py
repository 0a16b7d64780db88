from dataclasses import asdict
from typing import Any

from django import forms
from django.db.models import Q, QuerySet

from inference.errors import Refused
from training.config.descriptions import METHODS, TUNINGS
from training.config.settings import SIZES, Settings, list_method_options
from training.config.workload import build_new_architecture
from webapp.catalog import actions as catalog
from webapp.catalog.models import Kind, LanguageModel, LanguageModelQuerySet
from webapp.datasets.models import DatasetKind, Version
from webapp.evals.options import EvaluationJob
from webapp.jobs.forms import JobForm
from webapp.jobs.models import Job
from webapp.rubrics import lookup
from webapp.tuning import actions, checks
from webapp.tuning.options import IMITATIONS, TrainJob, TrainOptions
from webapp.tuning.recipe import find_versions
from webapp.tuning.rewards import CHECKERS, RewardChoice
from webapp.tuning.verdict_options import can_answer

MAX_TEXT = 20_000
AUTOMATIC = ("epochs", "batch_size", "learning_rate", "max_length", "beta")  # their defaults follow from the data


def _filter_models(*kinds: str) -> QuerySet[LanguageModel]:
    return LanguageModel.objects.visible_to(None).ready().filter(kind__in=kinds)


def _list_generators() -> LanguageModelQuerySet:
    return LanguageModel.objects.visible_to(None).ready().filter_generative()


def _to_choices(models: QuerySet[LanguageModel]) -> list[tuple[str, str]]:
    return [(name, name) for name in models.values_list("name", flat=True)]


class RewardField(forms.ChoiceField):
    """Its value is a reward model's name, or another kind of reward and its name, with a space between."""

    def __init__(self) -> None:
        super().__init__(label="Reward", choices=self._list_choice_groups)

    @staticmethod
    def _list_choice_groups() -> list[Any]:
        groups = {
            "Reward models": _to_choices(_filter_models(Kind.REWARD)),
            "Rubrics": [(f"rubric {name}", label) for name, label in lookup.list_rubric_choices()],
            "Checkers": [(f"checker {name}", label) for name, label in CHECKERS.items()],
            "Judges": [(f"judge {name}", name) for name, _ in _to_choices(_list_generators().filter_judges())],
        }
        return [(title, choices) for title, choices in groups.items() if choices]

    def clean(self, value: Any) -> RewardChoice:
        kind, _, name = super().clean(value).rpartition(" ")
        return RewardChoice(kind or "reward_model", name)

    @staticmethod
    def format_value(kind: str, name: str) -> str:
        if kind == "rubric":  # The choices name rubrics, not their versions.
            name = name.partition("@")[0]
        return name if kind == "reward_model" else f"{kind} {name}"


class VersionField(forms.ModelChoiceField):
    def __init__(self, *kinds: str, ranked: bool = False, **options: Any) -> None:
        """With `ranked`, only those that prefer some answer to another."""
        versions = (
            Version.objects.published()
            .trainable()
            .filter(kind__in=kinds, pairs__gte=int(ranked))
            .only("name", "number", "kind", "records", "pairs", "statistics")
        )
        super().__init__(versions, **options)

    def label_from_instance(self, version: Any) -> str:
        return f"{version} ({version.records:,} {'records' if version.records != 1 else 'record'})"


class VersionsField(VersionField, forms.ModelMultipleChoiceField):
    widget = forms.CheckboxSelectMultiple


class TrainForm(JobForm[TrainOptions]):
    """Has the options that its method takes. A hyperparameter that is left empty takes the method's default."""

    schema = TrainOptions

    def __init__(
        self, method: str, *arguments: Any, original: Job | None = None, requested_model: str = "", **options: Any
    ) -> None:
        """A clone of the job `original` can use that job's models, even if they have been archived."""
        super().__init__(*arguments, **options)
        self.method, self.description, self.original = method, METHODS[method], original
        self._archived_models: dict[str, LanguageModel] = {}
        hyperparameters = [name for name in list_method_options(method) if name != "from_scratch"]
        self.groups = {
            "main": self._make_main_fields(requested_model),
            "settings": {name: self._adapt_hyperparameter_field(name) for name in hyperparameters},
            "verdict": self._select_verdict_fields(),
            "after": self._make_chain_fields(),
        }
        self.fields = {name: field for group in self.groups.values() for name, field in group.items()}
        if original:
            stored = original.get_options(TrainJob)
            self.initial = _get_clone_initial(original, stored)
            self._add_original_model_choice(original, "model", stored.model)
            self._add_original_model_choice(original, "guide", stored.guide_model)

    def _make_main_fields(self, requested_model: str) -> dict[str, forms.Field]:
        description = self.description
        fields: dict[str, forms.Field] = {}
        can_start_from_scratch = "from_scratch" in description.options
        if description.starts_from:
            bases = [(m.name, m.name) for m in _filter_models(*description.starts_from) if not checks.is_elmo(m)]
            choices = [("", "No model"), *bases] if can_start_from_scratch else bases
            is_required = not can_start_from_scratch
            if requested_model and requested_model not in dict(choices) and bases:
                choices = [("", f"Choose one: {requested_model[:100]} does not suit this method"), *bases]
                self.initial["model"] = ""
            elif can_start_from_scratch and str(self.initial.get("model")) not in dict(choices):
                self.initial.update({"model": bases[0][0]} if bases else {"from_scratch": "small"})
            fields["model"] = forms.ChoiceField(label="Start from", choices=choices, required=is_required)
        if can_start_from_scratch:
            fields["from_scratch"] = self._make_size_field()
        if description.guide == "reward":
            fields["guide"] = RewardField()
            fields["judge"] = self.fields["judge"]
        if description.guide == "teacher":
            fields["guide"] = forms.ChoiceField(label="Teacher", choices=_to_choices(_list_generators()))
            fields["imitate"] = forms.ChoiceField(
                label="Learn from",
                choices=list(IMITATIONS.items()),
                help_text="Any model can write answers. Token distributions need the same vocabulary.",
            )
        fields["datasets"] = VersionsField(*description.data.dataset_kinds, ranked=description.ranked, label="Datasets")
        fields["name"] = forms.CharField(label=self.fields["name"].label, max_length=96)
        return fields

    def _select_verdict_fields(self) -> dict[str, forms.Field]:
        if not can_answer(self.description):
            return {}
        scoring_names = () if self.description.guide == "reward" else ("rubric", "judge")
        return {name: self.fields[name] for name in ("test_set", "baseline", "margin", *scoring_names)}

    def _make_chain_fields(self) -> dict[str, forms.Field]:
        fields: dict[str, forms.Field] = {}
        if self.description.precedes_dpo:
            fields["then_dpo"] = VersionField(
                DatasetKind.PREFERENCES, ranked=True, label="Then DPO on", required=False, empty_label="Nothing"
            )
        if self.description.generates_text:
            suites = [("", "Nothing"), *actions.list_suites()]
            fields["suite"] = forms.ChoiceField(label="Then evaluate the result on", choices=suites, required=False)
        return fields

    def _adapt_hyperparameter_field(self, name: str) -> forms.Field:
        """Return the schema's field for `name`, showing this method's choices and default."""
        field: Any = self.fields[name]
        if name == "tuning":
            field.choices = [("", "Default"), *((tuning, TUNINGS[tuning]) for tuning in self.description.tunings)]
        elif isinstance(field, forms.ChoiceField):
            field.choices = field.choices[1:]  # type: ignore[assignment,index]  # The default follows the blank one.
        elif isinstance(field, forms.IntegerField):  # FloatField is one too.
            default = getattr(Settings.from_defaults(self.method), name)
            field.widget.attrs["placeholder"] = "automatic" if name in AUTOMATIC else f"{default:g}"
        return field

    def _add_original_model_choice(self, original: Job, key: str, name: str) -> None:
        """Offer the model `name` that the job used for the field `key`, or else make the admin choose another."""
        field: Any = self.fields.get(key)
        if not (field and name):
            return
        if not (model := _find_job_model(original, name)):
            others = [choice for choice in field.choices if choice[0]]
            field.choices, self.initial[key] = [("", f"Choose one: {name} is not in the catalog"), *others], ""
        elif model.archived:
            self._archived_models[name] = model
            field.choices = [*field.choices, (self.initial[key], f"{name} (archived)")]

    def _make_size_field(self) -> forms.Field:
        if not METHODS[self.method].starts_from:  # It is no transformer, so it has other numbers of parameters.
            default = Settings.from_defaults(self.method).from_scratch
            return forms.ChoiceField(label="Size", choices=[(size, size) for size in SIZES], initial=default)
        sizes = [
            (size, f"New and {size}: about {_format_parameter_count(self.method, size)} parameters") for size in SIZES
        ]
        return forms.ChoiceField(
            label="Weights",
            choices=[("", "Go on from that model's"), *sizes],
            required=False,
            help_text="A new model takes only the tokenizer of the model above, or makes its own from the text.",
        )

    def group_fields(self) -> dict[str, list[forms.BoundField]]:
        return {key: [self[name] for name in group] for key, group in self.groups.items()}

    def get_options(self, **overrides: Any) -> TrainOptions:
        """The form needs no name, so that the estimate can come before one is typed."""
        data = self.cleaned_data
        if invalid_names := [name for name in self.errors if name != "name"]:
            if "datasets" in invalid_names:
                raise Refused("Choose a dataset to see the estimate.")
            raise Refused(f"Check “{self[invalid_names[0]].label}”.")
        validation = find_versions(self.original.get_options(TrainJob).validation) if self.original else []
        values = {
            "method": self.method,
            "name": data.get("name", ""),
            "datasets": list(map(str, data["datasets"])),
            "validation": list(map(str, validation)),
            "then_dpo": str(data["then_dpo"]) if data.get("then_dpo") else None,
            "then_evaluate": data.get("suite"),
        }
        if isinstance(guide := data.get("guide"), RewardChoice):
            values |= {"judge": data["judge"] if guide.kind == "rubric" else None, guide.kind: guide.name}
        elif guide:
            values["teacher"] = guide
        return super().get_options(**values | overrides)

    def find_model(self, name: str) -> LanguageModel:
        return self._archived_models.get(name) or catalog.find_model(name)


def _format_parameter_count(method: str, size: str) -> str:
    return f"{build_new_architecture(Settings.from_defaults(method, from_scratch=size)).parameters / 1e6:.2g}M"


def _find_job_model(job: Job, name: str) -> LanguageModel | None:
    """The model that a job knew by this name. A later one of the same name is another."""
    pin = job.state.get("model_pins", {}).get(name)
    same = Q(pk=pin["id"]) if pin else Q(created__lte=job.created) | Q(job__lt=job.pk)
    return LanguageModel.objects.ready().filter(same, name=name).first()


def _get_clone_initial(job: Job, stored: TrainJob) -> dict[str, Any]:
    """A job's choices and its chain as initial values. Defaults stay empty, so that they follow other changes."""
    settings = stored.settings
    values = {name: getattr(settings, name) for name in ("tuning", "from_scratch", "free_text")}
    data = list(Version.objects.published().filter(pk__in=stored.versions))
    defaults = actions.build_settings(settings.method, stored.model, data, stored.reward_kind, **values)
    values |= {name: value for name, value in asdict(settings).items() if value != getattr(defaults, name)}
    values |= {"model": stored.model, "datasets": stored.versions, "name": f"{stored.name[:90]}-2"}
    values |= {"guide": RewardField.format_value(stored.reward_kind, stored.guide), "imitate": stored.imitate}
    values |= stored.verdict.model_dump() | {"judge": stored.judge or stored.verdict.judge}
    if stored.verdict.rubric:
        values["rubric"] = stored.verdict.rubric.partition("@")[0]
    if dpo := job.followers.filter(kind="train").first():
        values["then_dpo"] = dpo.get_options(TrainJob).versions[0]
    if evaluation := (dpo or job).followers.filter(kind="evaluate").first():
        values["suite"] = evaluation.get_options(EvaluationJob).suite
    return values


class ScoreForm(forms.Form):
    reward_model = forms.ChoiceField(choices=lambda: _to_choices(_filter_models(Kind.REWARD)))
    prompt = forms.CharField(
        required=False,
        max_length=MAX_TEXT,
        widget=forms.Textarea({"rows": 3}),
        help_text="For a quality-estimation model, the source sentence as it stood in the dataset.",
    )
    text = forms.CharField(label="Answer", max_length=MAX_TEXT, widget=forms.Textarea({"rows": 4}))
    other = forms.CharField(
        label="Another answer, to compare", required=False, max_length=MAX_TEXT, widget=forms.Textarea({"rows": 4})
    )

    def has_choices(self) -> bool:
        return _filter_models(Kind.REWARD).exists()
