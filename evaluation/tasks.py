"""The tasks by name, a run's settings, and what each asks of a model. Light enough for the web process."""

import re
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from inference.errors import Refused, Unsupported

LIMITS = {"shots": (0, 64), "limit": (1, 10**6), "samples": (1, 200), "max_tokens": (1, 65536), "seed": (0, 2**31 - 1)}


@dataclass(frozen=True)
class BenchmarkTask:
    name: str
    label: str
    class_path: str  # its class, below `evaluation.benchmarks`
    # Where its items come from: the hub or the publisher's files, the admin's table, or training records.
    source: Literal["hub", "table", "records"] = "hub"
    file_names: str = ""  # a pattern that picks its files from a directory that holds other benchmarks too
    likelihood: bool = False  # the model must score given text
    choices: bool = False  # it can be run with the question hidden
    conversational: bool = False  # it uses the chat template unless told not to
    judged: bool = False
    has_opponent: bool = False  # a second model answers too
    sampled: bool = False  # pass@k
    is_served: bool = False  # each record is asked as a chat request, with the model's own sampling defaults
    revision: int = 0  # goes up when its prompts or its marking change, so that older runs are not compared with new

    @property
    def is_lm_eval(self) -> bool:
        return self.class_path == _LM_EVAL_TASK


_LM_EVAL_TASK = "lm_eval_task.LmEvalTask"
_CHOICES: dict[str, Any] = {"likelihood": True, "choices": True}
_CUSTOM: dict[str, Any] = {"source": "table", "conversational": True}
_RECORDS: dict[str, Any] = {"source": "records", "conversational": True}
TASKS = {
    task.name: task
    for task in [
        BenchmarkTask("mmlu", "MMLU", "choices.Mmlu", file_names="mmlu/", **_CHOICES),
        BenchmarkTask("mmmlu", "MMMLU", "choices.Mmmlu", file_names="mmmlu|mmlu_..[-_]..", **_CHOICES),
        BenchmarkTask("commonsense_qa", "CommonsenseQA", "choices.CommonsenseQa", file_names="commonsense", **_CHOICES),
        BenchmarkTask("winogrande", "WinoGrande", "choices.WinoGrande", file_names="winogrande", **_CHOICES),
        BenchmarkTask("squad_v2", "SQuAD v2", "reading.Squad", file_names="squad"),
        BenchmarkTask("gsm8k", "GSM8K", "maths.Gsm8k", file_names="gsm8k"),
        BenchmarkTask("math", "MATH", "maths.Math", file_names="(^|/)math[^a-z]"),
        BenchmarkTask("math500", "MATH-500", "maths.Math", file_names="math.?500"),
        BenchmarkTask("humaneval", "HumanEval", "code.HumanEval", file_names="human.?eval", sampled=True),
        BenchmarkTask("mbpp", "MBPP", "code.Mbpp", file_names="mbpp", sampled=True),
        BenchmarkTask(
            "hle",
            "Humanity's Last Exam",
            "judged.Hle",
            file_names="(^|/)hle",
            conversational=True,
            judged=True,
            revision=1,
        ),
        BenchmarkTask("rubric", "Rubric pass rate", "replies.RubricBenchmark", is_served=True, **_RECORDS),
        BenchmarkTask("well_formed", "Well-formed answers", "replies.WellFormed", is_served=True, **_RECORDS),
        BenchmarkTask("questions", "Own questions", "custom.Questions", choices=True, revision=2, **_CUSTOM),
        BenchmarkTask("references", "Text against references", "custom.References", **_CUSTOM),
        BenchmarkTask("judge", "Judged against a reference", "judged.Graded", judged=True, revision=1, **_CUSTOM),
        BenchmarkTask(
            "pairwise", "Judged against another model", "judged.Pairwise", judged=True, has_opponent=True, **_CUSTOM
        ),
        BenchmarkTask("agreement", "As a judge: agreement with people", "records.Agreement", **_RECORDS),
        BenchmarkTask("preferences", "Preference accuracy", "records.Preferences", likelihood=True, **_RECORDS),
        BenchmarkTask("bits_per_byte", "Bits per byte", "records.BitsPerByte", likelihood=True, revision=1, **_RECORDS),
    ]
}
# Spelled without hyphens and underscores. The last few are lm-eval's names, whose own scoring cannot run here.
_SPELLINGS = {name.replace("_", ""): name for name in TASKS} | {
    "squad": "squad_v2",
    "minervamath": "math",
    "minervamath500": "math500",
}


@dataclass(frozen=True)
class BenchmarkSettings:
    task: str
    shots: int | None = None  # None: the number that the task is published with
    chat_template: bool | None = None  # None: only for a conversational task, or an endpoint
    limit: int | None = None
    choices_only: bool = False
    samples: int = 1
    max_tokens: int | None = None
    seed: int = 1234  # lm-eval's, so that the same examples are drawn
    thinking: bool | None = None  # None: as the model's chat template has it
    temperature: float | None = None  # None: each case's own, or else the model's

    def to_stored(self) -> dict[str, Any]:
        """Runs are comparable when these are equal, so a setting that version 0.1.0 lacked is left out until set."""
        optional = ("thinking", "temperature")
        return {name: value for name, value in asdict(self).items() if name not in optional or value is not None}


def get_lm_eval_directory() -> Path:
    """Where lm-eval keeps its tasks, found without importing it."""
    spec = find_spec("lm_eval")
    assert spec and spec.origin
    return Path(spec.origin).parent / "tasks"


def find_task(name: str) -> BenchmarkTask:
    """One of ours, one subject of MMLU, one language of MMMLU, or else a name to look for among lm-eval's."""
    if not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,99}", name):
        raise Refused(f"“{name[:100]}” is not the name of a task. Try {', '.join(TASKS)}.")
    if task_name := _SPELLINGS.get(re.sub("[-_]", "", name.lower())):
        return TASKS[task_name]
    family, _, part = name.partition("_")
    if family == "mmlu" and (get_lm_eval_directory() / "mmlu/default" / f"{name}.yaml").exists():
        return replace(TASKS[family], name=name, label=f"MMLU {part.replace('_', ' ')}")
    if family == "mmmlu" and re.fullmatch("[a-z]{2}_[a-z]{2}", part):
        return replace(TASKS[family], name=name, label=f"MMMLU {part}")
    return BenchmarkTask(name, name, _LM_EVAL_TASK)


def validate_settings(settings: BenchmarkSettings, model: str, kind: str, has_template: bool) -> BenchmarkSettings:
    """Refuse what this model or this task cannot do. Gives the settings with the task's name and template settled."""
    task = find_task(settings.task)
    for name, (low, high) in LIMITS.items():
        if (value := getattr(settings, name)) is not None and not low <= value <= high:
            raise Refused(f"The {name.replace('_', ' ')} must be from {low:,} to {high:,}, and {value:,} is not.")
    if settings.choices_only and not task.choices:
        raise Refused(f"{task.label} cannot be run with choices only.")
    if settings.samples > 1 and not task.sampled:
        raise Refused("Only HumanEval and MBPP take several samples.")
    if settings.temperature is not None and not task.is_served:
        raise Refused(f"{task.label} sets its own temperature.")
    if task.is_served and settings.chat_template is False and (has_template or kind == "endpoint"):
        raise Refused(f"{task.label} always asks in the model's chat format.")
    if settings.shots and task.source == "records":
        raise Refused(f"{task.label} takes no examples.")
    if not (kind == "reward" and task.name == "preferences"):
        require_generator(model, kind)
    if task.likelihood:
        require_likelihoods(model, kind, task.label)
    has_template = has_template or kind in ("endpoint", "reward")
    if settings.chat_template and not has_template:
        raise Unsupported(f"{model} has no chat template.")
    default_chat = kind == "endpoint" or (task.conversational and has_template)  # many servers take only conversations
    chat = default_chat if settings.chat_template is None else settings.chat_template
    if settings.thinking is not None and not chat:
        raise Refused("Thinking can be switched on or off only when the model is asked in its chat format.")
    return replace(settings, task=task.name, chat_template=chat)


def require_generator(model: str, kind: str) -> None:
    if kind in ("encoder", "reward"):
        raise Unsupported(f"{model} does not write or score text, so it cannot do this task.")


def require_likelihoods(model: str, kind: str, label: str) -> None:
    if kind == "classifier":
        raise Unsupported(f"{label} needs the log-probabilities of given text, and the classifier {model} gives none.")
    if kind == "endpoint":
        raise Unsupported(
            f"{label} needs the log-probabilities of given text, and the endpoint {model} gives none. "
            "Choose a task that is answered in writing, such as gsm8k or squad_v2."
        )
