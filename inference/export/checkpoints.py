"""A model as a directory that transformers, PEFT and vLLM load."""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from inference.backend import MODEL_BUILD_LOCK
from inference.errors import Unsupported
from inference.llm import adapters, loading, reward
from inference.protocol import ModelSource, ModelSpec
from inference.sources import fetch

TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.*",
    "vocab.*",
    "merges.txt",
)
SETTINGS_FILES = "generation_config.json", "*processor_config.json"
MODEL_FILES = "*.json", "*.jinja", "*.safetensors", "*.model", "*.txt", "1_Pooling/config.json"


def write_merged(spec: ModelSpec, directory: Path, dtype: str = "") -> None:
    """Write full weights to `directory` with any adapter merged in, in `dtype` or else that of the base checkpoint."""
    if spec.adapter is None and (not dtype or dtype == loading.measure(spec.source).dtype):
        copy_files(fetch(spec.source), directory, MODEL_FILES)
    else:
        model = load_merged(spec, keep_vision=True)
        (model.to(getattr(torch, dtype)) if dtype else model).save_pretrained(directory)
        copy_files(fetch(spec.source), directory, TOKENIZER_FILES + SETTINGS_FILES)
    _write_template(spec, directory)
    if spec.kind == "causal":
        _write_generation_config(spec, directory)


def write_adapter(spec: ModelSpec, directory: Path, base_name: str) -> None:
    """`base_name` is where PEFT is to look for the base model."""
    assert spec.adapter
    copy_adapter(spec.source, fetch(spec.adapter), directory)
    config = directory / adapters.CONFIG
    config.write_text(json.dumps(json.loads(config.read_bytes()) | {"base_model_name_or_path": base_name}, indent=2))
    copy_files(fetch(spec.source), directory, TOKENIZER_FILES)
    _write_template(spec, directory)


def copy_adapter(base: ModelSource, adapter: Path, directory: Path) -> None:
    """On a multimodal base it is written anew, since a stored adapter may have the keys of the text-only class."""
    if not loading.measure(base).multimodal:
        return copy_files(adapter, directory, (adapters.CONFIG, adapters.WEIGHTS))
    stored = adapters.read(
        adapter, adapters.get_adaptable_shapes(loading.build_skeleton(base, loading.load_config(base)))
    )
    adapters.write(directory, stored.layers, base, stored.replaced)


def load_merged(spec: ModelSpec, keep_vision: bool = False) -> Any:
    """The model with its adapter merged in, in the dtype of its files. Unchanged weights stay mapped from the disk."""
    measured = loading.measure(spec.source)
    if measured.quantization:
        raise Unsupported(
            f"The base weights of {spec.name} are already quantized ({measured.quantization}), so they can be neither "
            "merged nor converted. Export the adapter."
        )
    if spec.kind == "reward":
        model = reward.load_classifier(spec.source, "auto")
    elif measured.multimodal and keep_vision:
        with MODEL_BUILD_LOCK:
            model_class = transformers.AutoModelForImageTextToText
            model = model_class.from_pretrained(fetch(spec.source), use_safetensors=True, trust_remote_code=False)
    else:
        model = loading.load_model(spec.source, "auto")
    if spec.adapter:
        with torch.no_grad():
            adapters.merge(model, adapters.read(fetch(spec.adapter), adapters.get_adaptable_shapes(model)))
    return model


def copy_files(source: Path, target: Path, patterns: tuple[str, ...]) -> None:
    for file in {file for pattern in patterns for file in source.glob(pattern)}:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)


def _write_generation_config(spec: ModelSpec, directory: Path) -> None:
    """Add the model's temperature, and the tokens at which it stops here. A base's EOS is often not its end of turn."""
    file = directory / "generation_config.json"
    settings = json.loads(file.read_bytes()) if file.exists() else {}
    chat = loading.load_format(spec.source)
    if chat.stop_ids:
        settings["eos_token_id"] = sorted(chat.stop_ids, key=lambda token: (token != chat.end_of_turn, token))
    settings.pop("_from_model_config", None)  # With it, transformers may take these values from config.json again.
    if spec.temperature:
        settings |= {"do_sample": True, "temperature": spec.temperature}
    elif spec.temperature == 0:  # transformers refuses a temperature of 0, and vLLM does not read `do_sample`.
        settings |= {"do_sample": True, "top_k": 1}
    file.write_text(json.dumps(settings, indent=2))


def _write_template(spec: ModelSpec, directory: Path) -> None:
    """The template that the model was trained and served with, which may extend its own with tools and reasoning."""
    if spec.kind not in ("encoder", "classifier") and (chat := loading.load_format(spec.source)).has_template:
        (directory / "chat_template.jinja").write_text(chat.template, encoding="utf-8")
