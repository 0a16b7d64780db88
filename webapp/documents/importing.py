"""The job that imports files into a collection."""

import hashlib
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from inference.errors import Refused
from webapp.catalog import actions as catalog
from webapp.documents import archives
from webapp.documents.archives import SourceFile
from webapp.documents.conversion.converter import Converter
from webapp.documents.conversion.formats import CONVERTERS, check_file, get_suffix
from webapp.documents.models import Collection, Document
from webapp.documents.options import NO_ENCODER, ImportJob
from webapp.documents.writing import VersionWriter, delete_documents
from webapp.jobs.run import Run
from webapp.storage import files

MAX_LISTED_SKIPS = 1_000


def run_import(run: Run) -> dict[str, Any]:
    options = run.get_options(ImportJob)
    collection = Collection.objects.filter(name=options.name, job=run.job).first()
    if collection is None:
        raise Refused(f"The collection {options.name} has been deleted, or a later import has replaced this one.")
    if "result" not in run.state:
        _Import(run, options, collection).execute()
    delete_documents(collection, [Document.Status.REPLACED, Document.Status.PENDING])
    for _, key in options.uploads:
        files.delete_upload(key)
    return run.state["result"]


class _Import:
    def __init__(self, run: Run, options: ImportJob, collection: Collection) -> None:
        self.run, self.options, self.collection = run, options, collection
        encoder = collection.encoder if options.encoder != NO_ENCODER else None
        if options.encoder not in ("", NO_ENCODER):
            encoder = catalog.find_for_job(run, options.encoder)
        self.writer = VersionWriter(run, collection, encoder)
        self.skipped: list[dict[str, str]] = []
        self.mirrored_prefixes: set[str] = set()  # the top-level directories of the import, such as "help/"

    def execute(self) -> None:
        with ExitStack() as stack:
            source_files = self._list_files(stack)
            self._import_files(source_files, stack.enter_context(Converter()))
        if self.options.uploads and not self.writer.documents:
            reasons = [f"{entry['path']}: {entry['reason']}" for entry in self.skipped[:3]]
            raise Refused(" ".join(["No file could be imported.", *reasons]))
        self._keep_other_documents({file.path for file in source_files})
        self.writer.flush()
        with self.run.open_fenced_transaction():
            self.writer.publish()
            self.run.save(result=self._build_result())

    def _skip(self, path: str, reason: Refused | str) -> None:
        self.skipped.append({"path": path[:500], "reason": str(reason)})

    def _list_files(self, stack: ExitStack) -> list[SourceFile]:
        source_files = []
        for name, key in self.options.uploads:
            local_path = files.get_local_path(key)
            try:
                listed = archives.list_files(name, local_path, stack)
            except Refused as error:
                if self.options.replace:
                    raise Refused(f"{name}: {error} Nothing was replaced.") from None
                self._skip(name, error)
                continue
            if get_suffix(name) == ".zip":
                source_files += listed
                self.mirrored_prefixes.update(file.path.partition("/")[0] + "/" for file in listed if "/" in file.path)
            else:
                source_files += map(self._match_stored_path, listed)
        byte_count = sum(file.size for file in source_files if get_suffix(file.path) in CONVERTERS)
        archives.check_totals(len(source_files), byte_count)
        return source_files

    def _match_stored_path(self, file: SourceFile) -> SourceFile:
        """A single file is a new edition of the one document that has its name, whichever directory that is in."""
        paths = [path for path in self.writer.current if path == file.path or path.endswith(f"/{file.path}")]
        return replace(file, path=paths[0]) if len(paths) == 1 else file

    def _import_files(self, source_files: list[SourceFile], converter: Converter) -> None:
        for index, file in enumerate(source_files):
            self.run.report_progress(index, len(source_files), f"Indexing {file.path}")
            try:
                if file.path in self.writer.documents:
                    raise Refused("Another file of this import has the same path.")
                check_file(file.path, file.size)
                data = file.read()
                digest = hashlib.sha256(data).hexdigest()
                if self.writer.try_reuse(file.path, digest):
                    continue
                chunks = converter.convert(file.path, data)
            except Refused as error:
                self._skip(file.path, error)
            else:
                self.writer.add(file.path, digest, chunks)

    def _keep_other_documents(self, imported_paths: set[str]) -> None:
        """A directory that is imported again is mirrored. A document whose new file was skipped stays as it was."""
        mirrored = tuple(self.mirrored_prefixes)
        removed = set(map(archives.clean_path, self.options.remove))
        for index, (path, document) in enumerate(self.writer.current.items()):
            self.run.report_progress(index, len(self.writer.current), "Keeping the other documents")
            is_absent = path not in imported_paths and (self.options.replace or path.startswith(mirrored))
            if not (is_absent or path in removed or path in self.writer.documents):
                self.writer.keep(document)

    def _build_result(self) -> dict[str, Any]:
        counts = {change: len(paths) for change, paths in vars(self.writer.list_changes()).items()}
        counts["unchanged"] = len(self.writer.documents) - counts["added"] - counts["changed"]
        skipped = {"skipped": self.skipped[:MAX_LISTED_SKIPS], "skipped_count": len(self.skipped)}
        return {**self.collection.summarize(), "collection_id": self.collection.pk, **counts, **skipped}
