"""Demonstrations: replies that pass the rubric, for the warm start. Rewards cannot teach what a model never tries.

Each prompt's reply comes from the first source that passes: the team's own best answer, the teacher's draft, that draft
after sentence edits, or the teacher's second attempt. The team's own replies are the teacher's few-shot examples.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest

from evaluation.rubrics.schema import Criterion
from inference.degeneration import is_degenerate
from inference.messages import Message, format_answer
from training.improve.config import ImproveConfig
from training.records import Record, Response
from webapp.tuning.improve.editing import sort_by_typicality, split_sentences
from webapp.tuning.improve.rules import Insertions, RuleReward
from webapp.tuning.improve.sentences import (
    list_literal_sentences,
    list_phrases,
    requires_fixed_text,
    write_generic_sentences,
    write_prefilled_sentences,
    write_tailored_sentences,
)
from webapp.tuning.improve.teacher import Teacher
from webapp.tuning.improve.tools import has_unknown_call

BATCH_SIZE = 32
FEW_SHOT_COUNT = 2
MIN_INSERTIONS, MAX_INSERTIONS = 3, 8  # sentences for each criterion
SOURCES = {"team": "the team's own", "draft": "the teacher's drafts", "edit": "edited", "revision": "second attempts"}


class DemonstrationWriter:
    def __init__(self, reward: RuleReward, teacher: Teacher, config: ImproveConfig) -> None:
        """`write` fills `reward.insertions`."""
        self._reward, self._teacher, self._config = reward, teacher, config
        self._criteria: dict[int, list[Criterion]] = {}  # that apply to a prompt, by the prompt's index
        self._prompts: Sequence[Record] = ()
        self._accepted: dict[int, Record] = {}
        self._literal_names: set[str] = set()  # of the criteria whose own text is inserted
        self._tailored_criteria: list[Criterion] = []  # for which each reply gets a sentence of its own

    def write(self, prompts: Sequence[Record], report_progress: Callable[[str], object]) -> list[Record]:
        """Return passing replies to some of `prompts`. `meta["source"]` of each is a key of SOURCES."""
        self._prompts = prompts
        self._criteria = dict(enumerate(self._reward.scorer.find_applicable(prompts)))
        indices = self._select_balanced()
        self._accept_passing({index: _get_best_reply(prompts[index]) for index in indices}, "team")
        self._collect_insertions({index: record.responses[0].message for index, record in self._accepted.items()})
        report_progress("Asking the teacher for sentences that meet each rule")
        self._write_insertions()
        pending = [index for index in indices if index not in self._accepted]
        pending.sort(key=self._get_rule_names)  # Equal rules make equal prefixes, which the engine computes once.
        for start in range(0, len(pending), BATCH_SIZE):
            report_progress(f"Writing demonstrations: {start:,} of {len(pending):,}")
            self._write_batch(pending[start : start + BATCH_SIZE])
        return [self._accepted[index] for index in sorted(self._accepted)]

    def _select_balanced(self) -> list[int]:
        """Take prompts from each combination of applicable rules in turn, so that rare rules get examples too."""
        groups = defaultdict(list)
        for index in self._criteria:
            groups[self._get_rule_names(index)].append(index)
        interleaved = [index for index in chain.from_iterable(zip_longest(*groups.values())) if index is not None]
        return interleaved[: self._config.demonstration_count]

    def _write_insertions(self) -> None:
        for criterion in self._reward.content_criteria if self._config.edit_replies else ():
            if indices := [index for index, criteria in self._criteria.items() if criterion in criteria]:
                self._write_criterion_insertions(criterion, indices)

    def _write_criterion_insertions(self, criterion: Criterion, indices: list[int]) -> None:
        """`indices` are of the prompts to which `criterion` applies."""
        insertions, examples = self._reward.insertions, [self._prompts[index] for index in indices[:FEW_SHOT_COUNT]]
        has_team_sentences = criterion.name in insertions
        for write_sentences in write_generic_sentences, write_prefilled_sentences:
            if self._needs_insertions(criterion):
                self._add_insertions(criterion, indices[0], write_sentences(self._teacher, criterion, examples))
        if has_team_sentences:
            return
        sentences = insertions.get(criterion.name, [])
        if not sentences or requires_fixed_text(criterion, sentences):  # Its padding would be said in every reply.
            for full_stop in ".", "":  # A pattern that ends the reply may allow none.
                literals = list_literal_sentences(criterion, full_stop)
                if passing := self._reward.filter_sentences(criterion, examples[0], literals):
                    insertions[criterion.name] = passing
                    self._literal_names.add(criterion.name)
                    return
        # A small model learns a phrase from a few fixed sentences, and forgets it in varied ones.
        if self._config.tailor_sentences and not (criterion.is_conditional or list_phrases(criterion)):
            self._tailored_criteria.append(criterion)

    def _write_batch(self, indices: list[int]) -> None:
        # A small teacher that must include a phrase invents facts around it, so an edit adds the phrase.
        phrase_names = {entry.name for entry in self._reward.content_criteria if list_phrases(entry)}
        inserted_names = {*self._reward.leading_names, *phrase_names.intersection(self._reward.insertions)}
        drafted = {index: [c for c in self._criteria[index] if c.name not in inserted_names] for index in indices}
        drafts = self._write_drafts(drafted, attempt=0)
        if self._config.off_topic_cost:
            off_topic = {index: drafted[index] for index in indices if self._is_off_topic(index, drafts[index])}
            redrafts = self._write_drafts(off_topic, attempt=1)
            drafts |= {i: draft for i, draft in redrafts.items() if draft and not self._is_off_topic(i, draft)}
        self._collect_insertions(drafts)
        self._accept_tailored_edits({index: draft for index, draft in drafts.items() if draft})
        failures = self._accept_with_edits(drafts, "draft")
        retried = [index for index in indices if index not in self._accepted]
        revision_tasks = [
            (
                self._prompts[index],
                self._criteria[index],
                self._find_examples(index),
                [criterion for criterion in self._criteria[index] if criterion.name in failures.get(index, ())],
            )
            for index in retried
        ]
        self._accept_with_edits(
            dict(zip(retried, self._teacher.revise_replies(revision_tasks), strict=True)), "revision"
        )

    def _write_drafts(self, criteria: dict[int, list[Criterion]], attempt: int) -> dict[int, Message | None]:
        tasks = [(self._prompts[index], criteria[index], self._find_examples(index)) for index in criteria]
        return dict(zip(criteria, self._teacher.write_replies(tasks, attempt), strict=True))

    def _is_off_topic(self, index: int, draft: Message | None) -> bool:
        return draft is not None and self._reward.is_off_topic(self._prompts[index], draft, self._criteria[index])

    def _collect_insertions(self, drafts: dict[int, Message | None]) -> None:
        """Take sentences from whole replies for the checks in code that have too few."""
        for index, draft in drafts.items():
            for criterion in self._criteria[index] if draft and self._config.edit_replies else ():
                is_content_check = criterion in self._reward.content_criteria and criterion.kind != "question"
                if draft and is_content_check and self._needs_insertions(criterion):
                    self._add_insertions(criterion, index, [text.strip() for text in split_sentences(draft["content"])])

    def _needs_insertions(self, criterion: Criterion) -> bool:
        count = len(self._reward.insertions.get(criterion.name, ()))
        return count < MIN_INSERTIONS and criterion.name not in self._literal_names

    def _add_insertions(self, criterion: Criterion, index: int, sentences: list[str]) -> None:
        if passing := self._reward.filter_sentences(criterion, self._prompts[index], sentences):
            combined = dict.fromkeys([*self._reward.insertions.get(criterion.name, ()), *sort_by_typicality(passing)])
            max_count = self._config.leading_sentences if criterion.is_conditional else MAX_INSERTIONS
            self._reward.insertions[criterion.name] = list(combined)[:max_count]

    def _accept_tailored_edits(self, drafts: dict[int, Message]) -> None:
        """Edit `drafts` with sentences about their own prompts. Stock sentences in every reply would become a tic."""
        if not self._tailored_criteria:
            return
        cases = {index: (self._prompts[index], draft) for index, draft in drafts.items()}
        scores = dict(zip(cases, self._reward.scorer.score(list(cases.values())), strict=True))
        overrides: defaultdict[int, Insertions] = defaultdict(dict)
        for criterion in self._tailored_criteria:
            indices = [index for index, score in scores.items() if criterion.name in score.failed]
            written = write_tailored_sentences(self._teacher, criterion, [self._prompts[index] for index in indices])
            for index, sentences in zip(indices, written, strict=True):
                overrides[index][criterion.name] = sentences
        edits = self._reward.revise([cases[index] for index in overrides], list(overrides.values()))
        self._accept_passing(dict(zip(overrides, edits, strict=True)), "edit")

    def _accept_with_edits(self, replies: dict[int, Message | None], source: str) -> dict[int, list[str]]:
        """Accept each reply's edit, or else the reply, if it passes. Return the criteria that the others failed."""
        if self._config.edit_replies:
            cases = {i: (self._prompts[i], reply) for i, reply in replies.items() if reply and i not in self._accepted}
            self._accept_passing(dict(zip(cases, self._reward.revise(list(cases.values())), strict=True)), "edit")
        return self._accept_passing(replies, source)

    def _accept_passing(self, replies: dict[int, Message | None], source: str) -> dict[int, list[str]]:
        cases = {
            index: (self._prompts[index], reply)
            for index, reply in replies.items()
            if reply and index not in self._accepted and not is_degenerate(format_answer(reply))
            if not has_unknown_call(self._prompts[index], reply)
        }
        failures = {}
        for (index, (record, reply)), score in zip(
            cases.items(), self._reward.scorer.score(list(cases.values())), strict=True
        ):
            if not score.passed:
                failures[index] = score.failed
                continue
            author = "" if source == "team" else self._teacher.spec.name
            response = Response(reply["content"], model=author, tool_calls=reply.get("tool_calls", []))
            # The link by which a shared chat can be withdrawn stays. Annotators' labels do not.
            meta = {name: value for name, value in record.meta.items() if name == "exchange"} | {"source": source}
            self._accepted[index] = Record(record.context, [response], meta=meta, tools=record.tools)
        return failures

    def _find_examples(self, index: int) -> list[Record]:
        """Return the first of the team's own replies to which the same rules apply."""
        names = self._get_rule_names(index)
        return [
            record
            for other, record in self._accepted.items()
            if record.meta["source"] == "team"
            and self._get_rule_names(other) == names
            and record.context[-1]["role"] == "user"
            and not record.responses[0].tool_calls
        ][:FEW_SHOT_COUNT]

    def _get_rule_names(self, index: int) -> tuple[str, ...]:
        return tuple(criterion.name for criterion in self._criteria[index])


def count_sources(demonstrations: Sequence[Record]) -> dict[str, int]:
    return dict(Counter(record.meta["source"] for record in demonstrations))


def _get_best_reply(record: Record) -> Message | None:
    """Return the record's rewrite, correction or first-ranked answer."""
    good = [record.responses[index] for index, is_good in record.labels() if is_good]
    return next((response.message for response in good if response.complete), None)
