"""Published benchmarks that are scored by the likelihood of each choice."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from lm_eval.api.task import ConfigurableTask

from evaluation import sources, tasks
from evaluation.benchmarks.base import Doc, Question
from evaluation.benchmarks.harness import Config, HarnessBenchmark, Part, load_lm_eval_config
from evaluation.sources import DataFile, SourceRow
from inference.errors import Refused

ABCD = ("A", "B", "C", "D")
_SUBJECT_DESCRIPTION = (
    "The following are multiple choice questions (with answers) about {}.\n\n"  # as in each of lm-eval's files
)


def _read_letter(row: SourceRow, name: str, letters: Sequence[str]) -> str:
    letter = row.get_text(name).strip().upper()
    if letter not in letters:
        row.reject(f"the answer is “{letter[:40]}”, and must be one of {', '.join(letters)}")
    return letter


def _group_by_subject(docs: list[Doc]) -> dict[str, list[Doc]]:
    groups = defaultdict(list)
    for doc in docs:
        groups[doc["subject"]].append(doc)
    return dict(sorted(groups.items()))


class Mmlu(HarnessBenchmark):
    hub = ("cais/mmlu", "all")
    example_split = "dev"

    def iter_parts(self) -> Iterator[Part]:
        template = load_lm_eval_config("mmlu/default/_default_template_yaml")
        examples = _group_by_subject(self.read(examples=True)) if self.settings.shots else {}
        subjects, only = _group_by_subject(self.read()), self.settings.task.partition("_")[2]
        if only and only not in subjects:
            raise Refused(f"The data has no questions on {only}. Subjects come from file names, as in {only}_test.csv.")
        for subject in [only] if only else subjects:
            config = template | {"task": f"mmlu_{subject}", "description": describe_subject(subject)}
            yield subject, self.build_task(config, subjects[subject], examples.get(subject, ()))

    def read_file_rows(self, files: Sequence[DataFile]) -> Iterator[SourceRow]:
        for file in files:
            subject = re.sub(r"[_ -](test|dev|val)\b.*", "", sources.get_stem(file).lower()).replace(" ", "_")
            if re.search(r"\.(jsonl?|parquet)(\.gz)?$", file.name.lower()):
                rows = file.iter_rows(self.columns)
            else:
                rows = _read_headerless_rows(file)
            yield from (
                SourceRow(f"{file.name}, row {number}", {"subject": subject} | values) for number, values in rows
            )

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        choices, answer = row.get_list("choices"), row.get("answer")
        if len(choices) != len(ABCD):
            row.reject(f"it has {len(choices)} choices, and MMLU has four")
        if not (isinstance(answer, int) and 0 <= answer < len(ABCD)):
            answer = ABCD.index(_read_letter(row, "answer", ABCD))
        yield {
            "question": row.get_text("question"),
            "choices": choices,
            "answer": answer,
            "subject": row.get_text("subject"),
        }

    def list_passages(self, question: Question) -> list[str]:
        question_text, choices = question.doc["question"], question.doc["choices"]
        return [
            *super().list_passages(question),
            f"{question_text} {choices[question.doc['answer']]}",
            " ".join([question_text, *choices]),
        ]


def describe_subject(subject: str) -> str:
    """lm-eval takes a description for a template, and a subject comes from a file's name."""
    return _SUBJECT_DESCRIPTION.format(re.sub(r"[_{}%#]", " ", subject))


def _read_headerless_rows(file: DataFile) -> Iterator[tuple[int, Doc]]:
    """The publisher's tables have no heading. One that was added, or a title, is passed over."""
    started = False
    for number, cells in file.iter_cells():
        filled = [cell.strip().lower() for cell in cells if cell.strip()]
        if not started and (len(filled) <= 1 or (filled[0] == "question" and filled[-1] == "answer")):
            continue
        if len(cells) < 6 or any(cell.strip() for cell in cells[6:]):
            raise Refused(f"{file.name}, row {number}: MMLU has six columns: a question, four choices and a letter.")
        started = True
        yield number, {"question": cells[0], "choices": cells[1:5], "answer": cells[5]}


class Mmmlu(HarnessBenchmark):
    def iter_parts(self) -> Iterator[Part]:
        template = load_lm_eval_config("openai-mmmlu/default/_default_template_yaml")
        for code, rows in self._iter_languages():
            language = self._names.get(code, code)
            for subject, docs in _group_by_subject([doc for row in rows for doc in self.parse_docs(row)]).items():
                config = template | {
                    "task": f"mmmlu_{code}",
                    "description": describe_subject(f"{subject} ({language})"),
                }
                yield language, self.build_task(config, [doc | {"subject": ""} for doc in docs])

    @cached_property
    def _names(self) -> dict[str, str]:
        listed = json.loads((tasks.get_lm_eval_directory() / "openai-mmmlu/languages.json").read_bytes())
        return {language["slug"]: language["display_name"] for language in listed}

    def _iter_languages(self) -> Iterator[tuple[str, Iterable[SourceRow]]]:
        only = self.settings.task.partition("_")[2]
        if only and only not in self._names:
            raise Refused(f"MMMLU has no language {only}. It has {', '.join(self._names)}.")
        if not self.setup.files:
            for code in [only] if only else self._names:
                yield code, sources.read_hub_rows("openai/MMMLU", code.upper(), "test")
        for file in self.setup.files:
            code = next((code for code in self._names if code in file.name.lower().replace("-", "_")), only)
            if not code:
                raise Refused(f"{file.name} names no language. Keep the publisher's name, such as mmlu_DE-DE.csv.")
            if only in ("", code):
                yield code, self.read_file_rows([file])

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        choices = {letter: str(row.values.get(letter.lower()) or "") for letter in ABCD}
        subject = re.split("_test[.-]", row.get_text("Subject"))[0]  # some languages have a file's name there
        yield {
            "Question": row.get_text("Question"),
            **choices,
            "Answer": _read_letter(row, "Answer", ABCD),
            "subject": subject,
        }

    def hide_question(self, doc: Doc) -> Doc:
        return doc | {"Question": ""}

    def list_passages(self, question: Question) -> list[str]:
        return [question.doc["Question"], question.text]


class CommonsenseQa(HarnessBenchmark):
    hub = ("tau/commonsense_qa", None)
    scored_split = ("validation", "dev")

    def build_config(self) -> Config:
        return load_lm_eval_config("commonsense_qa/default.yaml")

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        if isinstance(row.get("question"), dict):
            inner = row.wrap_nested(row.get("question"))
            question, texts = (
                inner.get_text("stem"),
                [row.wrap_nested(choice).get_text("text") for choice in inner.get_list("choices")],
            )
        else:
            question, texts = row.get_text("question"), row.wrap_nested(row.get("choices")).get_list("text")
        if len(texts) != 5:
            row.reject(f"it has {len(texts)} choices, and CommonsenseQA has five")
        yield {
            "question": question,
            "choices": {"text": texts},
            "answerKey": _read_letter(row, "answerKey", [*ABCD, "E"]),
        }


class WinoGrande(HarnessBenchmark):
    hub = ("allenai/winogrande", "winogrande_xl")
    scored_split = ("validation", "dev")
    columns = ("sentence",)

    def build_config(self) -> Config:
        return load_lm_eval_config("winogrande/default.yaml")

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        if "_" not in row.get_text("sentence"):
            row.reject("the sentence has no _ for the blank")
        texts = {name: row.get_text(name) for name in ("sentence", "option1", "option2")}
        yield texts | {"answer": _read_letter(row, "answer", ("1", "2"))}

    def hide_question(self, doc: Doc) -> Doc:
        """What follows the blank is what gets scored, so it stays."""
        return doc | {"sentence": doc["sentence"][doc["sentence"].index("_") :]}

    def format_question(self, task: ConfigurableTask, doc: Doc) -> str:
        return f"{doc['sentence']}\nA. {doc['option1']}\nB. {doc['option2']}"

    def list_passages(self, question: Question) -> list[str]:
        sentence = question.doc["sentence"]
        return [sentence, sentence.replace("_", question.doc[f"option{question.doc['answer']}"])]
