"""The judgment cache, in the database. It holds hashes and probabilities, and no text."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta

from django.utils import timezone

from webapp.catalog.models import LanguageModel
from webapp.rubrics.models import CachedJudgment

RETENTION = timedelta(days=30)  # An endpoint may change its model without notice.
_BATCH_SIZE = 500  # rows in one statement


@dataclass(frozen=True)
class DatabaseCache:
    """The judgments of one catalog model. Replacing its weights hides those made before."""

    judge: LanguageModel

    def get_many(self, keys: Sequence[str]) -> dict[str, list[float]]:
        judgments: dict[str, list[float]] = {}
        for start in range(0, len(keys), _BATCH_SIZE):
            batch = {self._make_row_key(key): key for key in keys[start : start + _BATCH_SIZE]}
            rows = CachedJudgment.objects.filter(key__in=list(batch)).values_list("key", "probabilities")
            judgments |= {batch[row_key]: probabilities for row_key, probabilities in rows}
        return judgments

    def set_many(self, judgments: Mapping[str, list[float]]) -> None:
        rows = [
            CachedJudgment(key=self._make_row_key(key), judge=self.judge, probabilities=probabilities)
            for key, probabilities in judgments.items()
        ]
        CachedJudgment.objects.bulk_create(rows, batch_size=_BATCH_SIZE, ignore_conflicts=True)

    def _make_row_key(self, key: str) -> str:
        return hashlib.sha256(f"{self.judge.pk} {self.judge.fingerprint} {key}".encode()).hexdigest()


def delete_expired() -> None:
    expired = CachedJudgment.objects.filter(created__lt=timezone.now() - RETENTION)
    while keys := list(expired.values_list("key", flat=True)[:_BATCH_SIZE]):
        CachedJudgment.objects.filter(key__in=keys).delete()
