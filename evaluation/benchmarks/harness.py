"""Exams whose prompts lm-eval builds."""

import ast
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from lm_eval import utils
from lm_eval.api.task import ConfigurableTask
from lm_eval.tasks._yaml_loader import load_yaml

from evaluation import sources, tasks
from evaluation.benchmarks.base import Benchmark, Doc, ItemScore, Question
from evaluation.model import TruncatedText, Unanswered
from evaluation.sources import SourceRow
from inference.errors import Refused
from inference.messages import prepend_system_prompt

LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.95}  # for pass@k, as in the HumanEval paper
Config = dict[str, Any]
Part = tuple[str, ConfigurableTask]  # a subject, and its task

logging.getLogger("lm_eval").setLevel(logging.ERROR)
# lm-eval compiles a template anew for every example of every prompt, which takes minutes on MMLU.
utils.env.from_string = lru_cache(maxsize=256)(utils.env.from_string)


def load_lm_eval_config(path: str, *, functions: bool = True) -> Config:
    """One of lm-eval's task files. Without `functions`, its Python is not imported and its own scoring is dropped."""
    config = load_yaml(tasks.get_lm_eval_directory() / path, resolve_func=functions)
    dropped = ("process_docs", "process_results", "filter_list", "fewshot_config")
    return config if functions else {k: v for k, v in config.items() if k not in dropped} | {"metric_list": []}


def load_lm_eval_examples(path: str) -> list[Doc]:
    """A task's fixed examples, read without running its module, which would fetch code from the hub."""
    module = ast.parse((tasks.get_lm_eval_directory() / path).read_text(encoding="utf-8"))
    function = next(node for node in module.body if getattr(node, "name", "") == "list_fewshot_samples")
    return ast.literal_eval(function.body[-1].value)  # type: ignore[attr-defined]


class _Docs(list[Doc]):
    """As much of a `datasets.Dataset` as lm-eval needs."""

    @property
    def features(self) -> Doc:
        return self[0]


class HarnessBenchmark(Benchmark):
    """A subclass gives `parts`, or for a task in one part, `config`, `hub` and `docs`."""

    hub: tuple[str, str | None]  # the dataset's name and configuration
    scored_split: tuple[str, ...] = ("test",)
    example_split = "train"
    columns: tuple[str, ...] = ("question",)  # by which a table's heading is found
    truncates_long_prompts = True  # For likelihoods, as lm-eval does. Otherwise such an item has no answer.

    def build_config(self) -> Config:
        raise NotImplementedError

    def parse_docs(self, row: SourceRow) -> Iterable[Doc]:
        """What a row of the publisher's file, or of the hub's copy, holds."""
        raise NotImplementedError

    def iter_parts(self) -> Iterator[Part]:
        config = self.build_config()
        shot_count = config.get("num_fewshot") if self.settings.shots is None else self.settings.shots
        examples = self.read(examples=True) if shot_count and "samples" not in config.get("fewshot_config", {}) else []
        if docs := self.read():
            yield "", self.build_task(config, docs, examples)

    def read(self, *, examples: bool = False) -> list[Doc]:
        return [doc for row in self.read_rows(examples) for doc in self.parse_docs(row)]

    def read_rows(self, examples: bool) -> Iterable[SourceRow]:
        if self.setup.files:
            files = sources.split_files(self.setup.files, self.scored_split, self.example_split)[examples]
            return self.read_file_rows(files)
        return self.read_hub_rows(self.example_split if examples else self.scored_split[0])

    def read_file_rows(self, files: Sequence[sources.DataFile]) -> Iterable[SourceRow]:
        return sources.read_file_rows(files, self.columns)

    def read_hub_rows(self, split: str) -> Iterable[SourceRow]:
        return sources.read_hub_rows(*self.hub, split)

    def build_task(self, config: Config, docs: list[Doc], examples: Sequence[Doc] = ()) -> ConfigurableTask:
        """lm-eval's task on these items. With no examples of its own, it shows the first other items."""
        splits = {"test": _Docs(docs), "examples": _Docs(examples)}
        config = config | {"custom_dataset": lambda **_: splits, "test_split": "test", "fewshot_split": "examples"}
        if "samples" in config.get("fewshot_config", {}):
            config["fewshot_split"] = None
        elif not examples:
            config |= {"fewshot_split": "test", "fewshot_config": {"sampler": "first_n"}, "num_fewshot": 0}
        return ConfigurableTask(config=config)

    def prepare(self) -> list[Question]:
        parts = list(self.iter_parts())
        docs = [list(task.eval_docs) for _, task in parts]
        question_iterators = [
            self._iter_questions(*part, part_docs) for part, part_docs in zip(parts, docs, strict=True)
        ]
        questions = [next(question_iterators[part]) for part in self.plan_order(list(map(len, docs)))]
        kinds = {request.request_type for question in questions for request in question.requests}
        if kinds - {"generate_until"}:
            tasks.require_likelihoods(
                self.model.spec.name, self.model.spec.kind, tasks.find_task(self.settings.task).label
            )
        return questions

    def plan_order(self, sizes: list[int]) -> list[int]:
        """Which part each question comes from. A limit is shared evenly between the parts."""
        turns = [part for turn in range(max(sizes, default=0)) for part, size in enumerate(sizes) if turn < size]
        return sorted(turns[: self.settings.limit])

    def _iter_questions(self, subject: str, task: ConfigurableTask, docs: list[Doc]) -> Iterator[Question]:
        """All of the part goes into the data hash at once, but a prompt is built only when it is taken."""
        keys = [self.make_key([subject, doc]) for doc in docs]
        shots = self._configure_few_shot(task, subject)

        def build_question(key: str, doc: Doc) -> Question:
            text, expected = self.format_question(task, doc), self.get_expected(task, doc)
            question = Question(key, text, expected, [], doc, str(doc.get("subject") or subject), task)
            question.passages, question.requests = self.list_passages(question), self._build_requests(task, doc, shots)
            return question

        return map(build_question, keys, docs)

    def _configure_few_shot(self, task: ConfigurableTask, subject: str) -> int:
        shots = (task.config.num_fewshot or 0) if self.settings.shots is None else self.settings.shots
        self.shots = max(self.shots, shots)
        if not shots:
            return 0
        pool = task.sampler.df if hasattr(task, "sampler") else []
        from_test = task.fewshot_cfg.split == task.config.test_split and task.config.test_split is not None
        if shots > len(pool) - from_test:
            have = f"{subject or 'this task'} has only {max(len(pool) - from_test, 0)}"
            raise Refused(f"{shots} examples were asked for, and {have}.")
        if from_test and not any("other items" in note for note in self.notes):
            self.notes.append("The data has no separate examples, so each item was shown other items as examples.")
        self.make_key(["examples", pool])
        if self.settings.choices_only:
            task.sampler.replace_df([self.hide_question(doc) for doc in pool])
        task.set_fewshot_seed(self.settings.seed)
        return shots

    def _build_requests(self, task: ConfigurableTask, doc: Doc, shots: int) -> list[Any]:
        doc = self.hide_question(doc) if self.settings.choices_only else doc
        chat = bool(self.settings.chat_template)
        template = {"apply_chat_template": chat, "chat_template": self.model.apply_chat_template if chat else None}
        context = task.fewshot_context(
            doc, shots, fewshot_as_multiturn=chat, gen_prefix=task.doc_to_prefix(doc), **template
        )
        # The task's instruction is a system message, which must not displace the model's own.
        if chat and (history := prepend_system_prompt(doc.get("history", []), self.model.spec.system_prompt)):
            if task.multiple_input:  # one conversation for each choice
                context = [_insert_history(choice_context, history) for choice_context in context]
            else:
                context = _insert_history(context, history)
        repeats = max(task.config.repeats, self.settings.samples)
        constructed = task.construct_requests(doc=doc, ctx=context, metadata=(task.config.task, 0, repeats), **template)
        requests = constructed if isinstance(constructed, list) else [constructed]
        for request in requests:
            if request.request_type == "generate_until":
                request.args[1].update(
                    {name: doc[name] for name in ("tools", "response_format") if chat and name in doc}
                )
                request.args[1].update(SAMPLING if self.settings.samples > 1 else {})
                if self.settings.max_tokens:
                    request.args[1].update(max_gen_toks=self.settings.max_tokens, reasoning_tokens=0)
        return requests

    def hide_question(self, doc: Doc) -> Doc:
        """The item with its choices only."""
        return doc | {"question": ""}

    def format_question(self, task: ConfigurableTask, doc: Doc) -> str:
        """The question as a page shows it."""
        text = task.doc_to_text(doc)
        return text.removesuffix("Answer:").strip() if isinstance(text, str) else " / ".join(task.doc_to_choice(doc))

    def get_expected(self, task: ConfigurableTask, doc: Doc) -> str:
        if task.OUTPUT_TYPE == "multiple_choice":
            return task.doc_to_choice(doc)[_get_gold_index(task, doc)]
        return str(task.doc_to_target(doc))

    def list_passages(self, question: Question) -> list[str]:
        question_text = str(question.doc.get("question", question.text))
        return [question_text, question.text, question.expected, f"{question_text} {question.expected}"]

    def evaluate(self, questions: list[Question]) -> list[ItemScore]:
        overflows = {question.key: self._find_overflow(question) for question in questions}
        refusals: dict[str, Refused | None] = {} if self.truncates_long_prompts else dict(overflows)
        runnable = [question for question in questions if not refusals.get(question.key)]
        self._run_requests(runnable)
        refusals |= {question.key: _find_refusal(question) for question in runnable}
        scored = iter(self.score_batch([question for question in questions if not refusals[question.key]]))
        item_scores = [
            ItemScore.from_refusal(refusal) if (refusal := refusals[question.key]) else next(scored)
            for question in questions
        ]
        for question, item_score in zip(questions, item_scores, strict=True):
            if any(isinstance(answer, TruncatedText) for answer in question.requests[0].resps):
                item_score.details["cut_off"] = True
            if overflows[question.key] and self.truncates_long_prompts:
                item_score.details["prompt_cut"] = True
        return item_scores

    def _find_overflow(self, question: Question) -> Refused | None:
        """Generation refuses a prompt that is too long by itself."""
        scored = [request.args for request in question.requests if request.request_type == "loglikelihood"]
        return self.model.find_overflow(*max(scored, key=lambda args: len(str(args)))) if scored else None

    def _run_requests(self, questions: list[Question]) -> None:
        groups = defaultdict(list)
        for question in questions:
            for request in question.requests:
                groups[request.request_type, request.repeats].append(request)
        for (kind, repeats), requests in groups.items():
            if kind == "generate_until" and repeats > 1:
                replies = self.model.generate([request.args for request in requests], repeats)
            else:
                replies = [[reply] for reply in getattr(self.model, kind)(requests)]
            for request, reply in zip(requests, replies, strict=True):
                request.resps = reply

    def score_batch(self, questions: list[Question]) -> list[ItemScore]:
        return [self.score_question(question) for question in questions]

    def score_question(self, question: Question) -> ItemScore:
        """By the likeliest choice."""
        task, doc = question.task, question.doc
        choices = task.doc_to_choice(doc)
        likelihoods = [request.resps[0][0] for request in question.requests[: len(choices)]]
        predicted, gold = likelihoods.index(max(likelihoods)), _get_gold_index(task, doc)
        details = {"loglikelihoods": likelihoods, "predicted": predicted, "gold": gold}
        return ItemScore(predicted == gold, choices[predicted], details=details)


def get_reply(question: Question) -> str:
    return question.requests[0].resps[0]


def _find_refusal(question: Question) -> Refused | None:
    answers = (answer for request in question.requests for answer in request.resps)
    return next((answer.refusal for answer in answers if isinstance(answer, Unanswered)), None)


def compute_lm_eval_results(question: Question) -> dict[str, Any]:
    """lm-eval's own results for an item. Those of a named filter are called "metric,filter", as it prints them."""
    task = question.task
    results: dict[str, Any] = {}
    task._instances = question.requests
    task.apply_filters()
    for name in question.requests[0].filtered_resps:
        values = task.process_results(question.doc, [request.filtered_resps[name] for request in question.requests])
        results |= {metric if name == "none" else f"{metric},{name}": value for metric, value in values.items()}
    return results


def _get_gold_index(task: ConfigurableTask, doc: Doc) -> int:
    gold = task.doc_to_text(doc) if task.multiple_input else task.doc_to_target(doc)
    gold = gold[0] if isinstance(gold, list) else gold
    choices = task.doc_to_choice(doc)
    if gold in choices:
        return choices.index(gold)
    if not isinstance(gold, int) or not 0 <= gold < len(choices):
        raise Refused(f"An item of {task.config.task} has the answer {gold!r}, which is none of its choices.")
    return gold


def _insert_history(messages: list[Any], history: list[Any]) -> list[Any]:
    """The item's earlier turns go after the examples, and its system prompt joins the task's."""
    last_user_index = max(position for position, turn in enumerate(messages) if turn["role"] == "user")
    turns = [*messages[:last_user_index], *history, *messages[last_user_index:]]
    system = "\n\n".join(turn["content"].strip() for turn in turns if turn["role"] == "system")
    return [{"role": "system", "content": system}] * bool(system) + [t for t in turns if t["role"] != "system"]
