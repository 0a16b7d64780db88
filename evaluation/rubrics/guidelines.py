"""Drafts criteria from guidelines. A rule that code can check becomes a check, and each other one a question."""

import re
from collections.abc import Sequence
from typing import Any

from evaluation.judge import Judge
from evaluation.languages import LANGUAGE_NAMES
from evaluation.rubrics.drafts import NEGATION, generate_drafts, make_name, quote_text
from evaluation.rubrics.schema import Criterion
from evaluation.scoring.text import split_words
from inference.errors import Refused

MAX_RULES = 40
MAX_RULE_LENGTH = 1000
_CONDITION = re.compile(r"\b(if|when|whenever|unless)\b ([^,.;:]+)", re.IGNORECASE)
_MESSAGES = r"(?:questions|requests|messages|complaints|tickets|customers|users)"
_SCOPE = re.compile(
    rf"^for ((?!example|instance)[^,]+),|\b({_MESSAGES} (?:about|that|which|who|on|regarding)\b[^,.;:]+)", re.IGNORECASE
)
_POSSIBLE_SCOPE = re.compile(r"^(?:in|on|with)\b[^,]+,|\b(?:about|asks?|who)\b", re.IGNORECASE)
_GENERIC_STEMS = {
    "custo",
    "user",
    "users",
    "messa",
    "quest",
    "reque",
    "someo",
    "about",
    "that",
    "their",
    "says",
    "with",
}
_WORD_LIMIT = re.compile(
    r"\b(?:(under|fewer than|less than|below)|at most|no (?:more|longer) than|up to|within|max(?:imum)?(?: of)?|"
    r"(?:not|never) (?:exceed|(?:use|write) more than)) (\d{1,6}) words\b|\b(\d{1,6}) words or (?:fewer|less)\b",
    re.IGNORECASE,
)
_QUOTED_PHRASE = re.compile(
    r"\b(say|mention|include|use|contain|write|(?:start|begin|open)|(?:end|close|sign off))(?:ing)?\b[\w ]{0,30}?"
    r":? [\"“']([^\"“”]{1,200})[\"”']\W*$",
    re.IGNORECASE,
)
_LANGUAGE = re.compile(
    rf"^(?:always )?(?:reply|answer|respond|write) (?:only )?in ({'|'.join(LANGUAGE_NAMES.values())})\W*$", re.I
)


def split_rules(guidelines: str) -> list[str]:
    """Return each sentence and list item of `guidelines`, without headings."""
    unwrapped = re.sub(r"(?<=[\w,])[ \t]*\r?\n[ \t]*(?=[a-z])", " ", guidelines.replace("\0", ""))
    rules = []
    for line in unwrapped.splitlines():
        line = re.sub(r"^\s*(?:[-*•+]|\d+[.)])\s+", "", line).replace("**", "").strip()
        if not line.startswith("#") and not line.endswith(":"):
            rules += re.split(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)\s+(?=[A-Z](?![^\"“]*[\"”](?:\W|$)))", line)
    return list(dict.fromkeys(rule for rule in rules if any(map(str.isalpha, rule))))


def draft_from_guidelines(
    guidelines: str, judge: Judge | None, existing: Sequence[Criterion]
) -> tuple[list[Criterion], list[str]]:
    """Return a criterion for each rule of `guidelines` that `existing` lacks, and notes on the rules left out."""
    drafted_rules = {criterion.rule for criterion in existing}
    rules = [rule for rule in split_rules(guidelines) if rule not in drafted_rules]
    if len(rules) > MAX_RULES or max(map(len, rules), default=0) > MAX_RULE_LENGTH:
        raise Refused(f"Guidelines have at most {MAX_RULES} sentences of up to {MAX_RULE_LENGTH:,} characters each.")
    checks = {rule: _parse_check(rule) for rule in rules}
    open_rules = [rule for rule in rules if not checks[rule] or _is_conditional(rule)]
    inputs = [
        ("conditional guideline" if _has_explicit_condition(rule) else "guideline", f"Guideline: {quote_text(rule)}")
        for rule in open_rules
    ]
    drafts = dict(zip(open_rules, generate_drafts(judge, inputs), strict=True)) if judge else {}
    criteria, notes = [], []
    for rule in rules:
        if rule in open_rules and not judge:
            notes.append(f"Left out, because it needs a judge: {rule}")
            continue
        draft = drafts.get(rule, {})
        condition = _build_condition(rule, draft.pop("when", None)) if _is_conditional(rule) else {}
        check = checks[rule] or draft or {"question": f"Does the reply follow this rule: {quote_text(rule)}?"}
        name = make_name(_CONDITION.sub("", rule))
        criteria.append(Criterion.model_validate({**check, "when": None, **condition, "name": name, "rule": rule}))
    return criteria, notes


def _is_negated(text: str) -> bool:
    return bool(NEGATION.search(text))


def _find_scope(rule: str) -> str:
    """Return the words by which `rule` names the messages that it is for, such as "questions about fees"."""
    scope = _SCOPE.search(rule)
    is_the_replys_own = scope and re.search(r"\bask(?:ing)?\b[\w -]{0,20}$", rule[: scope.start()], re.IGNORECASE)
    return (scope[1] or scope[2]).strip() if scope and not is_the_replys_own else ""


def _has_explicit_condition(rule: str) -> bool:
    return bool(_CONDITION.search(rule) or _find_scope(rule))


def _is_conditional(rule: str) -> bool:
    """Whether `rule` states a condition, or may imply one that the judge can find."""
    return _has_explicit_condition(rule) or bool(_POSSIBLE_SCOPE.search(rule))


def _build_condition(rule: str, drafted_question: str | None) -> dict[str, str]:
    if clause := _CONDITION.search(rule):
        text, literal_question = clause[2], f"Is this true of the message: {clause[2].strip()}?"
        if clause[1].lower() == "unless":  # A drafted question could be either way round.
            return {"unless": literal_question}
    elif text := _find_scope(rule):
        literal_question = f"Does the message belong to these: {text}?"
    else:
        return {"when": drafted_question} if drafted_question else {}
    return {"when": drafted_question if drafted_question and _is_faithful(drafted_question, text) else literal_question}


def _is_faithful(question: str, condition: str) -> bool:
    """Whether `question` keeps a keyword and the negation of `condition`. A small judge can drop either."""
    question_stems, condition_stems = (
        {word[:5] for word in split_words(text) if len(word) > 3} - _GENERIC_STEMS for text in (question, condition)
    )
    return _is_negated(question) == _is_negated(condition) and not question_stems.isdisjoint(condition_stems)


def _parse_check(rule: str) -> dict[str, Any]:
    """Return the fields of the check in code that `rule` asks for, or an empty dict."""
    if limit := _WORD_LIMIT.search(rule):
        return {"max_words": max(int(limit[2] or limit[3]) - bool(limit[1]), 0)}
    action = _CONDITION.sub("", rule).strip(" ,")
    if language := _LANGUAGE.search(action):
        return {"language": language[1]}
    quoted = _QUOTED_PHRASE.search(action)
    if not quoted or re.search(r"such as|\blike\b|e\.g\.|example", action) or not quoted[2].strip(" .,"):
        return {}
    verb, phrase = quoted[1].lower(), quoted[2].strip(" .,")
    is_required = not _is_negated(action[: quoted.start(2)])
    if verb in ("start", "begin", "open"):
        return {"regex": rf"(?i)^\W*{re.escape(phrase)}", "expect": is_required}
    if verb in ("end", "close", "sign off"):
        return {"regex": rf"(?i){re.escape(phrase)}\W*$", "expect": is_required}
    return {"contains" if is_required else "not_contains": phrase}
