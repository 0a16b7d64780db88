"""Writing a collection's next version: pending documents in short transactions, then one that publishes them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from django.db import transaction

from inference.errors import Refused
from webapp.catalog.models import LanguageModel
from webapp.documents import fulltext
from webapp.documents.conversion.splitting import Chunk
from webapp.documents.models import Collection, CollectionVersion, Document, Passage, format_source
from webapp.jobs.run import Run

Status = Document.Status
BATCH_PASSAGES = 512
BATCH_IDS = 500


@dataclass(frozen=True)
class Changes:
    added: list[str]
    changed: list[str]
    removed: list[str]


class VersionWriter:
    """Collects the documents of the next version. Pending documents of an earlier attempt are used again."""

    def __init__(self, run: Run, collection: Collection, encoder: LanguageModel | None) -> None:
        self.run, self.collection, self.encoder = run, collection, encoder
        self.encoder_id = encoder.pk if encoder else None
        stored = list(collection.documents.exclude(status=Status.REPLACED))
        self.current = {document.path: document for document in stored if document.status == Status.CURRENT}
        self.documents: dict[str, Document] = {}  # of the next version, by path
        self._reusable = {
            (document.path, document.digest): document for document in stored if document.encoder_id == self.encoder_id
        }
        self._unsaved: list[tuple[Document, Sequence[Chunk]]] = []
        self._unsaved_passage_count = 0

    def try_reuse(self, path: str, digest: str) -> bool:
        """Put the stored document with this content into the version, if there is one."""
        document = self._reusable.get((path, digest))
        if document:
            self.documents[path] = document
        return document is not None

    def keep(self, document: Document) -> None:
        """Put a current document into the version, embedding it again if the encoder has changed."""
        if not self.try_reuse(document.path, document.digest):
            rows = document.passages.order_by("pk").values_list("heading", "text")
            self.add(document.path, document.digest, [Chunk(*row) for row in rows])

    def add(self, path: str, digest: str, chunks: Sequence[Chunk]) -> None:
        document = Document(
            collection=self.collection, path=path, digest=digest, encoder_id=self.encoder_id, passage_count=len(chunks)
        )
        self.documents[path] = document
        self._unsaved.append((document, chunks))
        self._unsaved_passage_count += len(chunks)
        if self._unsaved_passage_count >= BATCH_PASSAGES:
            self.flush()

    def flush(self) -> None:
        passages, texts = [], []
        for document, chunks in self._unsaved:
            for heading, text in chunks:
                texts.append(f"{heading or document.path}\n{text}")
                terms = fulltext.format_terms(f"{format_source(document.path.rpartition('.')[0], heading)} {text}")
                passages.append(
                    Passage(collection=self.collection, document=document, heading=heading, text=text, terms=terms)
                )
        for passage, embedding in zip(passages, self._embed(texts), strict=False):
            passage.embedding = embedding
        with self.run.open_fenced_transaction():
            Document.objects.bulk_create(document for document, _ in self._unsaved)
            Passage.objects.bulk_create(passages, batch_size=BATCH_IDS)
        self._unsaved, self._unsaved_passage_count = [], 0

    def _embed(self, texts: list[str]) -> Iterable[bytes]:
        if self.encoder is None:
            return
        from webapp.documents import vectors

        for start in range(0, len(texts), BATCH_PASSAGES):
            batch = vectors.embed_texts(
                self.encoder.to_spec(), texts[start : start + BATCH_PASSAGES], f"job:{self.run.job.pk}"
            )
            yield from (vector.tobytes() for vector in batch.astype(vectors.STORED_DTYPE))

    def list_changes(self) -> Changes:
        current, documents = self.current, self.documents
        changed = [path for path in documents.keys() & current.keys() if documents[path].digest != current[path].digest]
        return Changes(
            sorted(documents.keys() - current.keys()), sorted(changed), sorted(current.keys() - documents.keys())
        )

    def publish(self) -> None:
        """Make the collected documents current. Call it after `flush`, in a fenced transaction."""
        collection = self.collection
        next_ids = {document.pk for document in self.documents.values()}
        current_ids = {document.pk for document in self.current.values()}
        if next_ids == current_ids and collection.encoder_id == self.encoder_id:
            return
        if not Collection.objects.select_for_update().filter(pk=collection.pk, job=self.run.job).exists():
            raise Refused(f"A later import into {collection} has replaced this one.")
        _set_status(current_ids - next_ids, Status.REPLACED)
        _set_status(next_ids - current_ids, Status.CURRENT)
        collection.version += 1
        collection.encoder = self.encoder
        collection.document_count = len(next_ids)
        collection.passage_count = sum(document.passage_count for document in self.documents.values())
        collection.save()
        CollectionVersion.objects.create(
            collection=collection, number=collection.version, created_by=self.run.job.user, **vars(self.list_changes())
        )


def _set_status(document_ids: Iterable[int], status: str) -> None:
    ids = iter(document_ids)
    while batch := list(islice(ids, BATCH_IDS)):
        Document.objects.filter(pk__in=batch).update(status=status)


def delete_documents(collection: Collection, statuses: Sequence[str]) -> None:
    """Delete in small transactions, so that SQLite's other writers get their turn."""
    documents = collection.documents.filter(status__in=statuses)
    while batch := list(documents.values_list("pk", flat=True)[:50]):
        with transaction.atomic():
            documents.filter(pk__in=batch).delete()
