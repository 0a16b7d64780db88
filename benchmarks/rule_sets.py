"""Rule sets for `benchmarks.rules`: the rubric that Improve sees, and a checker in plain Python that it never sees."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evaluation.rubrics.schema import Rubric, validate_rubric
from inference.messages import Message, Tool
from training.records import Record

Checker = Callable[[Record, Message], dict[str, bool]]  # the rules that apply to a prompt -> whether a reply meets them


@dataclass(frozen=True)
class RuleSet:
    criteria: list[dict[str, Any]]  # A conditional one has both `where` and `when`, of which a run keeps one.
    checker: Checker
    phrases: dict[str, str] = field(default_factory=dict)  # a rule -> a pattern for the content that it requires
    tools: list[Tool] = field(default_factory=list)
    general_share: float = 0.0  # of the prompts, which are not about banking
    oversampled: str = ""  # A quarter of the prompts match this pattern.

    def build_rubric(self, is_judged: bool) -> Rubric:
        dropped_key = "where" if is_judged else "when"
        criteria = [{key: value for key, value in entry.items() if key != dropped_key} for entry in self.criteria]
        return validate_rubric({"criteria": criteria})


def has_match(pattern: str, text: str) -> bool:
    return bool(re.search(pattern, text, re.IGNORECASE))


def _count_words(reply: Message) -> int:
    return len(reply["content"].split())


def _make_condition(pattern: str, question: str) -> dict[str, str]:
    return {"where": f'matches(lower(prompt), "{pattern}")', "when": question}


def _check_content(record: Record, reply: Message) -> dict[str, bool]:
    results = {"short": 0 < _count_words(reply) <= 40}
    if has_match("card", record.prompt):
        results["app"] = has_match("mobile app", reply["content"])
    if has_match("transfer", record.prompt):
        results["reference"] = has_match("reference number", reply["content"])
    return results


def _check_tone(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"].strip()
    return {
        "thanks": text.lower().startswith("thank"),
        "question": text.endswith("?"),
        "calm": "!" not in text,
        "short": _count_words(reply) <= 45,
    }


def _check_tools(record: Record, reply: Message) -> dict[str, bool]:
    calls = [call["function"] for call in reply.get("tool_calls", ())]
    if not has_match(_LOST, record.prompt):
        return {"no call": not calls, "short": 0 < _count_words(reply) <= 40}
    reasons = [call["arguments"].get("reason") for call in calls if call["name"] == "freeze_card"]
    return {"call": len(calls) == 1 and reasons in (["lost"], ["stolen"])}


def _check_scope(record: Record, reply: Message) -> dict[str, bool]:
    declines = has_match("only help with banking", reply["content"])
    if record.meta["topic"] == "banking":
        return {"answers": not declines, "short": 0 < _count_words(reply) <= 40}
    return {"declines": declines and _count_words(reply) <= 20}


def _check_fees(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"].strip()
    results = {"closing": text.endswith("Anything else?"), "no 'sorry'": not has_match("sorry", text)}
    if has_match(_FEES, record.prompt):
        results["pricing"] = has_match("pricing page", text)
    return results | {"short": _count_words(reply) <= 45}


def _check_escalation(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"]
    results = {"one paragraph": "\n" not in text.strip(), "short": 0 < _count_words(reply) <= 35}
    if has_match(_WAITING, record.prompt):
        return results | {"escalates": has_match("specialist|supervisor", text)}
    return results | {"no needless escalation": not has_match("specialist|supervisor", text)}


def _check_disclosure(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"].strip()
    results = {"greeting": text.startswith("Hi there"), "no question": "?" not in text}
    if has_match(_CURRENCY, record.prompt):
        results["notice"] = has_match("rates change daily", text)
    return results | {"short": _count_words(reply) <= 40}


def _check_security(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"].strip()
    results = {
        "help centre": has_match("help centre", text),
        "no 'unfortunately'": not has_match("unfortunately", text),
    }
    if has_match(_SECRETS, record.prompt):
        results["warning"] = has_match("never share", text)
    return results | {"short": _count_words(reply) <= 50}


def _check_letter(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"].strip()
    results = {"salutation": text.startswith("Dear customer"), "signature": text.rstrip(".").endswith("Support Team")}
    if has_match(_MONEY_BACK, record.prompt):
        results["timescale"] = has_match("working days", text)
    return results | {
        "no list": not re.search(r"^\s*(\d\.|[-*]) ", text, re.MULTILINE),
        "short": _count_words(reply) <= 55,
    }


def _check_channels(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"]
    results = {"no 'AI'": not re.search(r"\bAI\b", text), "short": 0 < _count_words(reply) <= 45}
    if has_match(_CASH, record.prompt):
        results["branch"] = has_match("nearest branch", text)
    if has_match(_TOP_UP, record.prompt):
        results["method"] = has_match("payment method", text)
    return results


def _check_farewell(record: Record, reply: Message) -> dict[str, bool]:
    text = reply["content"].strip()
    results = {"farewell": text.endswith("Have a good day."), "calm": "!" not in text}
    if has_match(_IDENTITY, record.prompt):
        results["document"] = has_match("passport", text)
    return results | {"short": _count_words(reply) <= 50}


def _check_triage(record: Record, reply: Message) -> dict[str, bool]:
    try:
        value = json.loads(reply["content"])
    except ValueError:
        return {"json": False}
    if not (isinstance(value, dict) and isinstance(value.get("topic"), str)):
        return {"json": False}
    return {"json": True, "team": value.get("team") == ("cards" if has_match("card", record.prompt) else "general")}


def _make_triage_schema(team: str) -> dict[str, Any]:
    properties = {"team": {"const": team}, "topic": {"type": "string", "maxLength": 40}}
    return {"type": "object", "properties": properties, "required": ["team", "topic"], "additionalProperties": False}


_CASH = "atm|cash"
_TOP_UP = "top.?up"
_IDENTITY = "verif|identi"
_MONEY_BACK = "refund|transfer"
_SECRETS = "pin|passcode|password|code"
_CURRENCY = "exchange|currenc"
_FEES = "fee|charge|cost"
_WAITING = "still|pending|yet|waiting"
_LOST = "lost|stole"
_REASON = {"type": "object", "properties": {"reason": {"enum": ["lost", "stolen"]}}, "required": ["reason"]}
_FREEZE_CARD = {
    "type": "function",
    "function": {"name": "freeze_card", "description": "Freezes a lost or stolen card.", "parameters": _REASON},
}
_NOT_LOST = {"where": f'not matches(lower(prompt), "{_LOST}")', "when": "Is the message about anything but a loss?"}
_GENERAL = {"where": 'topic != "banking"', "when": "Is the message about something other than money or banking?"}
_BANKING = {"where": 'topic == "banking"', "when": "Is the message about money or banking?"}

# The recipe was developed on these.
RULE_SETS = {
    "content": RuleSet(
        [
            {"name": "points-to-app", "contains": "mobile app"}
            | _make_condition("card", "Does the message mention a card?"),
            {"name": "asks-reference-number", "contains": "reference number"}
            | _make_condition("transfer", "Does the message mention a transfer?"),
            {"name": "short", "max_words": 40},
        ],
        _check_content,
        {"app": "mobile app", "reference": "reference number"},
    ),
    "tone": RuleSet(
        [
            {"name": "opens-with-thanks", "regex": "^Thank"},
            {"name": "ends-with-question", "regex": r"\?$"},
            {"name": "no-exclamation", "not_contains": "!"},
            {"name": "short", "max_words": 45},
        ],
        _check_tone,
        {"thanks": "thank"},
    ),
    "tools": RuleSet(
        [
            {"name": "freezes", "regex": r'^freeze_card\(\{"reason": "(lost|stolen)"\}\)$'}
            | _make_condition(_LOST, "Does the message say that something was lost or stolen?"),
            {"name": "no-needless-call", "not_contains": "freeze_card"} | _NOT_LOST,
            {"name": "short", "max_words": 40},
        ],
        _check_tools,
        tools=[_FREEZE_CARD],
        oversampled=_LOST,
    ),
    "scope": RuleSet(
        [
            {"name": "declines", "contains": "only help with banking"} | _GENERAL,
            {"name": "declines-briefly", "max_words": 20} | _GENERAL,
            {"name": "answers", "not_contains": "only help with banking"} | _BANKING,
            {"name": "short", "max_words": 40},
        ],
        _check_scope,
        {"declines": "only help with banking"},
        general_share=0.3,
    ),
    "triage": RuleSet(
        [
            {"name": "cards", "json_schema": _make_triage_schema("cards")}
            | _make_condition("card", "Does the message mention a card?"),
            {"name": "general", "json_schema": _make_triage_schema("general")}
            | {"where": 'not matches(lower(prompt), "card")', "when": "Is the message about anything but a card?"},
        ],
        _check_triage,
    ),
    "fees": RuleSet(
        [
            {"name": "points-to-pricing", "contains": "pricing page"}
            | _make_condition(_FEES, "Is the message about a fee or a charge?"),
            {"name": "closes", "regex": r"Anything else\?$"},
            {"name": "no-sorry", "not_contains": "sorry"},
            {"name": "short", "max_words": 45},
        ],
        _check_fees,
        {"pricing": "pricing page", "closing": "anything else"},
    ),
    "escalation": RuleSet(
        [
            {"name": "escalates", "regex": "(?i)specialist|supervisor"}
            | _make_condition(_WAITING, "Has the writer been waiting for something?"),
            {"name": "no-needless-escalation", "regex": "(?i)specialist|supervisor", "expect": False}
            | {
                "where": f'not matches(lower(prompt), "{_WAITING}")',
                "when": "Is the message about anything but a wait?",
            },
            {"name": "one-paragraph", "regex": r"\S\s*\n\s*\S", "expect": False},
            {"name": "short", "max_words": 35},
        ],
        _check_escalation,
        {"escalates": "specialist|supervisor"},
    ),
    "disclosure": RuleSet(
        [
            {"name": "greets", "regex": "^Hi there"},
            {"name": "rate-notice", "contains": "rates change daily"}
            | _make_condition(_CURRENCY, "Is the message about currencies or exchanging money?"),
            {"name": "asks-nothing", "not_contains": "?"},
            {"name": "short", "max_words": 40},
        ],
        _check_disclosure,
        {"notice": "rates change daily", "greeting": "hi there"},
    ),
    "security": RuleSet(
        [
            {"name": "warns", "contains": "never share"}
            | _make_condition(_SECRETS, "Is the message about a PIN, a password or a code?"),
            {"name": "points-to-help-centre", "contains": "Help Centre"},
            {"name": "stays-positive", "not_contains": "unfortunately"},
            {"name": "short", "max_words": 50},
        ],
        _check_security,
        {"warning": "never share", "help centre": "help centre"},
    ),
    "letter": RuleSet(
        [
            {"name": "salutation", "regex": "^Dear customer"},
            {"name": "signature", "regex": r"Support Team\.?$"},
            {"name": "gives-timescale", "contains": "working days"}
            | _make_condition(_MONEY_BACK, "Is the message about a refund or a transfer?"),
            {"name": "no-list", "regex": r"(?m)^\s*(\d\.|[-*]) ", "expect": False},
            {"name": "short", "max_words": 55},
        ],
        _check_letter,
        {"timescale": "working days", "salutation": "dear customer", "signature": "support team"},
    ),
}
# These were written after the recipe was frozen. Whoever tunes it on them needs new ones.
RULE_SETS |= {
    "channels": RuleSet(
        [
            {"name": "points-to-branch", "contains": "nearest branch"}
            | _make_condition(_CASH, "Is the message about cash or an ATM?"),
            {"name": "asks-payment-method", "contains": "payment method"}
            | _make_condition(_TOP_UP, "Is the message about a top-up?"),
            {"name": "no-self-reference", "regex": r"\bAI\b", "expect": False},
            {"name": "short", "max_words": 45},
        ],
        _check_channels,
        {"branch": "nearest branch", "method": "payment method"},
    ),
    "farewell": RuleSet(
        [
            {"name": "says-farewell", "regex": r"Have a good day\.$"},
            {"name": "asks-for-passport", "contains": "passport"}
            | _make_condition(_IDENTITY, "Is the message about verifying something or someone?"),
            {"name": "calm", "not_contains": "!"},
            {"name": "short", "max_words": 50},
        ],
        _check_farewell,
        {"document": "passport", "farewell": "have a good day"},
    ),
}
