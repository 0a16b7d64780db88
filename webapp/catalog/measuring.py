"""Keeping what the catalog knows of a model's weights in step with the weights."""

import json
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict

from inference.architecture import Architecture
from inference.errors import Refused, Unavailable
from webapp.catalog.models import Kind, LanguageModel
from webapp.runtime import child_process, engine

MEASURE_TIMEOUT_SECONDS = 600
LOADED_FIELDS = ("location", "revision", "stored", "quantize", "dtype", "fingerprint")  # what the engine loads by
_described: set[tuple[str, float]] = set()  # a model's name, and when an engine loaded it


def check_weights(model: LanguageModel) -> None:
    """Take note of a directory's replaced weights, or refuse an adapter that was tuned on the earlier ones."""
    from inference.sources import check_fingerprint  # It brings pydantic, which light commands do without.

    if model.stored or model.kind in (Kind.NGRAM, Kind.ENDPOINT):
        return
    current = check_fingerprint(model.to_spec().source)
    if current and current != model.fingerprint:
        if model.fingerprint:  # What was measured is measured again when it is next needed.
            model.architecture = {}
        model.fingerprint = current
        model.save(update_fields=["fingerprint", "architecture"])


def get_architecture(model: LanguageModel) -> Architecture:
    """Return the architecture of a Hugging Face model's base weights. Measuring it, once, takes some seconds."""
    check_weights(model)
    if not model.architecture:
        model.architecture = _measure(model)
        same_weights = {name: getattr(model, name) for name in ("location", "revision", "stored", "fingerprint")}
        LanguageModel.objects.filter(**same_weights).update(architecture=model.architecture)
    return Architecture(**model.architecture)


def _measure(model: LanguageModel) -> dict[str, object]:
    """In a process of its own, unless this one has torch already: the web process never loads it."""
    source = model.to_spec().source
    if "torch" in sys.modules:
        from inference.llm.loading import measure

        return asdict(measure(source))
    pipe = subprocess.PIPE
    with child_process.spawn(["-m", "webapp.catalog.measure_child"], {}, stdout=pipe, stderr=pipe) as child:
        try:
            output, errors = child.communicate(source.model_dump_json().encode(), MEASURE_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            child.kill()
            raise Unavailable(f"Measuring {model} took too long. Try again.") from None
    if child.returncode:
        raise Refused(f"{model} cannot be measured: {''.join(errors.decode(errors='replace').splitlines()[-1:])}")
    return json.loads(output)


def refresh_info() -> None:
    """Describe each language model that an engine has loaded since the last call. This loads nothing.

    Its path, context and memory depend on the engine's machine, and on what was free when it was loaded.
    """
    from inference.protocol import Describe

    client = engine.get_client()
    loaded_models = [entry for status in client.get_status() for entry in status.get("models", ()) if entry["loaded"]]
    loads = {
        (entry["name"], entry["loaded_at"]) for entry in loaded_models if entry["kind"] in (Kind.CAUSAL, Kind.GGUF)
    }
    for model in LanguageModel.objects.ready().filter(name__in=[name for name, _ in loads - _described]):
        same_base = {name: getattr(model, name) for name in ("kind", *LOADED_FIELDS)}
        with suppress(Refused):  # Its own users are told why it cannot answer.
            info = client.query(Describe(model=model.to_spec())).model_dump()
            LanguageModel.objects.ready().filter(**same_base).update(info=info)
    _described.clear()
    _described.update(loads)
