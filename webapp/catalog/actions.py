import os
import re
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from django.db import IntegrityError, transaction
from django.db.models import CASCADE, ProtectedError, Q

from inference.errors import NotFound, Refused, Unavailable, Unsupported
from webapp.accounts.models import User
from webapp.catalog import default_deployment, measuring, revisions
from webapp.catalog.limits import MAX_SOURCE_LENGTH, MAX_SYSTEM_PROMPT_LENGTH
from webapp.catalog.models import DEFAULT_DEPLOYMENT, Deployment, Kind, LanguageModel, TrainedOn
from webapp.datasets.models import Version
from webapp.http.pages import format_count
from webapp.jobs import actions as jobs
from webapp.jobs.models import Job
from webapp.jobs.run import Run
from webapp.storage import files

if TYPE_CHECKING:
    from webapp.catalog.options import ExportOptions

NAME = re.compile(r"[A-Za-z0-9][\w.:+/-]{0,99}", re.ASCII)
HUB_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?")
HUB_URL = re.compile(r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/([^?#]*)(?:[?#].*)?", re.IGNORECASE)
FILE_SUFFIXES = (".gguf", ".arpa", ".lm", ".gz")
BASE_FIELDS = (*measuring.LOADED_FIELDS, "info", "architecture")  # which an adapter has from its parent


def find_model(name: str, user: User | None = None) -> LanguageModel:
    """The model called `name`, if `user` may use it and it can answer. A command has no user."""
    model = LanguageModel.objects.visible_to(user).filter(name=name).first() if NAME.fullmatch(name) else None
    if model is None:
        raise NotFound(f"There is no model called {name[:100]!r}.")
    _require_ready(model)
    return model


def _require_ready(model: LanguageModel) -> None:
    if not model.is_ready:
        raise Unavailable(f"{model} cannot answer: {model.problem.rstrip('.')}.")


def find_for_job(run: Run, name: str) -> LanguageModel:
    """The model that a job was given by this name, even if it has been archived since.

    Refuses another model that has taken the name, and weights that have been replaced since the job first asked.
    """
    model, job = LanguageModel.objects.select_related("job").filter(name=name).first(), run.job
    pins = run.state.get("model_pins", {})
    if model is None:
        raise NotFound(f"The model {name} has been deleted.")
    added_later = model.job.pk > job.pk if model.job else model.created > job.created
    if model.pk != pins[name]["id"] if name in pins else added_later:
        raise NotFound(f"The model {name} of this job has been deleted, and another has its name. Start a new job.")
    _require_ready(model)
    measuring.check_weights(model)
    pin = {"id": model.pk, "fingerprint": model.fingerprint}
    if name not in pins:
        run.save(model_pins=pins | {name: pin})
    elif pins[name] != pin:
        raise Refused(f"The weights of {name} have been replaced since this job began. Start a new job.")
    model.pinned = True
    return model


def get_default_model(user: User | None = None) -> LanguageModel | None:
    """Return the latest model of the default deployment that `user` can use or, failing that, the oldest such model."""
    usable = LanguageModel.objects.visible_to(user).filter_generative().ready()
    deployment = Deployment.objects.filter(name=DEFAULT_DEPLOYMENT).first()
    for revision in revisions.iter_history(deployment) if deployment else ():
        if revision.model_id and (model := usable.filter(pk=revision.model_id).first()):
            return model
    return usable.order_by("pk").first()


def check_name(name: str) -> None:
    """Refuse a name that a new model or deployment cannot have. A model may share the default deployment's."""
    if not NAME.fullmatch(name):
        raise Refused(f"{name[:100]!r} cannot be a model's name. Use up to 100 letters, digits and . : + / _ -")
    if LanguageModel.objects.filter(name=name).exists():
        raise Refused(f"There is already a model called {name}.")
    if name != DEFAULT_DEPLOYMENT and Deployment.objects.filter(name=name).exists():
        raise Refused(f"There is already a deployment called {name}.")


def _create(name: str, **fields: Any) -> LanguageModel:
    check_name(name)
    try:
        with transaction.atomic():
            return LanguageModel.objects.create(name=name, **fields)
    except IntegrityError:
        raise Refused(f"There is already a model called {name}.") from None


@transaction.atomic
def register(
    name: str,
    kind: str,
    *,
    parent: LanguageModel | None = None,
    versions: Iterable[Version] = (),
    job: Job | None = None,
    **fields: Any,
) -> LanguageModel:
    """Enter a model that we have made. Give `stored` for whole weights, or `adapter` for one on the parent's base.

    A job that does this twice, after a crash, gets the same row. Other `fields` are those of `LanguageModel`.
    """
    if job and (existing := job.made.filter(name=name).first()):
        return existing
    if parent and not fields.get("stored"):
        if not parent.pinned:
            measuring.check_weights(parent)
        fields = {field: getattr(parent, field) for field in BASE_FIELDS} | fields
    if parent:
        fields.setdefault("system_prompt", parent.system_prompt)
    model = _create(name, kind=kind, parent=parent, job=job, is_ready=True, **fields)
    model.versions.set(versions)
    return model


@transaction.atomic
def add(
    name: str,
    source: str,
    *,
    quantize: str = "",
    dtype: str = "",
    remote_name: str = "",
    api_key: str = "",
    system_prompt: str = "",
    user: User | None = None,
) -> LanguageModel:
    """Enter a model from elsewhere. A job fetches it, proves that it answers, and then publishes it.

    It takes the place of a model of that name whose adding failed.
    """
    kind, location = _classify_source(source.strip())
    if kind != Kind.CAUSAL and (quantize not in ("", "none") or dtype):
        raise Refused("Only a Hugging Face model can be quantized or given a dtype here.")
    quantize = quantize or ("int8" if kind == Kind.CAUSAL and not dtype else "none")
    fields = {"quantize": quantize, "dtype": dtype, "remote_name": remote_name, "api_key": api_key}
    if (existing := LanguageModel.objects.filter(name=name).first()) and existing.failed:
        delete(existing)
    model = _create(name, kind=kind, location=location, **fields)
    set_system_prompt(model, system_prompt)
    return prepare(model, user)


def prepare(model: LanguageModel, user: User | None = None, *, starter: bool = False) -> LanguageModel:
    """Queue the job that fetches `model` and proves that it answers."""
    from webapp.catalog.options import PrepareOptions

    model.job = jobs.submit("prepare", f"Add {model}", PrepareOptions(model=model.name, starter=starter), user=user)
    model.save(update_fields=["job"])
    return model


def _classify_source(source: str) -> tuple[Kind, str]:
    """A Hugging Face model counts as causal until its configuration has been read."""
    if len(source) > MAX_SOURCE_LENGTH or not source.isprintable():
        raise Refused(f"A source is one line of up to {MAX_SOURCE_LENGTH:,} characters.")
    if hub_url := HUB_URL.fullmatch(source):
        return Kind.CAUSAL, _parse_hub_path(hub_url[1])
    if "://" in source:
        return Kind.ENDPOINT, _validate_endpoint_url(source)
    path = os.path.abspath(os.path.expanduser(source))  # Unlike pathlib, these raise for no path, however odd.
    if source and os.path.isdir(path):
        return Kind.CAUSAL, path
    if os.path.isfile(path):
        return Kind.GGUF if path.lower().endswith(".gguf") else Kind.NGRAM, path
    if not HUB_NAME.fullmatch(source) or source.endswith(FILE_SUFFIXES):
        raise NotFound(f"There is no file or directory at {path[:200]}.")
    return Kind.CAUSAL, source


def _parse_hub_path(path: str) -> str:
    """Return the name of the model whose page on huggingface.co is at `path`."""
    name = path.rstrip("/").removesuffix("/tree/main")
    if not HUB_NAME.fullmatch(name) or name.partition("/")[0] in ("datasets", "spaces", "models", "collections"):
        raise Refused(
            "That address is not a model's main page on huggingface.co. Give one such as "
            "https://huggingface.co/OWNER/NAME. To add one file or another branch, download it and give its path."
        )
    return name


def _validate_endpoint_url(source: str) -> str:
    try:
        url = urlsplit(source)
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise Refused("A server's address is http:// or https://, a host name, and perhaps a port and a path.")
    if url.username or url.query:
        raise Refused("Give the server's key separately, and not in its address.")
    return source.rstrip("/")


def clean_system_prompt(text: str) -> str:
    text = text.replace("\r\n", "\n").strip()
    if len(text) > MAX_SYSTEM_PROMPT_LENGTH or "\0" in text:
        raise Refused(f"A system prompt is text of up to {MAX_SYSTEM_PROMPT_LENGTH:,} characters.")
    return text


def set_system_prompt(model: LanguageModel, text: str) -> None:
    text = clean_system_prompt(text)
    if text and not model.takes_system_prompt:
        raise Refused(f"{model} ({model.get_kind_display()}) cannot follow a system prompt.")
    _update_model(model, system_prompt=text)


@transaction.atomic
def publish(model: LanguageModel, published: bool = True) -> None:
    if published and not model.is_ready:
        raise Refused(f"{model} cannot answer, so it cannot be published.")
    if model.published and not published:
        default_deployment.withdraw_model(model)
    _update_model(model, published=published)


@transaction.atomic
def archive(model: LanguageModel, archived: bool = True) -> None:
    if archived:
        _take_out_of_service(model, "archived")
    _update_model(model, archived=archived)


@transaction.atomic
def make_default(model: LanguageModel, user: User | None = None) -> None:
    """Publish `model`, and make it live in the default deployment, with `user` as the revision's author."""
    if not (model.is_generative and model.is_ready):
        raise Refused(f"{model} cannot chat, so it cannot be the default.")
    _update_model(model, published=True, archived=False)
    default_deployment.promote_model(model, user)


def roll_back(model: LanguageModel) -> None:
    """Take back a promotion: the model is for admins only, and the default before it is the default again."""
    if default_deployment.was_promoted(model):
        publish(model, False)


def _take_out_of_service(model: LanguageModel, outcome: str) -> None:
    """Roll the default deployment back if it has `model`, and refuse if any deployment still depends on it."""
    default_deployment.withdraw_model(model)
    is_serving = (
        Q(live__model=model) | Q(live__fallback=model) | Q(candidate__model=model) | Q(candidate__fallback=model)
    )
    if deployment := Deployment.objects.filter(is_serving).first():
        raise Refused(f"{model} cannot be {outcome} while the deployment {deployment} uses it. Change that first.")


def _update_model(model: LanguageModel, **fields: Any) -> None:
    LanguageModel.objects.filter(pk=model.pk).update(**fields)
    model.refresh_from_db()


def list_export_formats(model: LanguageModel) -> list[str]:
    """Return the keys of `options.EXPORT_FORMATS` that suit the model's kind, the default first."""
    if model.kind not in (Kind.CAUSAL, Kind.REWARD, Kind.ENCODER, Kind.CLASSIFIER):
        return []
    return ["adapter"] * bool(model.adapter) + ["merged"] + ["q8_0", "q4_0"] * (model.kind == Kind.CAUSAL)


def check_export(model: LanguageModel, form: str, repository: str | None = None) -> None:
    _require_ready(model)
    if model.kind == Kind.NGRAM:
        raise Unsupported(f"{model} is an n-gram model. Write it as ARPA with `whetstone ngram export`.")
    if not (forms := list_export_formats(model)):
        raise Unsupported(f"{model} ({model.get_kind_display()}) has no transformers weights to export.")
    if form not in forms:
        raise Unsupported(f"{model} ({model.get_kind_display()}) cannot be exported as {form}.")
    if repository is not None and not HUB_NAME.fullmatch(repository):
        raise Refused(f"{repository[:100]!r} cannot be a repository's name. Write it as owner/name.")


def start_export(options: "ExportOptions", user: User | None = None) -> Job:
    """Queue the job that makes a download or, given a repository, pushes to the Hub."""
    model = LanguageModel.objects.filter(name=options.model).first() or find_model(options.model)
    check_export(model, options.form, options.repository or None)
    title = f"Push {model} to {options.repository}" if options.repository else f"Export {model}"
    return jobs.submit("export", title, options, user=user)


def list_cascaded_deletions(model: LanguageModel) -> list[str]:
    """What deleting the model erases too, such as "3 benchmark results"."""
    losses = ["its stored weights"] if model.stored or model.adapter else []
    for relation in LanguageModel._meta.related_objects:
        table: Any = relation.related_model
        if getattr(relation, "on_delete", None) is CASCADE and table is not TrainedOn:
            count = table._default_manager.filter(**{relation.field.name: model}).count()
            losses += [format_count(count, table._meta.verbose_name)] if count else []
    return losses


@transaction.atomic
def delete(model: LanguageModel) -> None:
    for job in Job.objects.filter(status__in=Job.ACTIVE):
        if job.pk == model.job_id:
            jobs.cancel(job)
        elif model.name in job.list_references("model"):
            raise Refused(f"{model} cannot be deleted while the job “{job}” needs it.")
    _take_out_of_service(model, "deleted")
    try:
        model.delete()
    except ProtectedError as error:
        users = sorted({f"{row._meta.verbose_name} “{row}”" for row in list(error.protected_objects)[:3]})
        raise Refused(f"{model} cannot be deleted, as {', '.join(users)} depends on it. Archive it instead.") from None
    for key in model.stored, model.adapter:
        if key and not LanguageModel.objects.filter(Q(stored=key) | Q(adapter=key)).exists():
            transaction.on_commit(partial(files.delete, key))
