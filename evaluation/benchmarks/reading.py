from collections.abc import Iterator
from functools import partial

from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks.squadv2.task import SQuAD2

from evaluation.benchmarks.base import Doc, ItemScore, MetricSpec, Question
from evaluation.benchmarks.harness import Config, HarnessBenchmark, get_reply
from evaluation.scoring.text import score_squad, split_words
from evaluation.sources import SourceRow

_ABSTENTIONS = (["unanswerable"], ["no", "answer"])


class Squad(HarnessBenchmark):
    """lm-eval's prompt, and the published scoring rules."""

    metric_spec = MetricSpec("F1")
    hub = ("lighteval/squad_v2", None)
    scored_split = ("validation", "dev")
    columns = ("question", "paragraphs", "data")

    def build_config(self) -> Config:
        return {
            "task": "squad_v2",
            "doc_to_text": partial(SQuAD2.doc_to_text, None),
            "doc_to_target": partial(SQuAD2.doc_to_target, None),
            "generation_kwargs": {"until": ["\n"]},
            "metric_list": [],
        }

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        if row.get("data") is not None:
            for article in row.get_list("data"):
                yield from self.parse_docs(row.wrap_nested(article))
        elif row.get("paragraphs") is not None:
            for paragraph in map(row.wrap_nested, row.get_list("paragraphs")):
                for question_row in map(row.wrap_nested, paragraph.get_list("qas")):
                    texts = [row.wrap_nested(answer).get_text("text") for answer in question_row.get_list("answers")]
                    yield _build_doc(row, paragraph, question_row, texts)
        else:
            yield _build_doc(row, row, row, row.wrap_nested(row.get("answers")).get_list("text"))

    def get_expected(self, task: ConfigurableTask, doc: Doc) -> str:
        return " / ".join(dict.fromkeys(doc["answers"]["text"])) or "unanswerable"

    def list_passages(self, question: Question) -> list[str]:
        return [question.doc["context"], question.doc["question"]]

    def score_question(self, question: Question) -> ItemScore:
        answer, references = get_reply(question).strip(), question.doc["answers"]["text"]
        exact, f1 = score_squad("" if not references and split_words(answer) in _ABSTENTIONS else answer, references)
        kind = "answerable" if references else "unanswerable"
        return ItemScore(f1, answer, {"exact_match": exact, "f1": f1, f"{kind}_exact_match": exact, f"{kind}_f1": f1})


def _build_doc(article: SourceRow, paragraph: SourceRow, question_row: SourceRow, answers: list[str]) -> Doc:
    texts = {"title": str(article.get("title") or ""), "context": paragraph.get_text("context")}
    return texts | {"question": question_row.get_text("question"), "answers": {"text": answers}}
