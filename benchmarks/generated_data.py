"""A student tuned only on data generated from SQuAD paragraphs, scored on people's questions about them.

python -m benchmarks.generated_data SQUAD.json --teacher MODEL --student MODEL [--paragraphs 200] [--count 800]

Each paragraph is one file. Both students answer through retrieval, greedily, with the same system prompt.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.retrieval import import_directory, open_home, run_job

INSTRUCTION = "Answer with only the few words of the documents that answer the question."


def write_paragraphs(arguments: argparse.Namespace, directory: Path) -> list[tuple[str, list[str]]]:
    """Write a random sample of paragraphs, and return a sample of their answerable questions with the answers."""
    paragraphs = [
        (article["title"].replace("_", " "), paragraph)
        for article in json.loads(arguments.file.read_text())["data"]
        for paragraph in article["paragraphs"]
        if len(paragraph["context"]) <= arguments.max_characters
    ]
    generator, cases = random.Random(0), []
    directory.mkdir()
    for number, (title, paragraph) in enumerate(generator.sample(paragraphs, arguments.paragraphs)):
        (directory / f"{number}.md").write_text(f"# {title}\n\n{paragraph['context']}")
        cases += [(case["question"], [answer["text"] for answer in case["answers"]]) for case in paragraph["qas"]]
    answerable = [case for case in cases if case[1]]
    return generator.sample(answerable, min(arguments.questions, len(answerable)))


def score_model(name: str, collection: Any, cases: list[tuple[str, list[str]]]) -> np.ndarray:
    from evaluation.scoring.text import score_squad
    from inference.protocol import Generate, Sampling
    from webapp.catalog.actions import find_model
    from webapp.documents.retrieval import add_passages
    from webapp.runtime import engine

    spec, sampling = find_model(name).to_spec(), Sampling(temperature=0, max_tokens=32)
    prompts = ([{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": text}] for text, _ in cases)
    requests = (
        add_passages(Generate(model=spec, prompt=prompt, sampling=sampling), collection)[0] for prompt in prompts
    )
    replies = [completion.text for [completion] in engine.get_client().complete_many(requests)]
    for (question, answers), reply in list(zip(cases, replies, strict=True))[:8]:
        print(f"{name}: {question} -> {reply!r} (expected {answers[0]!r})")
    return np.array([100 * score_squad(reply, answers)[1] for reply, (_, answers) in zip(replies, cases, strict=True)])


def run_experiment(arguments: argparse.Namespace, directory: Path) -> None:
    from webapp.catalog.actions import register
    from webapp.datasets import versions
    from webapp.generation.actions import start_generation
    from webapp.generation.options import GenerateOptions
    from webapp.runtime import engine
    from webapp.tuning import actions as tuning

    cases = write_paragraphs(arguments, directory / "squad")
    collection = import_directory("squad", directory / "squad")
    for name in "teacher", "student":
        register(name, "causal", location=getattr(arguments, name), quantize="int8", info={"chat_template": True})
    options = GenerateOptions(
        name="generated",
        teacher="teacher",
        count=arguments.count,
        collection="squad",
        description=INSTRUCTION,
        system_prompt=INSTRUCTION,
        max_tokens=32,
    )
    result = run_job(start_generation(options))
    for record in list(versions.read(versions.find("generated")))[:50]:
        print(f"Generated: {record.prompt} -> {record.responses[0].text!r}")
    print({key: result[key] for key in ("records", "dropped", "tokens")}, flush=True)
    engine.get_client().release()

    settings = {
        "epochs": arguments.epochs,
        "batch_size": arguments.batch_size,
        "learning_rate": arguments.learning_rate,
    }
    [job] = tuning.start(tuning.build_recipe("sft", "tuned", "student", ["generated"], held_out=0.0, **settings))
    run_job(job)
    before, after = (score_model(name, collection, cases) for name in ("student", "tuned"))
    gains = after - before
    margin = 1.96 * gains.std(ddof=1) / len(gains) ** 0.5
    print(
        f"F1 on {len(cases)} questions: {before.mean():.1f} to {after.mean():.1f}, {gains.mean():+.1f} ± {margin:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--teacher", required=True, help="a hub name or a directory")
    parser.add_argument("--student", required=True)
    parser.add_argument("--paragraphs", type=int, default=200)
    parser.add_argument("--max-characters", type=int, default=1500, help="of a paragraph")
    parser.add_argument("--count", type=int, default=800, help="records to generate")
    parser.add_argument("--questions", type=int, default=500)
    parser.add_argument("--epochs", type=int)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--learning-rate", type=float)
    arguments = parser.parse_args()
    with open_home() as directory:
        run_experiment(arguments, directory)


if __name__ == "__main__":
    main()
