"""A command's arguments, made from a job's options."""

from argparse import ArgumentParser, BooleanOptionalAction
from collections.abc import Collection
from typing import Any

from webapp.jobs.options import JobOptions, OptionSpec


def add_option_arguments(parser: ArgumentParser, schema: type[JobOptions], *, exclude: Collection[str] = ()) -> None:
    """Add an argument for each option of `schema`. `schema.parse(options)` reads them back in `handle`."""
    for spec in schema.iter_specs():
        if spec.name in exclude or spec.presentation.internal:
            continue
        settings = _build_argument_settings(spec)
        if spec.presentation.positional:
            parser.add_argument(spec.name, nargs=_get_positional_count(spec), **settings)
            continue
        if spec.is_list:
            settings["action"] = "append"
        parser.add_argument(spec.flag, dest=spec.name, required=spec.field.is_required(), **settings)


def _build_argument_settings(spec: OptionSpec) -> dict[str, Any]:
    settings: dict[str, Any] = {"default": None, "help": _format_help(spec)}
    if spec.value_type is bool:
        settings["action"] = "store_true" if spec.default is False else BooleanOptionalAction
        return settings
    settings["type"] = spec.value_type if spec.value_type in (int, float) else str
    settings["choices"] = [literal for literal in spec.literals if literal != ""] or None
    settings["metavar"] = spec.presentation.metavar
    return settings


def _get_positional_count(spec: OptionSpec) -> Any:
    if spec.is_list:
        return "+" if spec.field.is_required() else "*"
    return None if spec.field.is_required() else "?"


def _format_help(spec: OptionSpec) -> str:
    sentences = [spec.field.description or f"{spec.field.title or ''}.".lstrip(".")]
    if spec.is_list and not spec.presentation.positional:
        sentences.append("May be repeated.")
    if spec.default and not spec.is_list:
        sentences.append(f"Default: {spec.default}".removesuffix(".") + ".")
    return " ".join(sentences).strip().replace("%", "%%")
