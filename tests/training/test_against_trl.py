"""TRL's own trainers, given the same weights and the same token ids, find the same loss and gradients."""

import pytest
import torch

from benchmarks.training_trl import make_trainer
from inference.llm.rollout import Sample
from tests.support.requirements import require_module
from tests.support.tiny import TEMPLATE, save_tiny_model
from tests.support.tuning import compute_gradient, make_loop, make_prompt
from training.records import Record, Response

pytestmark = pytest.mark.filterwarnings("ignore")
PAIRS = [
    ("Name a colour.", "Blue, like the sky.", "Blue."),
    ("Name a long river, please.", "The Nile", "I would rather not say."),
    ("Hi", "Hello!", "Go"),
]
RECORDS = [Record(make_prompt(prompt), [Response(chosen), Response(rejected, 1)]) for prompt, chosen, rejected in PAIRS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """TRL also learns the line break that a template puts after a turn, so this one has none."""
    require_module("trl")
    return save_tiny_model(tmp_path_factory.mktemp("m"), template=TEMPLATE.replace("<|im_end|>\n", "<|im_end|>"))


def assert_same_step(loop, examples, trainer, make_batch=None):
    measures, gradient = compute_gradient(loop, examples)
    peft_parameters = []
    for name, parameter in loop.method.get_trainable_parameters().items():
        for suffix, peft in (".down", ".lora_A.default.weight"), (".up", ".lora_B.default.weight"):
            name = name.removesuffix(suffix) + peft if name.endswith(suffix) else name
        name = name.replace("score.weight", "score.modules_to_save.default.weight")
        peft_parameters.append(trainer.model.get_parameter(f"base_model.model.{name}"))
        peft_parameters[-1].data.copy_(parameter)
    batch = next(iter(trainer.get_train_dataloader()))
    loss = trainer.compute_loss(trainer.model, make_batch(batch) if make_batch else batch)
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, peft_parameters)])

    assert measures["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-6)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("method", ["sft", "dpo", "cpo", "reward"])
def test_loss_and_gradients(method, model, tmp_path):
    assert_same_step(*make_loop(method, model, RECORDS, tmp_path), make_trainer(method, model, RECORDS, tmp_path))


def test_kto_with_unequal_labels_and_a_reference_point_above_zero(model, tmp_path):
    records = [
        Record(make_prompt(prompt), [Response(answer, bad=i == 1)]) for i, (prompt, answer, _) in enumerate(PAIRS)
    ]
    loop, examples = make_loop("kto", model, records, tmp_path)
    loop.method.prepare(examples, 0)
    for layer in loop.method.student.adapted.values() if not loop.method.kl else ():
        layer.up.data *= -1
    weights = {"desirable_weight": 3 / 4, "undesirable_weight": 3 / 2, "per_device_train_batch_size": 3}
    assert_same_step(loop, examples, make_trainer("kto", model, records, tmp_path, **weights))
    assert loop.method.kl > 0


@pytest.mark.parametrize("beta", [0, 0.5])
def test_grpo_on_the_same_answers(model, tmp_path, beta):
    """TRL finds the advantages and the reference itself. One prompt's answers all get the same reward."""
    records = [Record(record.context) for record in RECORDS]
    answers = {prompt: [first, second, first + "!"] for prompt, first, second in PAIRS}

    def score(prompt, text):
        return float(len(text) if prompt != "Hi" else 1)

    def score_cases(cases):
        return [score(record.prompt, reply["content"]) for record, reply in cases]

    def score_completions(prompts, completions, **_):
        return [score(p[0]["content"], c[0]["content"]) for p, c in zip(prompts, completions, strict=True)]

    loop, examples = make_loop("grpo", model, records, tmp_path, reward=score_cases, samples=3, beta=beta)
    chat = loop.method.student.chat
    written = {
        tuple(chat.encode_prompt(make_prompt(p))): [chat.encode_response(make_prompt(p), t) for t in texts]
        for p, texts in answers.items()
    }
    loop.method.student.sample = lambda prompts, *_: [[Sample(ids, True) for ids in written[tuple(p)]] for p in prompts]

    options = {"num_generations": 3, "per_device_train_batch_size": 9, "beta": beta, "reward": score_completions}
    trainer = make_trainer("grpo", model, records, tmp_path, **options)
    trainer.current_gradient_accumulation_steps = 1
    trainer._generate_single_turn = lambda prompts, *_, **__: (
        [written[tuple(prompt)][i % 3] for i, prompt in enumerate(prompts)],
        None,
        None,
    )
    trainer.model.train()
    assert_same_step(loop, examples, trainer, trainer._generate_and_score_completions)
