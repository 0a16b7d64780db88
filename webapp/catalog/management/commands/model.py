import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from inference.errors import NotFound, Refused
from webapp.accounts import audit
from webapp.catalog import actions
from webapp.catalog.models import LanguageModel
from webapp.jobs import actions as jobs
from webapp.runtime import commands

CHANGES: dict[str, tuple[Callable[[LanguageModel], None], str]] = {
    "publish": (actions.publish, "let everyone use it"),
    "archive": (actions.archive, "take it out of use"),
    "default": (actions.make_default, "publish it and start new chats with it"),
    "delete": (actions.delete, "remove it, unless something depends on it"),
}


class Command(commands.Command):
    help = "Add, list, export, push, publish, archive or delete models."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True, parser_class=commands.LazyParser)
        add_help = "returns when the model can answer; another server's key is read from ENDPOINT_KEY"
        verbs.add_parser("add", help=add_help, configure=_add_model_arguments)
        verbs.add_parser("list")
        export = verbs.add_parser("export", help="write a directory: the adapter, whole weights, or GGUF")
        export.add_argument("name")
        export.add_argument("path", type=Path)
        push = verbs.add_parser("push", help="upload an export to the Hugging Face Hub, with HF_TOKEN")
        push.add_argument("name")
        push.add_argument("repository", help="owner/name")
        push.add_argument("--public", action="store_true", help="default: private")
        for taking in export, push:
            taking.add_argument("--merge", action="store_true", help="whole weights instead of an adapter")
            taking.add_argument("--gguf", choices=["q8_0", "q4_0"], help="a GGUF file and an Ollama Modelfile")
        for verb, (_, effect) in CHANGES.items():
            verbs.add_parser(verb, help=effect).add_argument("name")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        if verb == "list":
            return self.list()
        name, more = options["name"], dict[str, Any]()
        if verb == "add":
            model = self.add(options)
            text = f"{name} is ready."
        elif not (existing := LanguageModel.objects.filter(name=name).first()):
            raise NotFound(f"There is no model called {name!r}.")
        elif verb in ("export", "push"):
            model, more = existing, self.export(existing, options)
            text = f"Wrote {name} to {more.get('url') or more['path']}."
        else:
            model, text = existing, "Done."
            if verb == "delete" and (losses := ", ".join(actions.list_cascaded_deletions(model))):
                self.confirm(f"This also erases {losses}. Delete {name}?")
                text = f"Deleted {name} and {losses}."
            CHANGES[verb][0](model)
        audit.record(None, f"model {verb}", name)
        self.report(_summarize_model(model) | more, text)

    def confirm(self, question: str) -> None:
        """Only a person at a terminal is asked."""
        if sys.stdin.isatty() and not self.json and input(f"{question} [y/N] ").strip().lower() not in ("y", "yes"):
            raise Refused("Nothing was changed.")

    def export(self, model: LanguageModel, options: dict[str, Any]) -> dict[str, Any]:
        form = options["gguf"] or ("adapter" if model.adapter and not options["merge"] else "merged")
        actions.check_export(model, form, options.get("repository"))
        from webapp.catalog import exporting  # It loads torch, which the other verbs do without.

        if "repository" in options:
            return {"url": exporting.push(model, options["repository"], form, options["public"])}
        exporting.export(model, options["path"], form)
        return {"path": str(options["path"])}

    def add(self, options: dict[str, Any]) -> LanguageModel:
        from webapp.catalog.options import AddModelOptions

        add_options = AddModelOptions.parse(options | {"api_key": os.environ.get("ENDPOINT_KEY")})
        jobs.require_worker()
        model = actions.add(**add_options.model_dump())
        assert model.job
        try:
            with self.show_progress() as progress:
                jobs.wait_for_job(model.job, progress)
        except Refused:
            actions.delete(model)  # so that the name is free for another try
            raise
        model.refresh_from_db()
        return model

    def list(self) -> None:
        summaries = [_summarize_model(model) for model in LanguageModel.objects.select_related("parent", "job")]
        columns = ["name", "kind", "quantize", "parent", "verdict", "status"]
        rows = [[summary[column] for column in columns] for summary in summaries]
        self.report(summaries, commands.format_table([column.title() for column in columns], rows))


def _add_model_arguments(parser: CommandParser) -> None:
    from webapp.catalog.options import AddModelOptions
    from webapp.jobs.arguments import add_option_arguments

    add_option_arguments(parser, AddModelOptions, exclude=["api_key"])


def _summarize_model(model: LanguageModel) -> dict[str, Any]:
    status = "archived" if model.archived else model.problem or ("published" if model.published else "unpublished")
    fields = {name: getattr(model, name) for name in ("name", "kind", "quantize", "method", "held_out", "info")}
    fields["verdict"] = comparison.verdict if (comparison := model.comparison) else None
    return fields | {"parent": model.parent and model.parent.name, "ready": model.is_ready, "status": status}
