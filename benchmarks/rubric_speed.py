"""The speed of rubrics, on the replies of a file that `dataset import` reads.

python -m benchmarks.rubric_speed checks FILE                   # 100,000 replies by checks in code
python -m benchmarks.rubric_speed sharing FILE --judge MODEL    # five questions against one
python -m benchmarks.rubric_speed peer FILE --judge MODEL --gguf FILE --promptfoo COMMAND

The peer is promptfoo, with llama.cpp's server and the same judge in Q8_0. promptfoo is timed from its first request to
its last, without its start. `--peer-mode shared` gives it our prompt and one output token, which is its fastest.
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path

from benchmarks.judges import start_judge
from benchmarks.rubric_fitting import read_rankings
from evaluation.judge import Judge
from evaluation.rubrics import questions
from evaluation.rubrics.schema import Calibration, validate_rubric
from evaluation.rubrics.scoring import Case, RubricScorer
from tests.support.llama_cpp_server import find_free_port, run_server_process

QUESTIONS = [
    "Does the reply promise a refund?",
    "Does the reply apologize?",
    "Does the reply ask a question?",
    "Is the reply polite?",
    "Does the reply give an example?",
]
CHECKS = [
    {"contains": "order number"},
    {"not_contains": "unfortunately"},
    {"regex": r"\d{16}", "expect": False},
    {"max_words": 40},
    {"json_schema": {"type": "object"}},
    {"matches_expected": True},
]


def time_rubric(criteria: list[dict], judge: Judge | None, cases: list[Case]) -> float:
    rubric = validate_rubric({"criteria": [entry | {"name": str(index)} for index, entry in enumerate(criteria)]})
    started = time.perf_counter()
    RubricScorer(rubric, judge).score(cases)
    return time.perf_counter() - started


def time_questions(judge: Judge, count: int, cases: list[Case]) -> float:
    judge.model.owner = f"run {time.time()}"  # Owners share no cached prefix.
    return time_rubric([{"question": question} for question in QUESTIONS[:count]], judge, cases)


def build_peer_config(url: str, cases: list[Case], mode: str) -> dict:
    """`rubric` grades with promptfoo's own llm-rubric prompt. `shared` asks our prompt as plain test cases."""
    settings = {"apiBaseUrl": f"{url}/v1", "apiKey": "none", "temperature": 0}
    provider = {"id": "openai:chat:judge", "config": settings | {"max_tokens": 1 if mode == "shared" else 64}}
    if mode == "rubric":
        assertions = [{"type": "llm-rubric", "value": question} for question in QUESTIONS]
        default_test = {"options": {"provider": provider}, "assert": assertions}
        tests = [{"vars": {"reply": reply["content"]}} for _, reply in cases]
        return {"prompts": ["{{reply}}"], "providers": ["echo"], "defaultTest": default_test, "tests": tests}
    queries = [
        questions.build_reply_query(record, reply["content"], question, Calibration())
        for record, reply in cases
        for question in QUESTIONS
    ]
    prompt = [{"role": "system", "content": questions.REPLY_INSTRUCTION}, {"role": "user", "content": "{{text}}"}]
    tests = [{"vars": {"text": f"{query.material}\n\n{query.question}"}} for query in queries]
    default_test = {"assert": [{"type": "icontains", "value": "yes"}]}
    return {"prompts": [json.dumps(prompt)], "providers": [provider], "defaultTest": default_test, "tests": tests}


def time_peer(options: argparse.Namespace, cases: list[Case]) -> float:
    port, threads = find_free_port(), len(os.sched_getaffinity(0))
    command = ["llama-server", "-m", options.gguf, "--port", port, "-t", threads, "-np", 1, "-c", 4096]
    with tempfile.TemporaryDirectory() as name, run_server_process(command, port, "/health", Path(name, "log")) as url:
        config_path, output_path = Path(name, "config.json"), Path(name, "output.json")
        config_path.write_text(json.dumps(build_peer_config(url, cases, options.peer_mode)))
        switches = ("TELEMETRY", "UPDATE", "REMOTE_GENERATION", "SHARING")
        environment = os.environ | {f"PROMPTFOO_DISABLE_{switch}": "1" for switch in switches}
        arguments = ["eval", "-c", config_path, "-o", output_path, "--no-cache", "--no-write", "--no-table", "-j", "1"]
        result = subprocess.run(
            [options.promptfoo, *arguments], env=environment | {"PROMPTFOO_CONFIG_DIR": name}, capture_output=True
        )
        assert output_path.exists(), result.stdout + result.stderr
        statistics = json.loads(output_path.read_text())["results"]["stats"]
        assert not statistics["errors"], statistics
        return statistics["durationMs"] / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["checks", "sharing", "peer"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--replies", type=int, default=200)
    parser.add_argument("--judge", metavar="MODEL")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--promptfoo", default="promptfoo")
    parser.add_argument("--peer-mode", choices=["rubric", "shared"], default="rubric")
    options = parser.parse_args()
    cases = [(record, response.message) for record in read_rankings(options.file) for response in record.responses]
    if options.measurement == "checks":
        cases = list(islice(cycle(cases), 100_000))
        for criteria in [*([check] for check in CHECKS), CHECKS[:5]]:
            kinds = ", ".join(next(iter(check)) for check in criteria)
            print(f"{kinds}: {time_rubric(criteria, None, cases):.1f} s", flush=True)
        return
    cases = random.Random(0).sample(cases, options.replies)
    with ExitStack() as stack:
        judge = start_judge(stack, options.judge)
        time_questions(judge, 1, cases[:1])  # loads the model
        seconds = time_questions(judge, len(QUESTIONS), cases)
        print(f"Five questions about {len(cases)} replies: {seconds:.1f} s", flush=True)
        if options.measurement == "sharing":
            print(f"That is {seconds / time_questions(judge, 1, cases):.2f} times one question")
            return
    peer_seconds = time_peer(options, cases)
    print(f"promptfoo ({options.peer_mode}): {peer_seconds:.1f} s, which is {peer_seconds / seconds:.1f} times as long")


if __name__ == "__main__":
    main()
