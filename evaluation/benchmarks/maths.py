"""Problems that are marked by their final answer."""

from collections.abc import Iterable, Iterator

from lm_eval.api.task import ConfigurableTask

from evaluation import sources
from evaluation.benchmarks.base import Doc, ItemScore, Question
from evaluation.benchmarks.harness import (
    Config,
    HarnessBenchmark,
    compute_lm_eval_results,
    get_reply,
    load_lm_eval_config,
    load_lm_eval_examples,
)
from evaluation.scoring import maths
from evaluation.scoring.text import extract_final_number, extract_last_boxed
from evaluation.sources import SourceRow

_SUBJECTS = "algebra counting_and_probability geometry intermediate_algebra number_theory prealgebra precalculus"


class Gsm8k(HarnessBenchmark):
    """Its answers are plain numbers, so it needs no sandbox. lm-eval's two literal matches are reported too."""

    hub = ("openai/gsm8k", "main")

    def build_config(self) -> Config:
        return load_lm_eval_config("gsm8k/gsm8k.yaml")

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        if extract_final_number(row.get_text("answer")) is None:
            row.reject("the answer ends on no number")
        yield {"question": row.get_text("question"), "answer": row.get_text("answer")}

    def score_question(self, question: Question) -> ItemScore:
        right = extract_final_number(get_reply(question)) == extract_final_number(question.expected)
        return ItemScore(
            right,
            get_reply(question),
            {name: float(value) for name, value in compute_lm_eval_results(question).items()},
        )


class Math(HarnessBenchmark):
    """Minerva's prompt and examples, as lm-eval has them."""

    columns = ("problem",)

    def prepare(self) -> list[Question]:
        maths.require_sandbox()
        return super().prepare()

    def build_config(self) -> Config:
        return load_lm_eval_config("minerva_math/minerva_math_algebra.yaml", functions=False) | {
            "doc_to_text": "Problem:\n{{problem}}\n\nSolution:",
            "doc_to_target": lambda doc: doc["solution"],
            "fewshot_config": {"sampler": "first_n", "samples": load_lm_eval_examples("minerva_math/utils.py")},
        }

    def read_hub_rows(self, split: str) -> Iterable[SourceRow]:
        if self.settings.task == "math500":
            return sources.read_hub_rows("HuggingFaceH4/MATH-500", None, split)
        return (
            row for name in _SUBJECTS.split() for row in sources.read_hub_rows("EleutherAI/hendrycks_math", name, split)
        )

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        solution = row.get_text("solution", "answer")
        answer = row.get_text("answer") if row.get("answer") is not None else extract_last_boxed(solution)
        if answer is None:
            row.reject("it has neither an answer nor a \\boxed one in its solution")
        subject = str(row.get("subject", "type") or "")
        yield {"problem": row.get_text("problem"), "solution": solution, "answer": answer, "subject": subject}

    def format_question(self, task: ConfigurableTask, doc: Doc) -> str:
        return doc["problem"]

    def get_expected(self, task: ConfigurableTask, doc: Doc) -> str:
        return doc["answer"]

    def list_passages(self, question: Question) -> list[str]:
        return [question.text, question.doc["solution"]]

    def score_batch(self, questions: list[Question]) -> list[ItemScore]:
        verdicts = maths.check_equivalence([(question.expected, get_reply(question)) for question in questions])
        return [ItemScore(right, get_reply(question)) for question, right in zip(questions, verdicts, strict=True)]
