"""The records that a refresh trains on: a deployment's stored traffic and feedback, masked and deduplicated."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from django.db.models import Q

from training.records import Record
from webapp.api import records as stored_records
from webapp.api.models import Rating, StoredCompletion
from webapp.catalog.models import Deployment, LanguageModel
from webapp.chat import actions as chat
from webapp.chat.models import Message
from webapp.datasets.curation import duplicates, personal_data
from webapp.datasets.models import Labels, SharedExchange

MAX_COMPLETIONS = 20_000  # the newest, of those with feedback and of those without
PAGE_SIZE = 200


@dataclass(frozen=True)
class TrainingData:
    records: list[Record]
    filters: list[str]  # what was done to them, for the dataset's card


def collect_training_data(deployment: Deployment, base_model: LanguageModel) -> TrainingData:
    """Return a record with one answer for each distinct request. It is read anew, so what was deleted is not in it.

    Unrated answers of models that were tuned from `base_model` would teach it its own errors. So they are used only
    when there is nothing else.
    """
    completions = StoredCompletion.objects.filter(revision__deployment=deployment)
    approved = ~Q(correction="") | Q(rating=Rating.UP)
    unrated = completions.filter(rating="", correction="")
    own_names = [model.name for model in LanguageModel.objects.all() if base_model in model.get_lineage()]
    # Of duplicates the first is kept, so feedback comes before what nobody has rated.
    records = [
        *_iter_completion_records(list(completions.filter(approved).values_list("pk", flat=True)), Labels.PEOPLE),
        *_iter_chat_records(deployment),
        *_iter_completion_records(
            list(unrated.exclude(model__in=own_names).values_list("pk", flat=True)), Labels.MODEL
        ),
    ]
    filters = [f"Unrated answers of {base_model} and of models tuned from it are left out"]
    if not records:
        records = list(_iter_completion_records(list(unrated.values_list("pk", flat=True)), Labels.MODEL))
        filters = ["These are the deployed model's own answers, since there is no feedback and no other model's"]
    masked_counts: Counter[str] = Counter()
    records = [personal_data.mask_record(record, masked_counts) for record in records]
    originals = duplicates.find_duplicates(replace(record, responses=[]) for record in records)
    distinct = [record for record, original in zip(records, originals, strict=True) if original is None]
    filters += [personal_data.describe_counts(masked_counts), f"Duplicates dropped: {len(records) - len(distinct):,}"]
    return TrainingData(distinct, filters)


def _iter_completion_records(ids: list[int], labelled_by: str) -> Iterator[Record]:
    newest_ids = sorted(ids, reverse=True)[:MAX_COMPLETIONS]
    for start in range(0, len(newest_ids), PAGE_SIZE):
        page = StoredCompletion.objects.filter(pk__in=newest_ids[start : start + PAGE_SIZE])
        for stored in page.prefetch_related("tags").order_by("-pk"):
            yield from _select_best_answer(stored_records.to_record(stored), labelled_by)


def _iter_chat_records(deployment: Deployment) -> Iterator[Record]:
    """Yield the exchanges that users shared from chats with the deployment, and that a reviewer has approved."""
    conversations = Message.objects.filter(revision__deployment=deployment).values("conversation")
    shared = Message.objects.filter(conversation__in=conversations).exclude(shared="")
    for conversation_id, message_id in shared.order_by("-pk").values_list("conversation", "pk")[:MAX_COMPLETIONS]:
        origin = chat.format_origin(conversation_id, message_id)
        for exchange in SharedExchange.objects.filter(origin=origin, status=SharedExchange.Status.APPROVED):
            yield from _select_best_answer(exchange.record, Labels.PEOPLE)


def _select_best_answer(record: Record, labelled_by: str) -> list[Record]:
    """Return the record with only its best answer, or nothing if that is bad, empty or truncated."""
    best = min(record.responses, key=lambda response: response.rank)
    if best.bad or not best.complete or not (best.text.strip() or best.tool_calls):
        return []
    return [replace(record, responses=[best], preferred=None, labelled_by=labelled_by)]
