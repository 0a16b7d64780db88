"""Single sentences that meet one rule, for edits: generic ones, ones tailored to a prompt, and the rule's own text."""

import json
import re
from collections.abc import Sequence

from evaluation.rubrics.schema import Criterion
from inference.messages import Message, make_assistant_message
from inference.protocol import Completion, Generate, Sampling
from training.records import Record, compute_split_point
from webapp.tuning.improve.editing import drop_unfinished_sentence, split_sentences
from webapp.tuning.improve.teacher import Teacher

GENERIC_COUNT = 16  # sentences requested for each criterion
TAILORED_COUNT = 3  # for each criterion and prompt
SENTENCE_TOKENS = 28
MAX_QUOTED_CHARACTERS = 200  # of a prompt
MIN_SENTENCE_WORDS, MAX_SENTENCE_WORDS = 3, 14  # the second, beside the phrase that a criterion requires
MAX_ECHOED_SHARE = 0.5  # of a sentence's words, that may come from the prompt
_GENERIC_TASK = (
    "An assistant gets messages such as {examples}. You are given rules for its replies. For each rule, write one "
    "short sentence that meets it, and that the assistant could say to any user."
)
_GENERIC_EXAMPLES = (
    ('keep receipt: Include "receipt".', "Please keep your receipt, just in case."),
    ("offer a call: Offer to phone the user.", "Would you like us to give you a call?"),
    ("wish well: Match the regular expression (?i)good (day|luck)\\.$", "I wish you a good day."),
    ('refer to manual: Include "user manual".', "You can find more details in the user manual."),
)
_TAILORED_TASK = (
    "You are given a rule for an assistant's replies, and a user's message. Write one short sentence that the "
    "assistant could add to its answer to this user. It meets the rule, and never repeats the message."
)
_TAILORED_EXAMPLES = (
    ('keep receipt: Include "receipt".', "My kettle leaks.", "Please keep the receipt, since a repair may be free."),
    (
        "offer a call: Offer to phone the user.",
        "Who can fix my router?",
        "Would you like a technician to call you tomorrow?",
    ),
    (
        "wish well: Match the regular expression (?i)^good (day|luck)",
        "How do I enrol for the exam?",
        "Good luck with your revision.",
    ),
)
_EXAMPLE_NOUNS = re.compile("receipt|manual|kettle|router")  # which a small teacher copies
_REGEX_SYNTAX = re.compile(r"\\.|\[[^\]]*\]|\{[^}]*\}|\(\?[a-zA-Z]*[:)]|\(\?<?!.*?\)")
_START_ANCHOR = re.compile(r"(\(\?[a-z]+\))?(\^|\\A)")
_END_ANCHOR = re.compile(r"(?<!\\)(\$|\\[Zz])\Z")
_PHRASE = re.compile(r"[^\W\d_][\w ',-]*\w")
# Flags, group brackets, anchors and optional characters: what a match can do without.
_REGEX_DECORATION = re.compile(r"\(\?[a-zA-Z]*[:)]|\\[AZzb]|(?:\\.|\[[^\]]*\]|(?<!\\)[^\\()])[*?]|(?<!\\)[()^$]")
# A sentence with one of these talks about its rule, or has a placeholder or an invented number.
_UNFIT_SENTENCE = re.compile(
    r'["`\\^$\[]|\.\.|^\w+:|\d{3}|\b(regex|expression|pattern|match|rule|sentence|assistant|user)', re.IGNORECASE
)
_SELF_REFERENCE = re.compile(r"\b(?:my \w+|\w+ i \w+)\b")


def write_generic_sentences(teacher: Teacher, criterion: Criterion, examples: Sequence[Record]) -> list[str]:
    """Return sentences that are meant to meet `criterion` in a reply to any prompt like `examples`."""
    [completions] = teacher.complete([_build_generic_request(teacher, criterion, examples, GENERIC_COUNT)])
    return _read_sentences(completions, criterion, examples)


def write_prefilled_sentences(teacher: Teacher, criterion: Criterion, examples: Sequence[Record]) -> list[str]:
    """Like `write_generic_sentences`, but each sentence begins with a literal phrase of `criterion`."""
    phrases = [] if teacher.spec.kind == "endpoint" else list_phrases(criterion)  # It cannot continue a reply.
    sentences = []
    for phrase in phrases:
        opening = phrase[0].upper() + phrase[1:]
        request = _build_generic_request(teacher, criterion, examples, max(2, GENERIC_COUNT // 2 // len(phrases)))
        update = {"prompt": [*request.prompt, make_assistant_message(opening)], "continue_last": True}
        [completions] = teacher.complete([request.model_copy(update=update)])
        sentences += _read_sentences(completions, criterion, examples, opening)
    return sentences


def write_tailored_sentences(teacher: Teacher, criterion: Criterion, prompts: Sequence[Record]) -> list[list[str]]:
    """Return, for each of `prompts`, sentences about its topic that are meant to meet `criterion`."""
    shots = [Message(role="system", content=_TAILORED_TASK)]
    for rule, prompt, sentence in _TAILORED_EXAMPLES:
        shots += [_make_tailoring_turn(rule, prompt), make_assistant_message(sentence)]
    requests = []
    for record in prompts:
        question = _make_tailoring_turn(_describe_rule(criterion), record.prompt)
        sampling = _make_sampling(seed=int(compute_split_point(record) * 2**30) + teacher.seed)
        requests.append(teacher.create_request([*shots, question], sampling, n=TAILORED_COUNT))
    return [
        _read_sentences(completions, criterion, [record])
        for record, completions in zip(prompts, teacher.complete(requests), strict=True)
    ]


def list_literal_sentences(criterion: Criterion, full_stop: str) -> list[str]:
    """Return the text that `criterion` spells out, as sentences: a fixed greeting or sign-off needs no teacher."""
    alternatives = _REGEX_DECORATION.sub("", criterion.regex or "").split("|")
    texts = [criterion.contains] if criterion.contains else [re.sub(r"\\(.)", r"\1", text) for text in alternatives]
    texts = [text[0].upper() + text[1:] for text in map(str.strip, texts) if text.strip(".?!")]
    return [text + full_stop if text[-1].isalnum() else text for text in texts]


def requires_fixed_text(criterion: Criterion, sentences: Sequence[str]) -> bool:
    """Whether `criterion` spells out a whole greeting or sign-off. `sentences` are the teacher's for it."""
    phrases = [phrase.lower() for phrase in list_phrases(criterion)]
    if _START_ANCHOR.match(criterion.regex or ""):
        clauses = tuple(phrase + mark for phrase in phrases for mark in ",.!")
        return sum(sentence.lower().startswith(clauses) for sentence in sentences) > len(sentences) / 2
    return bool(_END_ANCHOR.search(criterion.regex or "")) and any(" " in phrase for phrase in phrases)


def list_phrases(criterion: Criterion) -> list[str]:
    """Return the text that a `contains` criterion asks for, or the first literal phrases of a regular expression."""
    if criterion.contains:
        return [criterion.contains]
    return _PHRASE.findall(_REGEX_SYNTAX.sub("|", criterion.regex or ""))[:4]


def _build_generic_request(teacher: Teacher, criterion: Criterion, examples: Sequence[Record], count: int) -> Generate:
    quoted_prompts = " or ".join(_format_prompt(record.prompt) for record in examples)
    messages = [Message(role="system", content=_GENERIC_TASK.format(examples=quoted_prompts))]
    for rule, sentence in _GENERIC_EXAMPLES:
        messages += [Message(role="user", content=rule), make_assistant_message(sentence)]
    messages.append(Message(role="user", content=_describe_rule(criterion)))
    return teacher.create_request(messages, _make_sampling(teacher.seed), n=count)


def _make_tailoring_turn(rule: str, prompt: str) -> Message:
    return Message(role="user", content=f"{rule}\nMessage: {_format_prompt(prompt)}")


def _make_sampling(seed: int) -> Sampling:
    return Sampling(temperature=1.0, top_p=0.9, max_tokens=SENTENCE_TOKENS, seed=seed)


def _describe_rule(criterion: Criterion) -> str:
    return f"{re.sub('[-_]', ' ', criterion.name)}: {criterion.describe_check()}"


def _format_prompt(prompt: str) -> str:
    return json.dumps(prompt[:MAX_QUOTED_CHARACTERS], ensure_ascii=False)


def _read_sentences(
    completions: Sequence[Completion], criterion: Criterion, prompts: Sequence[Record], opening: str = ""
) -> list[str]:
    """Return the distinct usable sentences of `completions`, each of which continues `opening`."""
    texts = [drop_unfinished_sentence((opening + completion.text).strip().strip('"“”')) for completion in completions]
    sentences = [sentence.strip() for text in texts for sentence in split_sentences(text)]
    return [sentence for sentence in dict.fromkeys(sentences) if _is_usable(sentence, criterion, prompts)]


def _is_usable(sentence: str, criterion: Criterion, prompts: Sequence[Record]) -> bool:
    """Whether `sentence` is short, and echoes neither a few-shot example, the rule's name nor one of `prompts`."""
    required_text = "|".join(map(re.escape, list_phrases(criterion))) or "(?!)"
    free_text = re.sub(required_text, "", sentence, flags=re.IGNORECASE).lower()
    if len(sentence.split()) < MIN_SENTENCE_WORDS or len(free_text.split()) > MAX_SENTENCE_WORDS:
        return False
    if criterion.contains and not criterion.contains.islower() and criterion.contains not in sentence:
        return False  # It has taken a name for ordinary words.
    prompt_text = " ".join(record.prompt for record in prompts).lower()
    given_text = f"{_describe_rule(criterion).lower()} {prompt_text}"
    stems = _list_stems(free_text)
    return not (
        _UNFIT_SENTENCE.search(free_text)
        or any(noun not in given_text for noun in _EXAMPLE_NOUNS.findall(free_text))
        or any(words in prompt_text for words in _SELF_REFERENCE.findall(free_text))
        or len(stems & _list_stems(criterion.name) - _list_stems("the and for not")) > 1
        or len(stems & _list_stems(prompt_text)) > MAX_ECHOED_SHARE * len(stems)
    )


def _list_stems(text: str) -> set[str]:
    """Return the first three letters of each word that has as many."""
    return set(re.findall(r"(?<![^\W\d_])[^\W\d_]{3}", text.lower()))
