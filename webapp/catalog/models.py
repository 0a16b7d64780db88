import secrets
from typing import TYPE_CHECKING, Any

from django.db import models, transaction
from django.db.models.signals import post_delete, post_save
from django.urls import reverse
from django.utils import timezone

from webapp.accounts.models import User
from webapp.datasets.models import Version
from webapp.jobs.models import Job
from webapp.storage import files

if TYPE_CHECKING:
    from inference.protocol import ModelSpec
    from training.verdict import Comparison


class Kind(models.TextChoices):
    CAUSAL = "causal", "Language model"
    GGUF = "gguf", "GGUF model"
    NGRAM = "ngram", "N-gram model"
    ENCODER = "encoder", "Encoder"
    CLASSIFIER = "classifier", "Classifier"
    REWARD = "reward", "Reward model"
    ENDPOINT = "endpoint", "Other server"


GENERATIVE_KINDS = (Kind.CAUSAL, Kind.GGUF, Kind.NGRAM, Kind.CLASSIFIER, Kind.ENDPOINT)
KINDS_WITHOUT_INSTRUCTIONS = (Kind.NGRAM, Kind.CLASSIFIER)  # They reply, but cannot follow an instruction.
DEFAULT_DEPLOYMENT = "default"  # the name of the one that new chats start with


class CatalogStamp(models.Model):
    """One row, whose token changes with every model, deployment and revision. It tells a cache that it is stale."""

    token = models.CharField(max_length=16)

    def __str__(self) -> str:
        return self.token

    @classmethod
    def renew(cls, **signal_arguments: Any) -> None:
        """Until its transaction ends, this also makes other changes to the catalog wait."""
        stamp = cls(pk=1, token=secrets.token_hex(8))
        CatalogStamp.objects.bulk_create([stamp], update_conflicts=True, update_fields=["token"], unique_fields=["id"])


class LanguageModelQuerySet(models.QuerySet["LanguageModel"]):
    def update(self, **fields: Any) -> int:
        with transaction.atomic():
            CatalogStamp.renew()
            return super().update(**fields)

    def visible_to(self, user: User | None) -> "LanguageModelQuerySet":
        """What a picker offers. Admins, and commands (None), also get models that are not published."""
        current = self.filter(archived=False)
        return current if user is None or user.is_admin else current.filter(published=True)

    def ready(self) -> "LanguageModelQuerySet":
        return self.filter(is_ready=True)

    def filter_generative(self) -> "LanguageModelQuerySet":
        """Select the models that generate text."""
        return self.filter(kind__in=GENERATIVE_KINDS)

    def filter_judges(self) -> "LanguageModelQuerySet":
        """Select the models that can follow an instruction."""
        return self.filter_generative().exclude(kind__in=KINDS_WITHOUT_INSTRUCTIONS)


class LanguageModel(models.Model):
    name = models.CharField(max_length=100, unique=True)
    kind = models.CharField(max_length=16, choices=Kind)

    # The base weights are at `location` (a hub name, a path or a URL), or in our storage under the key `stored`.
    location = models.CharField(max_length=1000, blank=True)
    revision = models.CharField(max_length=64, blank=True)
    stored = models.CharField(max_length=300, blank=True)
    adapter = models.CharField(max_length=300, blank=True)  # a storage key
    quantize = models.CharField(max_length=8, default="none")
    dtype = models.CharField(max_length=16, blank=True)
    remote_name = models.CharField(max_length=300, blank=True)
    api_key = models.CharField(max_length=1000, blank=True)
    info = models.JSONField(default=dict)  # the fields of inference.protocol.ModelInfo, as far as known
    architecture = models.JSONField(default=dict)  # of the base weights; read it with `measuring.get_architecture`
    # Of base weights in a directory, which can be replaced. For an adapter, it is of the weights that it was tuned on.
    fingerprint = models.CharField(max_length=64, blank=True)
    system_prompt = models.TextField(blank=True)  # for conversations that have none
    temperature = models.FloatField(null=True)  # for requests that give none; Improve may choose one
    answer_format = models.JSONField(default=dict)  # its labels or JSON schema: see `ModelSpec.answer_format`
    input_price = models.FloatField(null=True)  # these two are for a million tokens
    output_price = models.FloatField(null=True)

    parent = models.ForeignKey("self", models.PROTECT, null=True, related_name="children")
    versions = models.ManyToManyField(Version, through="TrainedOn", related_name="+")
    job = models.ForeignKey(Job, models.PROTECT, null=True, related_name="made")
    method = models.CharField(max_length=40, blank=True)
    held_out = models.JSONField(default=dict)  # {"before": {"loss": ..., "accuracy": ...}, "after": {...}}

    is_ready = models.BooleanField(default=False)
    published = models.BooleanField(default=False)
    archived = models.BooleanField(default=False)
    created = models.DateTimeField(default=timezone.now)

    objects = LanguageModelQuerySet.as_manager()
    pinned = False  # set on the instance that a job uses, whose spec then refuses replaced weights

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("catalog:detail", args=[self.pk])

    def to_spec(self) -> "ModelSpec":
        from inference.protocol import ModelSource, ModelSpec

        if self.stored:
            source = files.get_source(self.stored)
        else:
            expected = self.fingerprint if self.adapter or self.pinned else ""
            source = ModelSource(location=self.location, revision=self.revision, fingerprint=expected)
        names = "name", "kind", "quantize", "remote_name", "api_key", "system_prompt", "temperature"
        fields = {name: getattr(self, name) for name in names}
        if self.kind != Kind.CLASSIFIER:  # A classifier's labels are in its files.
            fields["answer_format"] = self.answer_format
        adapter = files.get_source(self.adapter) if self.adapter else None
        return ModelSpec.model_validate(fields | {"source": source, "adapter": adapter, "dtype": self.dtype or None})

    @property
    def sampling(self) -> dict[str, float]:
        """The values that it samples with when a request leaves them out, as far as they are its own."""
        overrides = {} if self.temperature is None else {"temperature": self.temperature}
        return self.info.get("sampling", {}) | overrides

    @property
    def serving_settings(self) -> dict[str, Any]:
        """What its answers depend on besides its weights. A result that was measured with other values is stale."""
        return {"system_prompt": self.system_prompt, "sampling": self.sampling}

    @property
    def is_generative(self) -> bool:
        return self.kind in GENERATIVE_KINDS

    @property
    def takes_system_prompt(self) -> bool:
        return self.is_generative and self.kind not in KINDS_WITHOUT_INSTRUCTIONS

    @property
    def failed(self) -> bool:
        """Whether adding it has ended without success."""
        return not self.is_ready and not (self.job and self.job.active)

    @property
    def problem(self) -> str:
        """Why it cannot answer, if it cannot. For a list, use `select_related("job")`."""
        job = None if self.is_ready else self.job
        if job is None:
            return ""
        if job.active:
            return f"still being prepared ({job.done / job.total:.0%})" if job.total else "still being prepared"
        return job.error or "its preparation was cancelled"

    @property
    def comparison(self) -> "Comparison | None":
        """How a model that was tuned here compares with what it started from."""
        if not self.method or self.kind == Kind.NGRAM:
            return None
        from training.verdict import load_comparison  # Every command imports this module, and few need that one.

        return load_comparison(self.held_out, self.serving_settings)

    def format_held_out_scores(self) -> list[tuple[str, str, str]]:
        """(title, before, after) for each score on the held-out data of its training, as people read them."""
        before, after = (self.held_out.get(when) or {} for when in ("before", "after"))

        def format_score(name: str, value: object) -> str:
            return format(value, ".1%" if name == "accuracy" else ".3f") if isinstance(value, int | float) else ""

        return [
            (name.replace("_", " ").capitalize(), format_score(name, before.get(name)), after_text)
            for name in after
            if (after_text := format_score(name, after[name]))
        ]

    def compute_cost(self, prompt_tokens: float, completion_tokens: float) -> float:
        return (prompt_tokens * (self.input_price or 0) + completion_tokens * (self.output_price or 0)) / 10**6

    def get_lineage(self) -> list["LanguageModel"]:
        """This model, its parent, and so on."""
        return [self, *(self.parent.get_lineage() if self.parent else [])]


class TrainedOn(models.Model):
    model = models.ForeignKey(LanguageModel, models.CASCADE)
    version = models.ForeignKey(Version, models.PROTECT, related_name="+")

    def __str__(self) -> str:
        return f"the model {self.model}"


class DeploymentQuerySet(models.QuerySet["Deployment"]):
    def visible_to(self, user: User | None) -> "DeploymentQuerySet":
        """Select those that `user` may call, whether or not they may use their models. A command has no user."""
        return self if user is None or user.is_admin else self.filter(published=True)


class Deployment(models.Model):
    """A stable name for whichever revision is live. Change it inside `revisions.lock_deployment`."""

    name = models.CharField(max_length=100, unique=True)
    published = models.BooleanField(default=True)
    created = models.DateTimeField(default=timezone.now)

    live = models.ForeignKey("Revision", models.SET_NULL, null=True, related_name="+")
    candidate = models.ForeignKey("Revision", models.SET_NULL, null=True, related_name="+")
    traffic = models.FloatField(default=0)  # the candidate's share
    shadow = models.BooleanField(default=False)  # the candidate also gets a copy of the live revision's requests

    # The gate. A name without a version means the latest.
    test_set = models.CharField(max_length=120, blank=True)
    rubric = models.CharField(max_length=120, blank=True)
    judge = models.CharField(max_length=120, blank=True)
    margin = models.FloatField(default=0.02)

    objects = DeploymentQuerySet.as_manager()

    class Meta:
        ordering = ["name"]

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("deployments:detail", args=[self.pk])

    @property
    def has_rollout(self) -> bool:
        """Whether a candidate gets any requests."""
        return self.candidate_id is not None and (self.traffic > 0 or self.shadow)

    def make_dataset_name(self, suffix: str) -> str:
        return f"{self.name.translate(str.maketrans(':+/', '---'))[:80]}-{suffix}"


class Revision(models.Model):
    """How a deployment answers. Its SETTINGS never change."""

    ANSWER_SETTINGS = ("model", "system_prompt", "sampling", "collection")  # what the model's own answers depend on
    SETTINGS = (*ANSWER_SETTINGS, "tools", "fallback", "timeout_seconds", "min_accuracy")

    deployment = models.ForeignKey(Deployment, models.CASCADE, related_name="revisions")
    number = models.PositiveIntegerField()
    author = models.ForeignKey(User, models.SET_NULL, null=True, related_name="+")  # None: a command or a schedule
    note = models.CharField(max_length=200, blank=True)
    created = models.DateTimeField(default=timezone.now)

    # A model can be deleted once it no longer serves. Its name then stays, for the history.
    model = models.ForeignKey(LanguageModel, models.SET_NULL, null=True, related_name="+")
    model_name = models.CharField(max_length=100)
    fallback = models.ForeignKey(LanguageModel, models.SET_NULL, null=True, related_name="+")
    fallback_name = models.CharField(max_length=100, blank=True)
    system_prompt = models.TextField(blank=True)  # for conversations that have none; empty: the model's own
    sampling = models.JSONField(default=dict)  # `ModelSpec.request_defaults`
    collection = models.ForeignKey("documents.Collection", models.PROTECT, null=True, related_name="+")
    tools = models.JSONField(default=list)  # definitions that chat offers to the model
    timeout_seconds = models.FloatField(default=30)  # without a token, before the fallback answers
    min_accuracy = models.FloatField(null=True)

    # Written by `job`, before the revision gets any traffic.
    job = models.ForeignKey(Job, models.SET_NULL, null=True, related_name="+")
    min_confidence = models.FloatField(null=True)  # the threshold that gives `min_accuracy`
    calibration = models.JSONField(default=dict)
    gate = models.JSONField(default=dict)  # the fields of deployments.gate.GateResult

    activated = models.DateTimeField(null=True)  # when it first became live
    previous = models.ForeignKey("self", models.SET_NULL, null=True, related_name="+")  # which was live until then

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["deployment", "number"], name="one_revision_per_number")]

    def __str__(self) -> str:
        return f"{self.deployment}@{self.number}"

    def record_model_names(self) -> None:
        self.model_name = self.model.name if self.model else ""
        self.fallback_name = self.fallback.name if self.fallback else ""

    @property
    def has_settings(self) -> bool:
        """Whether it answers differently from its model alone."""
        return any(getattr(self, name) for name in self.SETTINGS if name not in ("model", "timeout_seconds"))

    @property
    def needs_calibration(self) -> bool:
        return self.min_accuracy is not None and self.min_confidence is None

    @property
    def is_refused(self) -> bool:
        return bool(self.gate) and not (self.gate["passed"] or self.gate["forced"])

    @property
    def problem(self) -> str:
        """Why it cannot answer, if it cannot."""
        for model, name in (self.model, self.model_name), (self.fallback, self.fallback_name):
            if name and (model is None or model.archived):
                return f"{name} has been {'archived' if model else 'deleted'}"
            if model and not model.is_ready:
                return f"{name} is not ready ({model.problem.rstrip('.')})"
        return "its confidence threshold has not been calibrated" if self.needs_calibration else ""


for _table in LanguageModel, Deployment, Revision:
    post_save.connect(CatalogStamp.renew, _table)
    post_delete.connect(CatalogStamp.renew, _table)
