"""A rubric as Improve's reward: passing every criterion counts most, and a failing reply can be repaired."""

import random
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from evaluation.rubrics.schema import Criterion, Rubric
from evaluation.rubrics.scoring import ReplyScore, RubricScorer
from evaluation.scoring.text import split_words
from inference.degeneration import is_degenerate
from inference.messages import Message, ToolCall, format_answer, make_assistant_message
from training.improve.config import DEFAULT_CONFIG, ImproveConfig
from training.records import Record
from training.rewards import Case, Condition, Decision
from webapp.tuning.improve.editing import Faults, edit_reply, split_sentences
from webapp.tuning.improve.teacher import RULES_HEADING
from webapp.tuning.improve.tools import find_required_tool, has_unknown_call, list_allowed_tools

PASS_BONUS = 0.5  # for passing every criterion. The weighted sum adds up to as much again.
UNPROMPTED_COST = 0.25  # for content that a conditional criterion asks for, in a reply to which it does not apply
DEGENERATE_REWARD = -0.3
WORD_LIMIT_SHARE = 0.75  # that an edit aims for. A model that learns replies at the limit often overshoots it.
KEYWORD_LENGTH = 5  # letters
_TEXT_KINDS = ("contains", "not_contains", "regex", "max_words", "json_schema")  # quick to check, and need no judge
_DECLINES = re.compile(r"declin|refus|scope|off.topic|can(not|'t) (help|assist|answer)|only (help|assist|answer)", re.I)
_NEUTRAL_REPLY = "Here is the answer."

Insertions = dict[str, list[str]]  # a criterion's name -> sentences that each meet it


class RuleReward:
    """A `RevisingReward`. Without its cost for unprompted content, a model would meet every rule in every reply."""

    def __init__(
        self,
        scorer: RubricScorer,
        insertions: Insertions | None = None,
        seed: int = 0,
        config: ImproveConfig = DEFAULT_CONFIG,
    ) -> None:
        self.scorer, self.insertions, self._seed = scorer, insertions or {}, seed
        self._off_topic_cost = config.off_topic_cost
        criteria = scorer.rubric.criteria
        self._total_weight = sum(abs(criterion.weight) for criterion in criteria) or 1.0
        criteria = tuple(criterion for criterion in criteria if criterion.can_fail_case)
        self._required_names = {criterion.name for criterion in criteria}
        text_criteria = [_drop_conditions(criterion) for criterion in criteria if criterion.kind in _TEXT_KINDS]
        self._text_scorer = RubricScorer(Rubric(criteria=tuple(text_criteria))) if text_criteria else None
        neutral_results = self._check_text(Record([]), _NEUTRAL_REPLY)
        # Those that a reply meets by having some content, so that one more sentence can meet them.
        self.content_criteria = [
            criterion
            for criterion in criteria
            if (criterion.kind in ("contains", "regex") and not neutral_results[criterion.name])
            or (criterion.kind == "question" and criterion.expect and not criterion.graded)
        ]

    @property
    def leading_names(self) -> list[str]:
        """The conditional criteria that a reply meets by opening with one of their `insertions`."""
        return [entry.name for entry in self.content_criteria if entry.is_conditional and entry.name in self.insertions]

    def __call__(self, cases: Sequence[Case]) -> list[float]:
        rewards = []
        for (record, reply), score in zip(cases, self.scorer.score(cases), strict=True):
            text = format_answer(reply)
            reward = PASS_BONUS * (bool(score.passed) + score.reward / self._total_weight)
            reward -= UNPROMPTED_COST * bool(self._find_faults(record, score, text).undesirable)
            reward -= self._off_topic_cost * self.is_off_topic(record, reply, self._list_applicable(score))
            rewards.append(DEGENERATE_REWARD if is_degenerate(text) or has_unknown_call(record, reply) else reward)
        return rewards

    def revise(self, cases: Sequence[Case], overrides: Sequence[Insertions] = ()) -> list[Message | None]:
        """Return an edit of each faulty reply that passes the checks in code. The judge has not seen the edits.

        `overrides` has, for each case, sentences to insert in place of `insertions`.
        """
        rows = zip(cases, self.scorer.score(cases), overrides or [{}] * len(cases), strict=True)
        return [self._edit(*case, score, self.insertions | override) for case, score, override in rows]

    def is_off_topic(self, record: Record, reply: Message, applicable: Sequence[Criterion]) -> bool:
        """Whether `reply`, without the inserted sentences, has no keyword of the prompt. It may then be canned.

        A tool call, JSON or a required refusal needs none.
        """
        must_decline = any(_is_refusal(criterion) for criterion in applicable if criterion in self.content_criteria)
        if reply.get("tool_calls") or must_decline or any(criterion.json_schema for criterion in applicable):
            return False
        inserted = {sentence for sentences in self.insertions.values() for sentence in sentences}
        own_text = "".join(part for part in split_sentences(reply["content"]) if part.strip() not in inserted)
        keywords = _list_keywords(record.prompt)
        return keywords.isdisjoint(_list_keywords(own_text)) if keywords else not own_text

    def list_conditions(self, prompts: Sequence[Record]) -> list[Condition]:
        """Return the decisions about each of `leading_names` and about tools, where `prompts` fall on both sides."""
        groups = defaultdict(list)  # the names of the criteria that apply -> prompts
        tool_condition = Condition([], [])
        for record, criteria in zip(prompts, self.scorer.find_applicable(prompts), strict=True):
            groups[tuple(criterion.name for criterion in criteria)].append(record)
            if name := find_required_tool(record, criteria):
                tool_condition.required.append(Decision(record, "", [_make_call(name)], True))
            elif record.tools and not list_allowed_tools(record, criteria):
                call = _make_call(record.tools[0]["function"]["name"])
                tool_condition.forbidden.append(Decision(record, "", [call], False))
        edits = self.revise([(records[0], make_assistant_message(_NEUTRAL_REPLY)) for records in groups.values()])
        conditions = {name: Condition([], []) for name in self.leading_names}
        for (names, records), edit in zip(groups.items(), edits, strict=True):
            added_text = edit["content"].partition(_NEUTRAL_REPLY)[0] if edit else ""
            for name, condition in conditions.items():
                starts = [added_text.index(text) for text in self.insertions[name] if text in added_text]
                if (name in names) == bool(starts):
                    opening = added_text[: min(starts, default=None)].strip()
                    replies = [make_assistant_message(f"{opening} {text}".lstrip()) for text in self.insertions[name]]
                    decisions = condition.required if starts else condition.forbidden
                    decisions += [Decision(record, opening, replies, bool(starts)) for record in records]
        return [condition for condition in [*conditions.values(), tool_condition] if all(condition)]

    def filter_sentences(self, criterion: Criterion, record: Record, sentences: Sequence[str]) -> list[str]:
        """Return the sentences that meet `criterion` when each is the whole reply to `record`."""
        if criterion.kind in _TEXT_KINDS:
            return [sentence for sentence in sentences if self._check_text(record, sentence)[criterion.name]]
        scores = self.scorer.score([(record, make_assistant_message(sentence)) for sentence in sentences])
        return [text for text, score in zip(sentences, scores, strict=True) if score.results[criterion.name].passed]

    def _edit(self, record: Record, reply: Message, score: ReplyScore, insertions: Insertions) -> Message | None:
        text = format_answer(reply)
        judged_failures = self._required_names.intersection(score.failed) - self._check_text(record, text).keys()
        if reply.get("tool_calls") or is_degenerate(text) or not judged_failures <= insertions.keys():
            return None

        applicable = self._list_applicable(score)
        word_limits = {entry.name: entry.max_words for entry in applicable if entry.max_words and entry.expect}

        @cache
        def find_faults(candidate: str) -> Faults:
            faults = self._find_faults(record, score, candidate)
            unmet = {name for name in judged_failures if not any(part in candidate for part in insertions[name])}
            word_count = len(candidate.split())
            near_limits = {name for name, limit in word_limits.items() if word_count > WORD_LIMIT_SHARE * limit}
            undesirable = faults.undesirable | near_limits
            if self._off_topic_cost and self.is_off_topic(record, make_assistant_message(candidate), applicable):
                undesirable |= {"(off topic)"}
            return Faults(faults.failed | unmet, undesirable)

        # A refusal that is added to an answer is no refusal, so there the inserted sentences replace the reply.
        must_decline = any(
            _is_refusal(criterion) for criterion in self.content_criteria if criterion.name in score.failed
        )
        generator = random.Random(f"{self._seed} {record.prompt} {text}")
        edited = edit_reply("" if must_decline else text, find_faults, insertions, generator, self.leading_names)
        return make_assistant_message(edited) if edited and edited != text.strip() else None

    def _list_applicable(self, score: ReplyScore) -> list[Criterion]:
        return [entry for entry in self.scorer.rubric.criteria if score.results[entry.name].status != "skipped"]

    def _find_faults(self, record: Record, score: ReplyScore, text: str) -> Faults:
        """Check `text` in code. `score` is that of any reply to `record`, and tells which criteria apply."""
        results = self._check_text(record, text)
        skipped = {name for name in results if score.results[name].status == "skipped"}
        failed = frozenset(name for name, passed in results.items() if not passed and name not in skipped)
        unprompted = {criterion.name for criterion in self.content_criteria if results.get(criterion.name)} & skipped
        if unprompted:  # To repeat what the user wrote is not unprompted.
            prompt_results = self._check_text(record, record.prompt)
            unprompted = {name for name in unprompted if not prompt_results[name]}
        return Faults(failed, frozenset(unprompted))

    def _check_text(self, record: Record, text: str) -> dict[str, bool]:
        """Return whether `text` passes each check in code, whatever its condition."""
        if self._text_scorer is None:
            return {}
        [score] = self._text_scorer.score([(record, make_assistant_message(text))])
        return {name: result.passed is not False for name, result in score.results.items()}


def _list_keywords(text: str) -> set[str]:
    """Return the stems of the long words, which leaves out most function words."""
    return {word[:KEYWORD_LENGTH] for word in split_words(text) if len(word) >= KEYWORD_LENGTH}


def _make_call(name: str) -> Message:
    call = ToolCall(id="call00000", type="function", function={"name": name, "arguments": {}})
    return make_assistant_message("", tool_calls=[call])


def _is_refusal(criterion: Criterion) -> bool:
    return criterion.is_conditional and bool(_DECLINES.search(f"{criterion.name} {criterion.describe_check()}"))


def _drop_conditions(criterion: Criterion) -> Criterion:
    return criterion.model_copy(update={"when": None, "unless": None, "where": None})


def describe_rubric(rubric: Rubric) -> str:
    """Return a system prompt with the rubric's rules and their conditions."""
    lines = []
    for criterion in rubric.criteria:
        conditions = [
            f'the answer to "{criterion.when}" is yes' if criterion.when else "",
            f'the answer to "{criterion.unless}" is no' if criterion.unless else "",
            f"this holds: {criterion.where}" if criterion.where else "",
        ]
        condition = " and ".join(filter(None, conditions))
        prefix = f"If, for the user's message, {condition}: " if condition and not criterion.rule else ""
        lines.append(f"- {prefix}{criterion.describe()}")
    return "\n".join([RULES_HEADING, *dict.fromkeys(lines)])
