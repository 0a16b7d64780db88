"""The resumable loop: write a batch of prompts, drop repeats, write answers, apply the rubric, and save the batch."""

import io
import math
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING

import orjson
from pydantic import BaseModel

from inference.errors import Refused
from training.records import Record, from_json, to_json
from webapp.datasets import versions
from webapp.datasets.curation.duplicates import find_duplicates
from webapp.datasets.curation.prompt_index import PromptIndex
from webapp.datasets.models import Version
from webapp.generation.sources import Draft, RecordSource, TopicSource
from webapp.jobs.run import Run
from webapp.storage import files

if TYPE_CHECKING:
    from evaluation.rubrics.scoring import RubricScorer

STATE_KEY = "generation"
MIN_BATCH_SIZE, MAX_BATCH_SIZE = 4, 128
TARGET_BATCH_COUNT = 10  # so that a small job also reports progress and saves its work
MAX_ATTEMPTS_PER_RECORD = 4
MAX_FRUITLESS_ATTEMPTS = 200  # in a row

DUPLICATE = "Near duplicate of another prompt"
TEST_OVERLAP = "Overlaps a test set"
FAILED_RUBRIC = "Does not pass the rubric"


class GenerationState(BaseModel):
    topics: list[str] | None = None
    batch_keys: list[str] = []  # stored files of the records that were kept
    attempts: int = 0
    fruitless_attempts: int = 0
    dropped: dict[str, int] = {}
    prompt_tokens: int = 0
    completion_tokens: int = 0
    judge_tokens: int = 0  # an estimate


class GenerationPipeline:
    def __init__(
        self, run: Run, source: RecordSource, known_records: Sequence[Record], scorer: "RubricScorer | None" = None
    ) -> None:
        """No generated prompt repeats that of one of `known_records`, or of any test set."""
        self.run, self.source, self.scorer = run, source, scorer
        self.state = GenerationState.model_validate(run.state.get(STATE_KEY, {}))
        source.dropped.update(self.state.dropped)
        source.teacher.prompt_tokens = self.state.prompt_tokens
        source.teacher.completion_tokens = self.state.completion_tokens
        self.records = [record for key in self.state.batch_keys for record in _read_batch(key)]
        self.known_prompts = [record.prompt for record in known_records]
        test_sets = Version.objects.published().test_sets()
        self.test_cases = PromptIndex(record for version in test_sets for record in versions.read(version))

    def generate(self, count: int) -> list[Record]:
        """Return `count` records, or fewer if too many attempts are dropped."""
        state, source = self.state, self.source
        if isinstance(source, TopicSource):
            if state.topics is None:
                self.run.report_progress(0, count, "Listing topics")
                state.topics = source.write_topics()
                self._save_state()
            source.topics = state.topics
        max_attempts = MAX_ATTEMPTS_PER_RECORD * count
        batch_size = min(max(math.ceil(count / TARGET_BATCH_COUNT), 2 * MIN_BATCH_SIZE), MAX_BATCH_SIZE)
        while len(self.records) < count and state.attempts < max_attempts:
            if state.fruitless_attempts >= MAX_FRUITLESS_ATTEMPTS:
                break
            self.run.report_progress(len(self.records), count, f"Writing records: {len(self.records):,} of {count:,}")
            self._run_batch(min(batch_size, max(count - len(self.records), MIN_BATCH_SIZE)))
        if not self.records:
            reasons = [f"{reason} ({dropped:,})." for reason, dropped in state.dropped.items()]
            raise Refused(" ".join([f"{source.teacher.target.name} wrote no usable record.", *reasons]))
        return self.records[:count]

    def _run_batch(self, size: int) -> None:
        state = self.state
        drafts = self._drop_repeats(self.source.write_prompts(range(state.attempts, state.attempts + size)))
        if self.source.options.prompts_only:
            records = [draft.record for draft in drafts]
        else:
            records = self._apply_rubric(self.source.write_answers(drafts))
        if records:
            state.batch_keys.append(self._write_batch(records))
        self.records += records
        state.attempts += size
        state.fruitless_attempts = 0 if records else state.fruitless_attempts + size
        self._save_state()

    def _drop_repeats(self, drafts: list[Draft]) -> list[Draft]:
        prompts = [draft.record.prompt for draft in drafts]
        earlier_prompts = [*self.known_prompts, *(record.prompt for record in self.records)]
        candidates = (Record([{"role": "user", "content": prompt}]) for prompt in [*earlier_prompts, *prompts])
        originals = find_duplicates(candidates)[len(earlier_prompts) :]
        new_drafts = []
        for draft, original in zip(drafts, originals, strict=True):
            if self.test_cases.find_matches(draft.record):
                self.source.dropped[TEST_OVERLAP] += 1
            elif original is not None:
                self.source.dropped[DUPLICATE] += 1
            else:
                new_drafts.append(draft)
        return new_drafts

    def _apply_rubric(self, records: list[Record]) -> list[Record]:
        if self.scorer is None:
            return records
        cases = [(Record(record.context, meta=record.meta), record.responses[0].message) for record in records]
        self.state.judge_tokens += self.scorer.estimate_judge_tokens(cases)
        passing = [record for record, score in zip(records, self.scorer.score(cases), strict=True) if score.passed]
        self.source.dropped[FAILED_RUBRIC] += len(records) - len(passing)
        return passing

    def _write_batch(self, records: list[Record]) -> str:
        content = orjson.dumps([to_json(record) for record in records])
        return files.write(f"{self.run.storage_prefix}/generated/{uuid.uuid4().hex}.json", io.BytesIO(content))

    def _save_state(self) -> None:
        state, teacher = self.state, self.source.teacher
        state.dropped = dict(+self.source.dropped)
        state.prompt_tokens, state.completion_tokens = teacher.prompt_tokens, teacher.completion_tokens
        self.run.save(**{STATE_KEY: state.model_dump()})


def _read_batch(key: str) -> list[Record]:
    return [from_json(data) for data in orjson.loads(files.get_local_path(key).read_bytes())]
