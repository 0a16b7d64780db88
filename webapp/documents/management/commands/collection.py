from pathlib import Path
from typing import Any

from django.core.management.base import CommandParser

from inference.errors import Refused
from webapp.accounts import audit
from webapp.documents import actions
from webapp.documents.limits import MAX_SEARCH_RESULTS
from webapp.documents.models import Collection
from webapp.documents.options import ImportOptions
from webapp.documents.search import search_passages
from webapp.jobs import actions as jobs
from webapp.jobs.arguments import add_option_arguments
from webapp.runtime import commands


class Command(commands.Command):
    help = "Import documents into a collection, search it, or list or delete collections."

    def add_arguments(self, parser: CommandParser) -> None:
        verbs = parser.add_subparsers(dest="verb", required=True)
        importer = verbs.add_parser("import", help="convert and index files as the next version of a collection")
        add_option_arguments(importer, ImportOptions)
        importer.add_argument("paths", nargs="*", type=Path, metavar="PATH", help="a file, a ZIP file or a directory")
        importer.add_argument("--wait", action="store_true", help="wait for the job, and report its result")
        search = verbs.add_parser("search", help="print the passages that match a query best")
        search.add_argument("name")
        search.add_argument("query")
        search.add_argument("--limit", type=int, default=3, metavar="N", help="default: %(default)s")
        verbs.add_parser("list", help="every collection")
        verbs.add_parser("delete", help="delete a collection and its documents").add_argument("name")

    def handle(self, *args: Any, verb: str, **options: Any) -> None:
        getattr(self, f"_{verb}")(**options)

    def _import(self, paths: list[Path], wait: bool, **arguments: Any) -> None:
        options = ImportOptions.parse(arguments)
        jobs.require_worker()
        job = actions.start_import(options, paths)
        audit.record(None, "collection import", options.name)
        if not wait:
            return self.report({"name": options.name, "job": job.pk}, f"Job {job.pk} will import into {options.name}.")
        with self.show_progress() as on_progress:
            result = jobs.wait_for_job(job, on_progress).result
        lines = [f"Skipped {entry['path']}: {entry['reason']}" for entry in result["skipped"]]
        changes = ", ".join(f"{result[change]:,} {change}" for change in ("added", "changed", "removed", "unchanged"))
        lines.append(f"{options.name}@{result['version']} has {result['passages']:,} passages. Documents: {changes}.")
        self.report(result | {"job": job.pk}, "\n".join(lines))

    def _search(self, name: str, query: str, limit: int, **_: Any) -> None:
        if not 1 <= limit <= MAX_SEARCH_RESULTS:
            raise Refused(f"--limit must be between 1 and {MAX_SEARCH_RESULTS}, not {limit}.")
        results = search_passages(actions.find_collection(name).pk, query, limit)
        text = "\n\n".join(f"[{result.score:.2f}] {result.passage}\n{result.passage.text}" for result in results)
        self.report([result.to_json() for result in results], text or "No passage matches.")

    def _list(self, **_: Any) -> None:
        summaries = [collection.summarize() for collection in Collection.objects.select_related("encoder")]
        rows = [list(summary.values()) for summary in summaries]
        table = commands.format_table(["Collection", "Version", "Documents", "Passages", "Encoder"], rows)
        self.report(summaries, table if rows else "There is no collection yet.")

    def _delete(self, name: str, **_: Any) -> None:
        collection = actions.find_collection(name)
        actions.delete_collection(collection)
        audit.record(None, "collection delete", name)
        self.report(collection.summarize(), f"Deleted {name}.")
