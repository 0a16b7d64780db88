"""The admin's own questions, from a table or from a dataset's held-out records."""

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from lm_eval.api.task import ConfigurableTask

from evaluation.benchmarks.base import Doc, ItemScore, MetricSpec, Question
from evaluation.benchmarks.harness import LETTERS, Config, HarnessBenchmark, Part, get_reply
from evaluation.cases import apply_system_column, get_request_options
from evaluation.scoring import overlap
from evaluation.scoring.expected import decode_cell, match_answers
from evaluation.scoring.text import parse_choice, score_squad
from evaluation.sources import SourceRow
from evaluation.transcripts import format_transcript
from inference.errors import Refused
from inference.messages import Message, format_answer
from training.records import Record

_QUESTION = ("question", "prompt", "instruction", "input", "source", "problem")
_ANSWER = (
    "answer",
    "answers",
    "reference",
    "references",
    "correct_answer",
    "target",
    "output",
    "response",
    "completion",
)
_SPEAKERS = {"system": "", "user": "Question: ", "assistant": "Answer: ", "tool": "Result: "}


def _build_conversation(doc: Doc) -> list[Message]:
    return [*doc.get("history", ()), {"role": "user", "content": doc["question"]}]


def _format_plain_prompt(doc: Doc) -> str:
    history_lines = [_SPEAKERS[turn["role"]] + format_answer(turn) for turn in doc.get("history", ())]
    return "\n".join([*history_lines, f"Question: {doc['question']}", "Answer:"])


class CustomBenchmark(HarnessBenchmark):
    """Questions that are answered in free text."""

    columns = _QUESTION
    truncates_long_prompts = False
    needs_answers = True
    max_tokens = 512
    instruction = ""

    def build_config(self) -> Config:
        chat = self.settings.chat_template
        return {
            "task": self.settings.task,
            "description": self.instruction and f"{self.instruction}\n\n",
            "doc_to_text": (lambda doc: doc["question"]) if chat else _format_plain_prompt,
            "doc_to_target": lambda doc: next(iter(doc["answers"]), ""),
            "generation_kwargs": {"until": [] if chat else ["\nQuestion:"], "max_gen_toks": self.max_tokens},
            "metric_list": [],
        }

    def read(self, *, examples: bool = False) -> list[Doc]:
        if self.setup.records is None:
            return super().read(examples=examples)
        docs = [] if examples else filter(None, map(_from_record, self.setup.records))
        return [doc for doc in docs if doc["answers"] or not self.needs_answers]

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        question = row.get_text(*_QUESTION)
        if row.get("instruction") and row.get("input"):
            question = f"{row.get_text('instruction')}\n\n{row.get_text('input')}"
        answer_value = row.get(*_ANSWER)
        answers = [
            str(answer).strip()
            for answer in (answer_value if isinstance(answer_value, list) else [answer_value])
            if answer is not None
        ]
        if isinstance(answer_value, dict) or (self.needs_answers and not any(answers)):
            row.reject("“answer” must be a text or a list of texts")
        subject = str(row.get("subject", "category") or "").strip()
        doc: dict[str, Any] = {"question": question.strip(), "answers": list(filter(None, answers)), "subject": subject}
        if system_prompt := str(row.get("system", "system_prompt") or "").strip():
            doc["history"] = [{"role": "system", "content": system_prompt}]
        if (response_format := decode_cell(row.get("response_format"))) is not None:
            if not isinstance(response_format, dict):
                row.reject("“response_format” must be a JSON object")
            doc["response_format"] = response_format
        yield doc

    def format_question(self, task: ConfigurableTask, doc: Doc) -> str:
        return format_transcript(_build_conversation(doc))

    def build_record(self, question: Question) -> Record:
        return Record(_build_conversation(question.doc), split_point=question.doc.get("split_point"))

    def list_passages(self, question: Question) -> list[str]:
        question_text, answers = question.doc["question"], question.doc["answers"]
        return [question_text, *answers, *(f"{question_text} {answer}" for answer in answers[:1])]


def _from_record(record: Record) -> Doc | None:
    if not record.context or record.context[-1]["role"] != "user":
        return None
    record = apply_system_column(record)
    usable = [response for response in record.responses if response.complete and not response.bad]
    best = min((response.rank for response in record.responses), default=0)
    answers = [
        text for response in usable if response.rank == best and (text := format_answer(response.message)).strip()
    ]
    doc = {"question": record.context[-1]["content"], "history": record.context[:-1], "answers": answers}
    response_format = get_request_options(record).get("response_format")
    optional = {"tools": record.tools, "response_format": response_format, "split_point": record.split_point}
    return doc | {name: value for name, value in optional.items() if value}


class References(CustomBenchmark):
    """The score is chrF, which needs no tokenizer and is meaningful for one item."""

    metric_spec = MetricSpec("chrF")

    def score_question(self, question: Question) -> ItemScore:
        answer, references = get_reply(question).strip(), question.doc["answers"]
        return ItemScore(
            overlap.compute_chrf(answer, references),
            answer,
            overlap.compute_rouge(answer, references),
            {"references": references},
        )

    def compute_corpus_metrics(self, items: list[dict[str, Any]]) -> dict[str, float]:
        return overlap.compute_corpus_scores([item["answer"] for item in items], [item["references"] for item in items])


class Questions(CustomBenchmark):
    """Short answers, and rows with choices in MMLU's layout.

    The choice is the likeliest letter. An endpoint gives no likelihoods and a reasoning model must think first, so
    those two write the letter instead, in reply to the same prompt.
    """

    max_tokens = 64
    instruction = "Give only the answer, in as few words as possible."

    def iter_parts(self) -> Iterator[Part]:
        docs, examples = self.read(), self.read(examples=True)
        self._has_choices = ["choices" in doc for doc in docs]
        chat, written = self.settings.chat_template, self.build_config()
        lettered: Config = {"task": "questions", "doc_to_text": _format_lettered_question}
        if chat:
            lettered["description"] = "Give only the letter of the right choice.\n\n"
        if self.model.remote or (chat and self.model.may_think):
            lettered = written | {"description": ""} | lettered | {"doc_to_target": lambda doc: LETTERS[doc["gold"]]}
        else:
            lettered |= {
                "output_type": "multiple_choice",
                "doc_to_choice": lambda doc: list(LETTERS[: len(doc["choices"])]),
                "doc_to_target": lambda doc: doc["gold"],
            }
        if not chat:
            written["generation_kwargs"]["until"] = ["\n"]
        for config, has_choices in (lettered, True), (written, False):
            if chosen := [doc for doc in docs if ("choices" in doc) == has_choices]:
                if self.settings.choices_only and not has_choices:
                    raise Refused("A choices-only run needs choices for every question.")
                yield (
                    "",
                    self.build_task(config, chosen, [doc for doc in examples if ("choices" in doc) == has_choices]),
                )

    def read(self, *, examples: bool = False) -> list[Doc]:
        docs = super().read(examples=examples)
        _resolve_letter_choices([doc for doc in docs if "choices" in doc])
        return docs

    def plan_order(self, sizes: list[int]) -> list[int]:
        """As in the file."""
        return [0 if has_choices else len(sizes) - 1 for has_choices in self._has_choices][: self.settings.limit]

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        (doc,) = super().parse_docs(row)
        if choices := _read_choices(row):
            gold = _read_gold_index(row, choices)
            doc |= {"choices": choices, "gold": gold, "answers": [choices[gold]]}
            doc["written_answer"] = row.get_text(*_ANSWER).strip()
        yield doc

    def format_question(self, task: ConfigurableTask, doc: Doc) -> str:
        return (
            _format_lettered_question(doc).removesuffix("\nAnswer:")
            if "choices" in doc
            else super().format_question(task, doc)
        )

    def score_batch(self, questions: list[Question]) -> list[ItemScore]:
        short = [question for question in questions if "choices" not in question.doc]
        cases = [(get_reply(question), question.doc["answers"], question.doc["question"]) for question in short]
        matches = iter(match_answers(cases))
        return [
            self.score_question(question) if "choices" in question.doc else _score_short_answer(question, next(matches))
            for question in questions
        ]

    def score_question(self, question: Question) -> ItemScore:
        if question.task.OUTPUT_TYPE == "multiple_choice":
            return super().score_question(question)
        choices = question.doc["choices"]
        predicted, gold = parse_choice(get_reply(question), choices), question.doc["gold"]
        details = {"choices": len(choices), "predicted": predicted, "gold": gold}
        return ItemScore(predicted == gold, get_reply(question).strip(), details=details)


def _score_short_answer(question: Question, is_match: bool | None) -> ItemScore:
    if is_match is None:
        return ItemScore.from_refusal(Refused("Comparing formulas needs a sandbox: install bubblewrap (Linux)."))
    answer = get_reply(question).strip()
    f1 = 1.0 if is_match else score_squad(answer, question.doc["answers"])[1]
    return ItemScore(is_match, answer, {"f1": f1})


def _format_lettered_question(doc: Doc) -> str:
    return "\n".join([doc["question"], *map("{}. {}".format, LETTERS, doc["choices"]), "Answer:"])


def _read_choices(row: SourceRow) -> list[str]:
    if (listed := row.get("choices", "options")) is not None:
        choices = listed.split("|") if isinstance(listed, str) else listed
    else:
        cells = [
            row.get(letter, *(f"{word}{mark}" for word in ("choice", "option") for mark in (letter, number)))
            for number, letter in enumerate(LETTERS, 1)
        ]
        choices = list(takewhile(lambda cell: cell is not None, cells))
        if any(cell is not None for cell in cells[len(choices) :]):
            row.reject(f"choice {LETTERS[len(choices)]} is blank, and a later one is not")
    if not isinstance(choices, list) or len(choices) == 1 or len(choices) > len(LETTERS):
        row.reject("give 2 to 26 choices: in columns A, B, C, as a list, or with | between them")
    return [str(choice).strip() for choice in choices]


def _resolve_letter_choices(docs: list[Doc]) -> None:
    """Decide the answers that are both one choice's letter and another's text, by how the other rows are written."""
    ambiguous: list[tuple[Doc, str]] = []
    styles = set()
    for doc in docs:
        answer, choices = doc.pop("written_answer"), doc["choices"]
        if answer not in choices:
            styles.add("text" if answer.casefold() == choices[doc["gold"]].casefold() else "letter")
        elif choices[doc["gold"]] != answer:
            ambiguous.append((doc, answer))
        elif answer.upper() != LETTERS[doc["gold"]]:
            styles.add("text")
    for doc, answer in ambiguous if styles != {"letter"} else ():
        if styles != {"text"}:
            raise Refused(
                f"The answer “{answer}” to “{doc['question'][:60]}” is one choice's letter and another's text. "
                "Write the letter in parentheses, as in (A)."
            )
        doc |= {"gold": doc["choices"].index(answer), "answers": [answer]}


def _read_gold_index(row: SourceRow, choices: list[str]) -> int:
    answer_value = row.get(*_ANSWER)
    answer = row.get_text(*_ANSWER).strip()
    letter = re.fullmatch(r"\(?([A-Z])[.)]?", answer.upper())
    readings = {LETTERS.index(letter[1])} if letter and letter[1] in LETTERS[: len(choices)] else set()
    if not readings:
        readings = {i for i, choice in enumerate(choices) if choice == answer}
        readings = readings or {i for i, choice in enumerate(choices) if choice.casefold() == answer.casefold()}
        if (
            type(answer_value) is int
            and isinstance(row.get("choices", "options"), list)
            and 0 <= answer_value < len(choices)
        ):
            readings.add(answer_value)  # a position from 0, as on the hub
    if len(readings) != 1:
        problem = "could be more than one" if readings else "is none"
        row.reject(f"the answer “{answer[:40]}” {problem} of the choices. Give its letter")
    return readings.pop()
