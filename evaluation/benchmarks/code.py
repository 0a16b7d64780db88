"""Programming problems, marked by running their unit tests."""

from collections.abc import Iterator

from lm_eval.api.task import ConfigurableTask

from evaluation.benchmarks.base import Doc, ItemScore, MetricSpec, Question
from evaluation.benchmarks.harness import Config, HarnessBenchmark, load_lm_eval_config, load_lm_eval_examples
from evaluation.scoring import programs
from evaluation.sources import SourceRow
from evaluation.statistics import estimate_pass_at_k


class _CodeBenchmark(HarnessBenchmark):
    metric_spec = MetricSpec("pass@1")
    lm_eval_name: str

    def prepare(self) -> list[Question]:
        programs.require_sandbox()
        return super().prepare()

    def build_config(self) -> Config:
        variant = "_instruct" * bool(self.settings.chat_template)
        config = load_lm_eval_config(f"{self.lm_eval_name}/{self.lm_eval_name}{variant}.yaml", functions=False)
        if not self._prompt_ends_in_code:
            config |= {"gen_prefix": None, "generation_kwargs": {"until": [], "max_gen_toks": 1024}}
        return config

    @property
    def _prompt_ends_in_code(self) -> bool:
        """Whether the prompt ends inside the code. An endpoint cannot be made to go on with a begun reply."""
        return not (self.settings.chat_template and self.model.remote)

    def get_expected(self, task: ConfigurableTask, doc: Doc) -> str:
        return doc["code"]

    def build_program(self, doc: Doc, code: str) -> str:
        raise NotImplementedError

    def score_batch(self, questions: list[Question]) -> list[ItemScore]:
        replies = [(question.doc, text) for question in questions for text in question.requests[0].resps]
        sources = [
            self.build_program(doc, programs.extract_code(text, opened=self._prompt_ends_in_code))
            for doc, text in replies
        ]
        outcomes, n = iter(programs.run_all(sources)), self.settings.samples
        item_scores = []
        for question in questions:
            texts, results = question.requests[0].resps, [next(outcomes) for _ in range(n)]
            passed = results.count(programs.PASSED)
            metrics = {f"pass@{k}": estimate_pass_at_k(n, passed, k) for k in sorted({1, 10, 100, n}) if k <= n}
            item_scores.append(
                ItemScore(passed / n, texts[0], metrics, {"outcomes": results, "other_samples": texts[1:]})
            )
        return item_scores


class HumanEval(_CodeBenchmark):
    lm_eval_name = "humaneval"
    hub = ("openai/openai_humaneval", None)
    columns = ("prompt",)

    def build_config(self) -> Config:
        """lm-eval's target is the tests, which would make poor examples."""
        return super().build_config() | {"doc_to_target": lambda doc: doc["code"], "target_delimiter": ""}

    def read_hub_rows(self, split: str) -> Iterator[SourceRow]:
        yield from super().read_hub_rows(split) if split == "test" else ()

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        texts = {name: row.get_text(name) for name in ("prompt", "test", "entry_point")}
        yield texts | {"code": str(row.get("canonical_solution") or "")}

    def format_question(self, task: ConfigurableTask, doc: Doc) -> str:
        return doc["prompt"]

    def build_program(self, doc: Doc, code: str) -> str:
        # The prompt is a whole function already, so the code may be its body or a new definition.
        return f"{doc['prompt']}{code}\n{doc['test']}\ncheck({doc['entry_point']})\n"


class Mbpp(_CodeBenchmark):
    lm_eval_name = "mbpp"
    hub = ("google-research-datasets/mbpp", "full")
    columns = ("text",)
    TEST_IDS = range(11, 511)

    def build_config(self) -> Config:
        return super().build_config() | {
            "fewshot_config": {"sampler": "first_n", "samples": load_lm_eval_examples("mbpp/utils.py")}
        }

    def read(self, *, examples: bool = False) -> list[Doc]:
        """The publisher keeps every split in one file, and the first problems are the prompt's examples."""
        docs = super().read(examples=examples)
        test = [doc for doc in docs if doc["task_id"] in self.TEST_IDS]
        if test and len(test) < len(docs):
            self.notes.append("Only the publisher's test split was used: tasks 11 to 510.")
        return test or docs

    def parse_docs(self, row: SourceRow) -> Iterator[Doc]:
        tests = row.get_list("test_list")
        if len(tests) < 3:
            row.reject("MBPP's prompt needs three tests")
        setup = row.get("test_setup_code") or "\n".join(row.get("test_imports") or ())
        texts = {"text": row.get_text("text", "prompt"), "code": str(row.get("code") or ""), "setup": setup}
        yield texts | {"task_id": row.get("task_id"), "test_list": tests}

    def format_question(self, task: ConfigurableTask, doc: Doc) -> str:
        return "\n".join([doc["text"], *doc["test_list"]])

    def list_passages(self, question: Question) -> list[str]:
        return [question.doc["text"], question.expected]

    def build_program(self, doc: Doc, code: str) -> str:
        return "\n".join([code, doc["setup"], *doc["test_list"]])
