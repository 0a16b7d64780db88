"""Templates that turn the rows of a task table into instruction or chat records."""

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from evaluation.languages import LANGUAGE_NAMES
from inference.errors import Refused
from inference.messages import Message, prepend_system_prompt
from training.records import Record, Response
from webapp.datasets.formats.base import BadRowError, Fields, ImportOptions, format_value
from webapp.datasets.formats.languages import get_language_name, get_language_pair
from webapp.datasets.formats.values import find_column, parse_list, parse_optional_text, parse_text

STYLES = ("instruction", "chat")
NO_ANSWER = "The passage does not say."
FOLLOW_UPS = ("What would you like me to do with this?", "I have read it. What do you need?")

# What the user gives, the answer, and the words that the phrasings leave open.
Parts = tuple[str, str, dict[str, str]]


@dataclass(frozen=True)
class Template:
    label: str
    columns: dict[str, tuple[str, ...]]  # each field, and the usual names of its column
    parts: Callable[[Fields, ImportOptions], Parts]
    phrasings: tuple[str, ...]  # of the instruction; with none, the input is the whole prompt

    def build_records(self, row: Fields, options: ImportOptions) -> list[Record]:
        return [self._build_record(flat_row, options) for flat_row in _flatten_squad(row)]

    def _build_record(self, row: Fields, options: ImportOptions) -> Record:
        """One phrasing per row, picked by its text: two phrasings of one row could fall on both sides of the split."""
        fields = row | {field: row.get(find_column(row, (field, *names))) for field, names in self.columns.items()}
        input_text, answer, words = self.parts(fields, options)
        if not self.phrasings:
            context = prepend_system_prompt([{"role": "user", "content": input_text}], words["system"])
            return Record(context, [Response(answer)])
        form, choice = divmod(zlib.crc32(input_text.encode()), len(self.phrasings))
        request = self.phrasings[choice].format(**words)
        turns: list[Message] = [{"role": "user", "content": input_text}]
        if options.style != "chat":
            turns[0]["content"] = f"{request}\n\n{input_text}" if form % 3 else f"{input_text}\n\n{request}"
        elif form % 2:
            turns.insert(0, {"role": "system", "content": request})
        else:
            follow_up = FOLLOW_UPS[form // 2 % len(FOLLOW_UPS)]
            turns += [{"role": "assistant", "content": follow_up}, {"role": "user", "content": request}]
        return Record(turns, [Response(answer)])


def _flatten_squad(row: Fields) -> Iterator[Fields]:
    """A SQuAD article holds many questions."""
    if "paragraphs" not in row:
        yield row
        return
    for paragraph in _parse_objects(row["paragraphs"], "paragraphs"):
        for question in _parse_objects(paragraph.get("qas"), "qas"):
            yield {"context": paragraph.get("context"), **question}


def _parse_objects(value: Any, what: str) -> list[Fields]:
    items = parse_list(value, what)
    if not all(isinstance(item, dict) for item in items):
        raise BadRowError(f"{what} is not a list of objects")
    return items


def _parse_translation(row: Fields, options: ImportOptions) -> Parts:
    """Also takes one column per language, or the hub's {"translation": {"en": ..., "de": ...}}."""
    source, target = row["source"], row["target"]
    origin, goal = get_language_pair(row, options)
    if source is None:
        columns = target if isinstance(target, dict) else row
        sides = {get_language_name(key).title(): key for key in columns}
        sides = {name: key for name, key in sides.items() if name in (*LANGUAGE_NAMES.values(), origin, goal)}
        if len(sides) >= 2:
            origin = origin or next(name for name in sides if name != goal)
            goal = goal or next(name for name in sides if name != origin)
            source, target = columns.get(sides.get(origin, "")), columns.get(sides.get(goal, ""))
    source, target = parse_text(source, "source"), parse_text(target, "target")
    if not goal:
        raise Refused("The translation template needs the target language.")
    return source, target, {"from": f" from {origin}" if origin else "", "target": goal}


def _parse_question(row: Fields, options: ImportOptions) -> Parts:
    question, passage = parse_text(row["question"], "question"), parse_optional_text(row["context"], "context")
    answer = row["answer"].get("text") if isinstance(row["answer"], dict) else row["answer"]
    if isinstance(answer, list):
        answer = answer[0] if answer else NO_ANSWER if passage.strip() else None
        answer = answer.get("text") if isinstance(answer, dict) else answer
    if not passage.strip():
        return question, parse_text(answer, "answer"), {"using": ""}
    return f"{passage}\n\nQuestion: {question}", parse_text(answer, "answer"), {"using": " from the passage"}


def _parse_summary(row: Fields, options: ImportOptions) -> Parts:
    return parse_text(row["text"], "text"), parse_text(row["summary"], "summary"), {}


def _parse_grammar(row: Fields, options: ImportOptions) -> Parts:
    correction = (
        row["correction"][0] if isinstance(row["correction"], list) and row["correction"] else row["correction"]
    )
    return parse_text(row["text"], "text"), parse_text(correction, "correction"), {}


def parse_label_names(listed: str) -> list[str]:
    return [name.strip() for name in listed.split(",") if name.strip()]


def _get_label_name(label: Any, options: ImportOptions) -> str:
    """Whether 1 means positive or neutral differs between data sets, so it is never guessed."""
    name = parse_text(label, "label").strip()
    if not name.removeprefix("-").isdecimal():
        return name
    if not options.label_names:
        raise Refused(f"The label {name} is a number. Give the label names for 0, 1, ..., such as negative,positive.")
    if len(name) > 6 or not 0 <= int(name) < len(options.label_names):
        raise BadRowError(f"the label {format_value(label)} has no name")
    return options.label_names[int(name)]


def _parse_classification(row: Fields, options: ImportOptions) -> Parts:
    """A label stays as it is written, a number too, unless `options.label_names` names the numbers."""
    label = _get_label_name(row["label"], options) if options.label_names else parse_text(row["label"], "label").strip()
    return parse_text(row["text"], "text"), label, {"system": parse_optional_text(row["system"], "system").strip()}


def _parse_sentiment(row: Fields, options: ImportOptions) -> Parts:
    return parse_text(row["text"], "text"), _get_label_name(row["label"], options).lower(), {}


def _parse_entities(row: Fields, options: ImportOptions) -> Parts:
    """From tokens with BIO tags, from spans, or from a cell that already lists them."""
    if row["tags"] is not None:
        tokens = [parse_text(token, "a token") for token in _split_words(row.get("tokens") or row["text"])]
        input_text, entities = (
            " ".join(tokens),
            _decode_bio_tags(tokens, [_get_label_name(tag, options) for tag in _split_words(row["tags"])]),
        )
    elif row["entities"] is None:
        raise BadRowError("entities is missing")
    elif isinstance(row["entities"], str) and not row["entities"].startswith("["):
        return parse_text(row["text"], "text"), row["entities"].strip() or "There are no named entities.", {}
    else:
        input_text = parse_text(row["text"], "text")
        entities = [_parse_span(input_text, entity) for entity in parse_list(row["entities"], "entities")]
    listed = "\n".join(f"{name} ({kind})" for name, kind in entities)
    return parse_text(input_text, "text"), listed or "There are no named entities.", {}


def _split_words(value: Any) -> list[Any]:
    return (
        value.split() if isinstance(value, str) and not value.startswith('["') else parse_list(value, "tokens or tags")
    )


def _decode_bio_tags(tokens: list[str], tags: list[str]) -> list[tuple[str, str]]:
    if len(tokens) != len(tags):
        raise BadRowError(f"there are {len(tokens)} tokens and {len(tags)} tags")
    entities: list[tuple[str, str]] = []
    inside = ""
    for token, tag in zip(tokens, tags, strict=True):
        prefix, kind = (tag[0], tag[2:]) if tag[1:2] == "-" else ("I", "" if tag == "O" else tag)
        if kind and kind == inside and prefix in "IEL":
            entities[-1] = (f"{entities[-1][0]} {token}", kind)
        elif kind:
            entities.append((token, kind))
        inside = kind
    return entities


def _parse_span(input_text: str, entity: Any) -> tuple[str, str]:
    if isinstance(entity, list) and len(entity) == 3:
        entity = dict(zip(("start", "end", "label"), entity, strict=True))
    if not isinstance(entity, dict):
        raise BadRowError(f"entities holds {format_value(entity)}, not a span")
    name, start, end = entity.get("text"), entity.get("start"), entity.get("end")
    if name is None and isinstance(start, int) and isinstance(end, int):
        name = input_text[start:end]
    return parse_text(name, "an entity"), parse_text(entity.get("label", entity.get("type")), "an entity's label")


TEMPLATES = {
    "translation": Template(
        "Translation",
        {"source": ("src", "text", "original", "input"), "target": ("tgt", "translation", "reference", "output")},
        _parse_translation,
        (
            "Translate this text{from} into {target}.",
            "Give me the {target} translation.",
            "How would you say this in {target}?",
            "Please put the text into {target}, and reply with the translation alone.",
        ),
    ),
    "question-answering": Template(
        "Question answering",
        {"question": ("query",), "context": ("passage", "paragraph", "document"), "answer": ("answers", "output")},
        _parse_question,
        (
            "Answer the question{using}.",
            "Please give the answer{using}.",
            "What is the answer{using}?",
            "Reply to the question with an answer{using}.",
        ),
    ),
    "summarizing": Template(
        "Summarizing",
        {"text": ("document", "article", "dialogue", "source"), "summary": ("highlights", "abstract", "target")},
        _parse_summary,
        ("Summarize this text.", "Write a short summary.", "What are the main points?", "Give me the gist of this."),
    ),
    "classification": Template(
        "Classification",
        {
            "text": ("sentence", "message", "content", "input", "prompt", "question", "ticket", "body", "review"),
            "label": ("label_text", "class", "category", "intent", "queue", "topic", "target", "answer", "output"),
            "system": ("system_prompt",),
        },
        _parse_classification,
        (),
    ),
    "sentiment": Template(
        "Sentiment",
        {"text": ("sentence", "review", "tweet", "content"), "label": ("sentiment", "label_text", "polarity")},
        _parse_sentiment,
        (
            "What is the sentiment of this text?",
            "Classify the sentiment.",
            "How does the writer feel? Reply with the sentiment alone.",
            "Label the text with its sentiment.",
        ),
    ),
    "entities": Template(
        "Named entities",
        {"text": ("sentence", "tokens"), "entities": ("spans",), "tags": ("ner_tags", "ner", "labels")},
        _parse_entities,
        (
            "List the named entities in this text, with their types.",
            "Which named entities are mentioned, and of what type is each?",
            "Extract every named entity and give its type.",
            "Find the names in the text and say what kind each one is.",
        ),
    ),
    "grammar": Template(
        "Grammar correction",
        {
            "text": ("sentence", "source", "src", "incorrect", "original", "input"),
            "correction": ("corrected", "corrections", "correct", "target", "tgt", "output"),
        },
        _parse_grammar,
        (
            "Correct the grammar.",
            "Fix any mistakes in this text.",
            "Rewrite this in correct language, and change as little as you can.",
            "Proofread the text and reply with the corrected version.",
        ),
    ),
}
