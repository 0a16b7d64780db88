"""A rubric as a filter of a dataset's records."""

from collections.abc import Sequence
from dataclasses import replace

from inference.errors import Refused
from training.records import Record
from webapp.rubrics import lookup
from webapp.rubrics.scoring import build_scorer


class RubricRecordFilter:
    def __init__(self, reference: str, judge_name: str) -> None:
        resolved = lookup.resolve_rubric(reference)
        if not resolved.rubric.has_pass_criteria:
            raise Refused(f"{resolved} only gives a reward, and has no criterion that a record could fail.")
        judge = lookup.resolve_judge(resolved, judge_name)
        self.reference, self.judge_name = resolved.reference, judge.name if judge else ""
        self._scorer = build_scorer(resolved, judge, owner="dataset-filter")

    def evaluate(self, records: Sequence[Record]) -> list[bool | None]:
        """Return whether each record's best response passes; None without a response or a judgment."""
        cases = [
            # Without its responses, or the best one would be its own expected answer.
            (replace(record, responses=[]), min(record.responses, key=lambda reply: (reply.bad, reply.rank)).message)
            for record in records
            if record.responses
        ]
        scores = iter(self._scorer.score(cases))
        return [next(scores).passed if record.responses else None for record in records]
