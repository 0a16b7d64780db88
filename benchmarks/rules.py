"""How well Improve teaches a model a team's rules.

    python -m benchmarks.rules DIRECTORY --banking banking77_train.csv --general FILE --rule-sets content tone
    python -m benchmarks.rules DIRECTORY ... --judge HuggingFaceTB/SmolLM2-1.7B-Instruct --set rule_rounds=0

Each rule set of `rule_sets` is a rubric. Improve's stages run on Banking77's customer messages, and the model then
answers unseen ones as it is served, with no rules in its prompt. A checker that training never sees scores the replies.
Code decides which rules apply, unless `--judge` names a model. `--set` overrides fields of `ImproveConfig`, for
ablations. Demonstrations and warm starts are cached in DIRECTORY by the settings that they depend on.

Beside the pass rate: `unprompted` is the share of replies with content that only another prompt's rule requires,
`distinct` the share of different replies, `top phrase` the share with the commonest 5-gram that no rule requires, and
`on topic` the share that a sentence encoder puts nearer to their own prompt than to nine in ten of the other prompts.
"""

import argparse
import csv
import hashlib
import json
import random
import re
import secrets
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from benchmarks.judges import FileCache
from benchmarks.learning_data import MODEL, make_spec, read_prompts
from benchmarks.rule_sets import RULE_SETS, RuleSet, has_match
from evaluation.judge import Judge
from evaluation.model import EvaluatedModel
from evaluation.rubrics.scoring import RubricScorer
from inference.client import Client
from inference.encoder.queries import Embed
from inference.messages import Message, format_answer
from inference.protocol import Generate, ModelSource, ModelSpec, Sampling
from inference.server import create_app
from tests.support.servers import serve_app
from training.config.estimate import MemoryPlan
from training.config.settings import Settings
from training.config.task import Event, Finished, Note, TrainingTask
from training.improve.config import WARM_START_CLASS, ImproveConfig
from training.improve.session import run_improve
from training.records import Record, compute_split_point, from_json, to_json
from training.rewards import Condition
from training.run import session
from webapp.datasets.curation.expressions import RecordFilter
from webapp.tuning.improve.demonstrations import DemonstrationWriter, count_sources
from webapp.tuning.improve.rules import RuleReward, describe_rubric
from webapp.tuning.improve.selection import select_clear_prompts
from webapp.tuning.improve.teacher import Teacher

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TOKENS = 96
DEMONSTRATION_SETTINGS = (
    "demonstration",
    "edit",
    "tailor",
    "leading",
    "max_prompts",
    "max_judged",
    "min_cond",
    "off_topic",
)
PLAN = MemoryPlan(micro_tokens=1024)


def load_prompts(rule_set: RuleSet, options: argparse.Namespace, count: int) -> list[Record]:
    """Return `count` prompts. A longer list begins with the shorter one."""
    generator = random.Random(options.seed)
    with options.banking.open(newline="") as file:
        banking = sorted({row["text"].strip() for row in csv.DictReader(file)})
    generator.shuffle(banking)
    oversampled = [text for text in banking if rule_set.oversampled and has_match(rule_set.oversampled, text)]
    banking = [text for text in banking if text not in oversampled]
    general = read_prompts(options.general) if rule_set.general_share else []
    records = []
    for _ in range(count):
        draw = generator.random()
        source = general if draw < rule_set.general_share else oversampled if draw < 0.25 else banking
        meta = {"topic": "general" if source is general else "banking"}
        context = [Message(role="user", content=(source or banking).pop())]
        records.append(Record(context, meta=meta, tools=rule_set.tools))
    return records


def measure_replies(rule_set: RuleSet, prompts: list[Record], replies: list[Message]) -> dict[str, float]:
    results = [rule_set.checker(record, reply) for record, reply in zip(prompts, replies, strict=True)]
    texts = [format_answer(reply).lower() for reply in replies]
    ngram_counts: Counter[tuple[str, ...]] = Counter()
    for reply in replies:
        words = re.findall(r"[\w']+", reply["content"].lower())
        ngrams = {tuple(words[start : start + 5]) for start in range(len(words) - 4)}
        required_words = set(" ".join(rule_set.phrases.values()).split())
        ngram_counts.update(ngram for ngram in ngrams if len(required_words.intersection(ngram)) < 3)
    unprompted = [
        any(rule not in result and has_match(pattern, text) for rule, pattern in rule_set.phrases.items())
        for result, text in zip(results, texts, strict=True)
    ]
    rules = sorted({rule for result in results for rule in result})
    return {
        "passed": fmean(all(result.values()) for result in results),
        **{rule: fmean(result[rule] for result in results if rule in result) for rule in rules},
        "unprompted": fmean(unprompted),
        "distinct": len(set(texts)) / len(texts),
        "top phrase": max(ngram_counts.values(), default=0) / len(texts),
    }


def measure_on_topic(client: Client, prompts: list[Record], replies: list[Message]) -> float:
    encoder = ModelSpec(name="encoder", kind="encoder", source=ModelSource(location=ENCODER))
    prompt_vectors, reply_vectors = (
        np.array(client.query(Embed(model=encoder, texts=texts, max_tokens=128)).vectors)
        for texts in ([record.prompt for record in prompts], [format_answer(reply) or "." for reply in replies])
    )
    similarities = reply_vectors @ prompt_vectors.T
    return float(((similarities > similarities.diagonal()[:, None]).mean(1) <= 0.1).mean())


@dataclass
class Experiment:
    name: str
    options: argparse.Namespace
    config: ImproveConfig
    client: Client

    def __post_init__(self) -> None:
        options, self.rule_set = self.options, RULE_SETS[self.name]
        prompt_count = self.config.get_max_prompts(bool(options.judge))
        prompts = load_prompts(self.rule_set, options, options.test_prompts + prompt_count)
        self.test_prompts = prompts[: options.test_prompts]
        self.prompts = sorted(prompts[options.test_prompts :], key=compute_split_point)
        self.rubric = self.rule_set.build_rubric(bool(options.judge))
        cache = FileCache(options.directory / "judgments.json")
        judge = Judge(EvaluatedModel(self.client, make_spec(options.judge)), cache=cache) if options.judge else None
        scorer = RubricScorer(self.rubric, judge, lambda expression: RecordFilter(expression, ["topic"]))
        self.reward = RuleReward(scorer, seed=options.seed, config=self.config)
        started = time.perf_counter()
        self.prompts = select_clear_prompts(scorer, self.prompts, self.config.min_condition_certainty, lambda _: None)
        print(f"  {len(self.prompts)} prompts selected in {time.perf_counter() - started:.0f} s", flush=True)
        self.settings = Settings.from_defaults("improve", seed=options.seed)

    def run(self) -> None:
        options, parent = self.options, make_spec(self.options.model)
        if "parent" in options.evaluate:
            self.evaluate("parent", parent)
        if "teacher" in options.evaluate:
            rules = describe_rubric(self.rule_set.build_rubric(is_judged=True))
            self.evaluate("teacher with the rules", make_spec(options.teacher, system_prompt=rules))
        model = parent
        if self.config.demonstration_count:
            model = make_spec(options.model, self.train_warm_start(parent, self.load_demonstrations()))
            if "warm-start" in options.evaluate:
                self.evaluate("warm start", model)
        if self.config.rule_rounds:
            directory = self.locate("rounds", "")
            task = TrainingTask(self.config.to_rule_settings(self.settings), PLAN, directory, model, reward=self.reward)
            task = replace(task, conditions=self.list_conditions())
            adapter = follow_events("on-policy rounds", run_improve(task, self.prompts, self.config)).directory
            if adapter or "warm-start" not in options.evaluate:
                self.evaluate("improved", make_spec(options.model, adapter) if adapter else model)

    def list_conditions(self) -> list[Condition]:
        return self.reward.list_conditions(self.prompts) if self.config.train_decisions else []

    def locate(self, stage: str, *setting_prefixes: str) -> Path:
        """Return the cache directory of a stage that depends on the config's fields with these prefixes."""
        options = self.options
        settings = {name: value for name, value in asdict(self.config).items() if name.startswith(setting_prefixes)}
        key = repr([options.model, options.teacher, options.judge, options.seed, options.test_prompts, settings])
        directory = options.directory / f"{self.name}-{stage}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
        directory.mkdir(parents=True, exist_ok=True)
        return directory

    def load_demonstrations(self) -> list[Record]:
        path = self.locate("demonstrations", *DEMONSTRATION_SETTINGS) / "data.json"
        if not path.exists():
            started, teacher = time.perf_counter(), Teacher(self.client, make_spec(self.options.teacher))
            records = DemonstrationWriter(self.reward, teacher, self.config).write(self.prompts, lambda _: None)
            path.write_text(json.dumps([self.reward.insertions, list(map(to_json, records))], indent=1))
            cost = f"{teacher.token_count:,} teacher tokens, {time.perf_counter() - started:.0f} s"
            print(f"  demonstrations: {count_sources(records)}, {cost}", flush=True)
        self.reward.insertions, stored = json.loads(path.read_text())
        return list(map(from_json, stored))

    def train_warm_start(self, parent: ModelSpec, demonstrations: list[Record]) -> Path:
        directory = self.locate("warm-start", *DEMONSTRATION_SETTINGS, "warm_start", "train")
        if not (directory / "model").exists():
            task = TrainingTask(self.config.to_warm_start_settings(self.settings), PLAN, directory, parent)
            task = replace(task, conditions=self.list_conditions(), implementation=WARM_START_CLASS)
            follow_events("warm start", session.train(task, demonstrations))
        return directory / "model"

    def evaluate(self, label: str, spec: ModelSpec) -> None:
        prompts = self.test_prompts[: self.options.teacher_prompts] if spec.system_prompt else self.test_prompts
        requests = [
            Generate(model=spec, prompt=r.context, tools=r.tools, sampling=Sampling(max_tokens=MAX_TOKENS, seed=index))
            for index, r in enumerate(prompts)
        ]
        replies = [completion.message for [completion] in self.client.complete_many(requests)]
        shares = measure_replies(self.rule_set, prompts, replies)
        shares["on topic"] = measure_on_topic(self.client, prompts, replies)
        figures = ", ".join(f"{name} {value:.0%}" for name, value in shares.items())
        print(f"{self.name}, {label}, {len(prompts)} prompts: {figures}", flush=True)
        lines = [
            f"{record.prompt!r} -> {format_answer(reply)!r}\n" for record, reply in zip(prompts, replies, strict=True)
        ]
        (self.locate("replies", "") / f"{label}.txt").write_text("".join(lines))


def follow_events(stage: str, events: Iterator[Event]) -> Finished:
    started = time.perf_counter()
    for event in events:
        if isinstance(event, Note):
            print("  ", event.text, flush=True)
    assert isinstance(event, Finished)
    print(f"  {stage}: {time.perf_counter() - started:.0f} s", flush=True)
    return event


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--banking", type=Path, required=True, help="a CSV file of Banking77")
    parser.add_argument("--general", type=Path, nargs="+", default=[], help="dataset files with other prompts")
    parser.add_argument("--rule-sets", nargs="+", choices=RULE_SETS, default=list(RULE_SETS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--teacher", default=TEACHER)
    parser.add_argument("--judge", default="", help="the model that decides which rules apply")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE")
    stages = ["parent", "teacher", "warm-start"]
    parser.add_argument("--evaluate", nargs="*", choices=stages, default=stages, help="beside the final model")
    parser.add_argument("--test-prompts", type=int, default=200)
    parser.add_argument("--teacher-prompts", type=int, default=200, help="of the test prompts, for the teacher")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    overrides: dict[str, Any] = {name: json.loads(value) for name, value in (item.split("=") for item in options.set)}
    secret = secrets.token_hex()
    with serve_app(create_app(secret, 2**33)) as url:
        client = Client([url], secret)
        for name in options.rule_sets:
            Experiment(name, options, replace(ImproveConfig(), **overrides), client).run()


if __name__ == "__main__":
    main()
