"""The one description of each training method, which settings, estimates, forms and the command all read.

A new method is an entry here, the class that the entry names, and its loss. Imports no torch.
"""

from dataclasses import dataclass, field
from typing import Literal

from training.records import DEFAULT_HELD_OUT

# What a method makes of a record. All but "class" are methods of `training.data.examples.ExampleBuilder`.
ExampleForm = Literal["text", "answers", "ranking", "labelled", "scored", "prompt", "class"]
TUNINGS = {"lora": "LoRA", "qlora": "QLoRA (4-bit base)", "full": "All weights"}
_DEFAULT_SESSION = "training.run.session.train"


@dataclass(frozen=True)
class DataRequirement:
    """What a method learns from."""

    needs: str  # what a record must hold, as a phrase for messages
    form: ExampleForm
    dataset_kinds: tuple[str, ...]


@dataclass(frozen=True)
class MethodDescription:
    label: str
    summary: str
    implementation: str  # the dotted name of its subclass of `training.methods.base.Method`
    data: DataRequirement

    # Defaults, for plenty of data
    epochs: float
    lora_rate: float
    full_rate: float
    beta: float = 0.1
    max_length: int = 0
    held_out: float = DEFAULT_HELD_OUT
    batch_size: int = 8
    samples: int = 4
    max_new_tokens: int = 128
    # What multiplies these where there is little data. See `training.config.defaults`.
    small_dataset_factors: dict[str, float] = field(default_factory=lambda: {"learning_rate": 2, "batch_size": 0.5})

    # Models
    starts_from: tuple[str, ...] = ("causal",)  # kinds of catalog model
    makes: str = "causal"  # the kind of the result
    guide: Literal["", "reward", "teacher"] = ""  # the second model or function that it needs
    tunings: tuple[str, ...] = tuple(TUNINGS)  # the first is the default
    options: tuple[str, ...] = ()  # the settings that it takes beyond those that every method does
    excluded_options: tuple[str, ...] = ()  # those of the common settings that it does not take
    precedes_dpo: bool = False  # DPO is offered as the next job of a chain
    uses_group_advantages: bool = False  # compares the rollouts of one prompt, and so can do without a KL penalty

    # Cost
    reference: bool = False  # compares with the starting model, of which full tuning then keeps a copy
    steps_per_epoch: int = 0  # where an epoch is a round of fixed length, and not a pass over the data
    trained_samples: int = 0  # where only so many of a prompt's sampled answers are trained on
    passes: int = 1  # optimizer updates on each batch
    cpu_micro_tokens: int = 512  # Past this, a CPU gains no speed from a larger micro-batch.
    output_share: float = 1.0  # of the output layer's work, where only some tokens or words are predicted
    time_factor: float = 1.0  # the time that it takes, over that of a transformer of the same size

    # A recipe of several stages has a function of its own in place of `train`, and its own page and command.
    session: str = _DEFAULT_SESSION
    variant_of: str = ""  # the method whose form and command offer this one as an option

    @property
    def needs(self) -> str:
        return self.data.needs

    @property
    def ranked(self) -> bool:
        """Whether it learns from pairs."""
        return self.data.form in ("ranking", "scored")

    @property
    def on_policy(self) -> bool:
        """Whether the model under training samples the answers that it learns from."""
        return self.data.form == "prompt"

    @property
    def staged(self) -> bool:
        return self.session != _DEFAULT_SESSION

    @property
    def generates_text(self) -> bool:
        """Whether the result generates text."""
        return self.makes == "causal"


_KINDS_WITH_ANSWERS = ("instructions", "preferences")
TEXT = DataRequirement("text", "text", ("text",))
ANSWERS = DataRequirement("a prompt with a good answer", "answers", _KINDS_WITH_ANSWERS)
RANKINGS = DataRequirement("a prompt with two differently ranked answers", "ranking", ("preferences",))
PROMPTS = DataRequirement("a prompt", "prompt", (*_KINDS_WITH_ANSWERS, "prompts"))

METHODS = {
    "sft": MethodDescription(
        "SFT",
        "Teach a model to answer as the examples do.",
        "training.methods.sft.Sft",
        ANSWERS,
        epochs=3,
        lora_rate=3e-4,
        full_rate=2e-5,
        options=("free_text",),
        precedes_dpo=True,
    ),
    "classify": MethodDescription(
        "Classification",
        "Train an encoder to answer with one of the dataset's labels, and a calibrated probability.",
        "training.methods.classify.Classification",
        DataRequirement("a text with its label as the answer", "class", _KINDS_WITH_ANSWERS),
        epochs=2,
        lora_rate=0,
        full_rate=1e-4,
        max_length=256,
        batch_size=16,
        small_dataset_factors={"batch_size": 0.5},
        starts_from=("encoder",),
        makes="classifier",
        tunings=("full",),
        cpu_micro_tokens=4096,
        output_share=0,
    ),
    "dpo": MethodDescription(
        "DPO",
        "Move a model toward the higher-ranked answers.",
        "training.methods.language.Dpo",
        RANKINGS,
        epochs=2,
        lora_rate=5e-5,
        full_rate=2e-6,
        options=("beta", "sft_weight"),
        reference=True,
        small_dataset_factors={"learning_rate": 18, "batch_size": 0.25, "beta": 0.2, "epochs": 0.5},
    ),
    "cpo": MethodDescription(
        "CPO",
        "Learn the best answers and the ranking at once, with no reference model.",
        "training.methods.language.Cpo",
        RANKINGS,
        epochs=2,
        lora_rate=1e-4,
        full_rate=5e-6,
        options=("beta",),
        small_dataset_factors={"learning_rate": 4, "batch_size": 0.5},
    ),
    "kto": MethodDescription(
        "KTO",
        "Learn from thumbs: answers that are each marked good or bad.",
        "training.methods.kto.Kto",
        DataRequirement("an answer marked good or bad", "labelled", _KINDS_WITH_ANSWERS),
        epochs=2,
        lora_rate=2e-4,
        full_rate=5e-6,
        options=("beta",),
        reference=True,
        small_dataset_factors={"learning_rate": 6, "batch_size": 0.5},
    ),
    "reward": MethodDescription(
        "Reward model",
        "Learn to score answers the way they were ranked.",
        "training.methods.language.RewardModelling",
        DataRequirement(RANKINGS.needs, "scored", RANKINGS.dataset_kinds),
        epochs=2,
        lora_rate=3e-4,
        full_rate=2e-5,
        starts_from=("causal", "encoder", "reward"),
        makes="reward",
    ),
    "ppo": MethodDescription(
        "PPO",
        "RLHF: rollouts on prompts, with a value head and a reward model.",
        "training.methods.ppo.Ppo",
        PROMPTS,
        epochs=1,
        lora_rate=1e-4,
        full_rate=3e-6,
        beta=0.05,
        guide="reward",
        options=("beta", "samples", "max_new_tokens"),
        reference=True,
        passes=2,
        small_dataset_factors={"epochs": 4},
    ),
    "grpo": MethodDescription(
        "GRPO",
        "Rollouts scored by a rubric, a checker (RLVR), a judge or a reward model.",
        "training.methods.grpo.Grpo",
        PROMPTS,
        epochs=1,
        lora_rate=2e-4,
        full_rate=3e-6,
        beta=0.04,
        batch_size=4,
        samples=8,
        max_new_tokens=256,
        guide="reward",
        options=("beta", "samples", "max_new_tokens"),
        uses_group_advantages=True,
        reference=True,
        small_dataset_factors={"epochs": 4},
    ),
    "distill": MethodDescription(
        "Distillation",
        "Teach a small model to imitate a larger one.",
        "training.methods.language.Distill",
        DataRequirement(ANSWERS.needs, "answers", (*_KINDS_WITH_ANSWERS, "prompts", "text")),
        epochs=2,
        lora_rate=3e-4,
        full_rate=2e-5,
        guide="teacher",
        options=("max_new_tokens",),
        precedes_dpo=True,
    ),
    "on_policy_distill": MethodDescription(
        "On-policy distillation",
        "Have a teacher correct each token of the model's own rollouts.",
        "training.methods.on_policy_distill.OnPolicyDistill",
        PROMPTS,
        epochs=1,
        lora_rate=3e-4,
        full_rate=2e-5,
        samples=1,
        guide="teacher",
        options=("max_new_tokens",),
        precedes_dpo=True,
        small_dataset_factors={"epochs": 4, "batch_size": 0.5},
        variant_of="distill",
    ),
    "pretrain": MethodDescription(
        "Pretraining",
        "Learn from plain text, or start a small model from nothing.",
        "training.methods.sft.Sft",
        TEXT,
        epochs=1,
        lora_rate=3e-4,
        full_rate=5e-5,
        max_length=512,
        options=("from_scratch",),
        precedes_dpo=True,
    ),
    "mlm": MethodDescription(
        "Masked language modelling",
        "Adapt an encoder to your text, or train a small BERT from nothing.",
        "training.methods.mlm.MaskedLanguageModelling",
        TEXT,
        epochs=3,
        lora_rate=0,
        full_rate=5e-5,
        max_length=128,
        batch_size=32,
        starts_from=("encoder",),
        makes="encoder",
        tunings=("full",),
        options=("from_scratch", "next_sentence"),
        cpu_micro_tokens=4096,
        output_share=0.15,
    ),
    "elmo": MethodDescription(
        "ELMo",
        "Train contextual word vectors from nothing: a forward and a backward LSTM.",
        "training.methods.elmo.ElmoTraining",
        TEXT,
        epochs=2,
        lora_rate=0,
        full_rate=4e-3,
        max_length=40,
        batch_size=32,
        starts_from=(),
        makes="encoder",
        tunings=("full",),
        options=("from_scratch",),
        cpu_micro_tokens=4096,
        output_share=0.12,
        time_factor=2.0,
    ),
    "improve": MethodDescription(
        "Improve",
        "Learn a team's rules and the style of its rankings, in on-policy rounds.",
        "training.improve.method.ImproveMethod",
        DataRequirement(RANKINGS.needs, "prompt", ("preferences", "prompts", "instructions")),
        epochs=8,
        lora_rate=1e-3,
        full_rate=0,
        beta=0.02,
        batch_size=2,
        samples=8,
        max_new_tokens=256,
        held_out=0,
        tunings=("lora", "qlora"),
        options=("beta", "samples", "max_new_tokens"),
        excluded_options=("held_out", "devices"),
        reference=True,
        steps_per_epoch=8,
        trained_samples=2,
        session="training.improve.session.run_improve",
        small_dataset_factors={},
    ),
}
# Those that the `train` command and its form offer.
TRAIN_METHODS = {name: method for name, method in METHODS.items() if not (method.staged or method.variant_of)}
