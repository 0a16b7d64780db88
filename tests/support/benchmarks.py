"""Small files in each publisher's schema, and a way to run an exam on them."""

import csv
import json

from evaluation import sources, tasks
from evaluation.adapter import HarnessModel
from evaluation.benchmarks.base import BenchmarkSetup, load_benchmark
from evaluation.summary import summarize
from inference.client import Client
from webapp.evals.data import UploadedTable

PLANETS = [
    ["Which planet is red?", "Mars", "Venus", "Saturn", "Neptune", "A"],
    ['Which has rings, "wide" ones?', "Mercury", "Saturn, of course", "Venus", "Mars", "B"],
    ["Which is nearest the Sun? ", "Earth", "Mars", "Mercury", "None", "C"],
]
MOONS = [
    ["Which has two moons?", "Venus", "Earth", "Mercury", "Mars", "D"],
    ["Which has one?", "1", "2", "3", "4", "A"],
]
BONES = [["Which is the longest bone?", "Ulna", "Femur", "Tibia", "Rib", "B"], ["Ribs in pairs?", *"1234", "D"]]
COMMONSENSE = {
    "answerKey": "B",
    "question": {
        "stem": "Where is bread baked?",
        "choices": [
            {"label": label, "text": text}
            for label, text in zip("ABCDE", ["sea", "oven", "sky", "bed", "car"], strict=True)
        ],
    },
}
WINOGRANDE = {"sentence": "The box held the cup as the _ was small.", "option1": "box", "option2": "cup", "answer": "2"}


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def write_mmlu(directory):
    write_table(directory / "test/astronomy_test.csv", PLANETS)
    write_table(directory / "dev/astronomy_dev.csv", MOONS)
    write_table(directory / "test/anatomy_test.csv", BONES)
    write_table(directory / "dev/anatomy_dev.csv", MOONS)
    return directory


def make_endpoint_model(mock, text, name="mock", **script):
    mock.set_script(name, text=text, **script)
    return HarnessModel(Client([], ""), mock.to_spec(name))


def make_answer_script(answers):
    """For a mock: the answer whose question comes last in the prompt."""

    def choose_answer(body):
        prompt = body["messages"][-1]["content"] if "messages" in body else body["prompt"]
        return answers[max(answers, key=prompt.rfind)]

    return choose_answer


def make_judge_script(rule):
    """For a mock: a verdict from the material that the judge is shown."""

    def write_verdict(body):
        text = body["messages"][-1]["content"]
        return f"Thinking.\nVerdict: {rule(json.loads(text[text.index('{') : text.rindex('}') + 1]))}"

    return write_verdict


def build_benchmark(model, task, path=None, *, records=None, judge=None, opponent=None, **options):
    settings = tasks.validate_settings(
        tasks.BenchmarkSettings(task, **options), model.spec.name, model.spec.kind, model.has_template
    )
    files = (
        [UploadedTable(name, file) for name, file in sorted(sources.collect_files(tasks.find_task(task), path).items())]
        if path
        else []
    )
    return load_benchmark(BenchmarkSetup(settings, model, files, records, judge, opponent))


def run_benchmark(*arguments, **options):
    """The summary, with the items."""
    benchmark = build_benchmark(*arguments, **options)
    items = [item for batch in benchmark.iter_batches() for item in batch]
    return summarize(benchmark, items) | {"items": items, "scores": [item["score"] for item in items]}
