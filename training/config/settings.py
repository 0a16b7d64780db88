"""What an admin may choose for a run, and how forms and the command offer it. Imports no torch."""

from dataclasses import dataclass
from typing import Any

from inference.errors import Refused
from training.config import defaults
from training.config.descriptions import METHODS, TUNINGS, MethodDescription
from training.records import DEFAULT_HELD_OUT

MIN_SEQUENCE_LENGTH, MAX_SEQUENCE_LENGTH = 8, 2**20  # of the maximum length
PRECISIONS = ("auto", "float32", "bfloat16")
# The shapes of models that start from nothing: width, layers, and the most tokens in a vocabulary made for one.
SIZES = {"tiny": (128, 2, 2048), "small": (256, 6, 8192), "medium": (512, 12, 16384)}


@dataclass(frozen=True)
class Option:
    """How one field of `Settings` is offered and checked."""

    type: type
    label: str
    help: str
    limits: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    common: bool = True  # False: only for the methods whose description lists it


OPTIONS = {
    "epochs": Option(float, "Epochs", "Passes over the data.", (0.01, 1000)),
    "batch_size": Option(int, "Batch size", "Records in each optimizer step, by gradient accumulation.", (1, 4096)),
    "learning_rate": Option(float, "Learning rate", "The peak, after warmup.", (0, 1)),
    "tuning": Option(
        str, "Tuning method", "LoRA by default. QLoRA needs less memory; all weights, much more.", choices=(*TUNINGS,)
    ),
    "lora_rank": Option(int, "LoRA rank", "The capacity of the adapter.", (1, 512)),
    "max_length": Option(
        int,
        "Maximum length",
        "Tokens of a prompt with one answer. By default, as many as fit in memory.",
        (0, MAX_SEQUENCE_LENGTH),
    ),
    "held_out": Option(float, "Held-out share", "Of prompts, kept for scoring. 0 keeps none.", (0, 0.9)),
    "beta": Option(float, "Beta", "Higher keeps the model nearer to the reference model.", (0, 100), common=False),
    "sft_weight": Option(float, "SFT weight", "Of the SFT loss on the best answers.", (0, 100), common=False),
    "samples": Option(int, "Rollouts per prompt", "Answers sampled at every step.", (1, 64), common=False),
    "max_new_tokens": Option(int, "Max new tokens", "Of an answer that a model generates.", (1, 8192), common=False),
    "from_scratch": Option(
        str, "Size", "Start a new model of this size: tiny, small or medium.", choices=("", *SIZES), common=False
    ),
    "next_sentence": Option(
        bool, "Next-sentence prediction", "Also learn whether one passage follows another, as BERT did.", common=False
    ),
    "free_text": Option(
        bool, "Free text", "Do not constrain the model to the labels or JSON schema of its answers.", common=False
    ),
    "unguarded": Option(bool, "Unguarded", "Do not check for degenerate answers during training.", common=False),
    "precision": Option(str, "Precision", "Automatic is bfloat16 where that is fast.", choices=PRECISIONS),
    "seed": Option(int, "Seed", "For the order of records and new weights.", (0, 2**31 - 1)),
    "devices": Option(int, "GPUs", "More than one share each step.", (1, 64)),
}
GUARDED_FORMS = ("ranking", "labelled", "prompt")  # Their losses lower some answers' probability.


def list_method_options(method: str) -> list[str]:
    """The names of the settings that mean something to a method."""
    description = METHODS[method]
    names = {name for name, option in OPTIONS.items() if option.common}.union(description.options)
    if description.tunings == ("full",):
        names -= {"tuning", "lora_rank"}
    if description.data.form in GUARDED_FORMS:
        names.add("unguarded")
    return [name for name in OPTIONS if name in names and name not in description.excluded_options]


def check_option(name: str, value: Any) -> None:
    option, title = OPTIONS[name], name.replace("_", " ").capitalize()
    if option.limits and not option.limits[0] <= value <= option.limits[1]:
        raise Refused(f"{title} must be from {option.limits[0]:,} to {option.limits[1]:,}, not {value}.")
    if option.choices and value not in option.choices:
        raise Refused(f"{title} is one of {', '.join(filter(None, option.choices))}.")


@dataclass(frozen=True)
class Settings:
    method: str
    epochs: float
    learning_rate: float
    beta: float
    max_length: int  # 0: no limit but the model's context
    batch_size: int = 8  # records per optimizer step
    tuning: str = "lora"
    lora_rank: int = 16
    held_out: float = DEFAULT_HELD_OUT
    precision: str = "auto"
    seed: int = 0
    from_scratch: str = ""  # one of SIZES
    samples: int = 4  # answers sampled for each prompt by an on-policy method
    max_new_tokens: int = 128  # of an answer that the policy or a teacher writes
    devices: int = 1
    sft_weight: float = 0.0
    next_sentence: bool = False
    free_text: bool = False
    unguarded: bool = False

    def __post_init__(self) -> None:
        for name in OPTIONS:
            check_option(name, getattr(self, name))
        description = self.description
        if 0 < self.max_length < MIN_SEQUENCE_LENGTH:
            raise Refused(f"Max length must be at least {MIN_SEQUENCE_LENGTH}, not {self.max_length}.")
        if not (self.beta or description.uses_group_advantages):
            raise Refused(f"Beta must be above 0 for {description.label}.")
        if description.uses_group_advantages and self.samples < 2:
            raise Refused(f"{description.label} compares the answers to each prompt, so it needs at least 2.")
        if self.tuning not in description.tunings:
            raise Refused(f"For {description.label}, tuning is one of {', '.join(description.tunings)}.")
        if self.from_scratch and ("from_scratch" not in description.options or self.tuning != "full"):
            raise Refused("Only methods that learn from plain text can start from nothing, and they tune all weights.")

    @property
    def description(self) -> MethodDescription:
        return METHODS[self.method]

    @property
    def needs_reference(self) -> bool:
        return self.description.reference and self.beta > 0

    @property
    def is_guarded(self) -> bool:
        """Whether `training.run.guard` checks the model's answers during the run."""
        return self.description.data.form in GUARDED_FORMS and not self.unguarded

    def get_length_limit(self, context: int) -> int:
        """The most tokens of one sequence, for a model with this context length."""
        return min(self.max_length or context, context)

    @classmethod
    def from_defaults(
        cls,
        method: str,
        records: int = defaults.LARGE_DATASET_SIZE,
        *,
        width: int = 0,
        has_labels: bool = False,
        **overrides: Any,
    ) -> "Settings":
        """Return `overrides`, and elsewhere the defaults for this many records and a model of hidden size `width`.

        `has_labels` says that SFT's answers come from a closed set.
        """
        description = METHODS[method]
        overrides = {name: value for name, value in overrides.items() if value not in (None, "")}
        if not description.starts_from:
            overrides.setdefault("from_scratch", "small")
        scratch = overrides.get("from_scratch")
        overrides.setdefault("tuning", "full" if scratch else description.tunings[0])
        rate = description.full_rate if overrides["tuning"] == "full" else description.lora_rate
        if scratch in SIZES and description.starts_from:  # `full_rate` is for weights that are already trained.
            rate = 0.4 / SIZES[scratch][0]
        base = {name: getattr(description, name) for name in OPTIONS if hasattr(description, name)}
        base["learning_rate"] = rate
        if scratch:
            return cls(method, **base | overrides)
        all_weights = overrides["tuning"] == "full"
        scaled = defaults.scale_defaults(base, description.small_dataset_factors, records, all_weights)
        if has_labels:
            scaled["learning_rate"] = rate * defaults.LABEL_LEARNING_RATE_FACTOR
        if has_labels or description.data.form == "class":
            scaled["epochs"] = defaults.select_label_epochs(description.epochs, records)
        scaled["learning_rate"] = defaults.scale_to_width(scaled["learning_rate"], width)
        return cls(method, **scaled | overrides)
