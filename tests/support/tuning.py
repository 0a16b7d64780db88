"""Small records whose pattern a tiny model can learn, and ways to train on them."""

import random
import tempfile
from pathlib import Path

import pytest

from inference.protocol import ModelSource, ModelSpec
from training.config.estimate import MemoryPlan
from training.config.settings import Settings
from training.config.task import Finished, TrainingTask
from training.records import Record, Response

ANIMALS = ("cat", "dog", "owl", "fox", "bee", "elk", "ant", "hen", "pig", "ram")
VERBS = ("naps", "runs", "eats", "hides", "sings", "digs", "waits", "jumps")


def make_prompt(text):
    return [{"role": "user", "content": text}]


def make_sentences(count, seed=0):
    """(a prompt, a sentence that answers it)"""
    generator = random.Random(seed)
    animals = [generator.choice(ANIMALS) for _ in range(count)]
    return [(f"{animal} {i}?", f"the {animal} {generator.choice(VERBS)}") for i, animal in enumerate(animals)]


def make_instructions(count=40):
    """The answers end in either way, so a model that learns them has no preference."""
    return [
        Record(make_prompt(prompt), [Response(answer + ".!"[i % 2])])
        for i, (prompt, answer) in enumerate(make_sentences(count))
    ]


def make_preferences(count=40):
    """An exclamation is better than a full stop."""
    return [Record(make_prompt(p), [Response(f"{a}.", 1), Response(f"{a}!", 0)]) for p, a in make_sentences(count)]


def make_unpaired_labels(count=40):
    """Two of three answers are liked, and those end with an exclamation."""
    return [
        Record(make_prompt(p), [Response(a + ".!!"[i % 3], bad=i % 3 == 0)])
        for i, (p, a) in enumerate(make_sentences(count))
    ]


def make_classified_texts(count=40):
    """Texts in the tiny encoder's vocabulary, in each of which one word gives the label away."""
    generator = random.Random(0)
    records = []
    for index in range(count):
        keyword = ("cat", "dog", "river")[index % 3]
        words = generator.choices(("the", "a", "sat", "on", "mat"), k=generator.randint(3, 6))
        words.insert(generator.randrange(len(words)), keyword)
        records.append(Record(make_prompt(" ".join(words)), [Response(f"about_{keyword}s")]))
    return records


def score_exclamation(cases):
    """A reward."""
    return [float(reply["content"].endswith("!")) for _, reply in cases]


def make_texts(count=40):
    return [
        Record([], [Response(f"{i}: {answer}. {answer}! {answer}")])
        for i, (_, answer) in enumerate(make_sentences(count))
    ]


def make_spec(directory, adapter=None, kind="causal"):
    adapter = ModelSource(location=str(adapter)) if adapter else None
    return ModelSpec(
        name="model", kind=kind, source=ModelSource(location=str(directory)), adapter=adapter, dtype="float32"
    )


def make_task(
    method,
    model,
    directory,
    *,
    plan=None,
    guide=None,
    resume=None,
    reward=None,
    checkpoint_seconds=600,
    answer_format=None,
    unguarded=True,
    **settings,
):
    """The guard is off unless `unguarded` is false: a model with random weights has no fluency to keep."""
    return TrainingTask(
        Settings.from_defaults(method, unguarded=unguarded, **settings),
        plan or MemoryPlan(),
        Path(tempfile.mkdtemp(dir=directory)),
        make_spec(model) if isinstance(model, Path) else model,
        guide,
        resume,
        checkpoint_seconds,
        reward,
        answer_format=answer_format or {},
    )


def run_to_completion(events):
    *_, last = events
    assert isinstance(last, Finished)
    return last


def train(method, model, records, directory, **options):
    from training.run import session

    return run_to_completion(session.train(make_task(method, model, directory, **options), records))


def make_loop(method, model, records, directory, **options):
    """A loop whose adapter has moved from zero, and the examples of the records."""
    import torch

    from training.run.loop import TrainingLoop
    from training.run.session import load_method

    loaded = load_method(make_task(method, model, directory, **options))
    loop = TrainingLoop(loaded)
    loaded.trained = True
    torch.manual_seed(1)
    for name, parameter in loaded.get_trainable_parameters().items():
        if name.endswith((".up", "score.weight")):
            torch.nn.init.normal_(parameter, std=0.02)
    examples = [example for record in records for example in loaded.encode(record)]
    for number, example in enumerate(examples):
        example.number = number
    return loop, examples


def compute_gradient(loop, examples):
    """A step that changes no weight: its measures, and its gradient before clipping."""
    measures = loop.run_step(examples, 0, rate=0.0)
    return measures, loop.optimizer.gradient.clone() * max(1.0, measures["gradient_norm"])


def load_weights(finished):
    import torch
    from safetensors.torch import load_file

    [file] = finished.directory.glob("*.safetensors")
    return torch.cat([tensor.flatten() for _, tensor in sorted(load_file(file).items())])


def assert_same(first, second):
    assert first.result["losses"] == pytest.approx(second.result["losses"], rel=1e-4)
    assert (load_weights(first) - load_weights(second)).norm() < 1e-3 * load_weights(first).norm()
