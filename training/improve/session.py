"""Improve's on-policy stage, from records to a saved adapter, as a stream of events."""

import math
from collections.abc import Generator, Iterator, Sequence
from typing import Any, cast

from torch import Tensor

from inference.errors import Refused
from inference.llm.chat_format import TemplateOptions
from inference.messages import format_answer
from training import verdict
from training.config.task import Event, Finished, Note, TrainingProgress, TrainingTask
from training.data.packing import Example, Pack, TokenSequence
from training.improve import MIN_RANKINGS, reward_head
from training.improve.config import DEFAULT_CONFIG, ImproveConfig
from training.improve.features import Features
from training.improve.method import ImproveMethod
from training.improve.prompts import exclude_prompts
from training.improve.scaling import AdapterScaler, estimate_win_rates
from training.improve.similarity import find_descriptive_words
from training.improve.style_reward import AnswerEncoder, StyleReward, list_comparisons
from training.records import Record, compute_split_point
from training.run import session
from training.run.loop import TrainingLoop
from training.run.memory import disable_malloc_trim

MAX_RANKINGS = 2000  # More would take longer and teach no more.
HELD_OUT_SAMPLES = 4


def run_improve(
    task: TrainingTask, records: Sequence[Record], config: ImproveConfig = DEFAULT_CONFIG
) -> Iterator[Event]:
    """Train against `task.reward`, if there is one, and against the style of the rankings among `records`.

    Every record gives its prompt for rollouts, except for the prompts of `task.validation`, which give the verdict.
    """
    yield TrainingProgress("Loading the model")
    method = cast(ImproveMethod, session.load_method(task))
    disable_malloc_trim()
    loop = TrainingLoop(method)
    records = sorted(records, key=compute_split_point)
    report: dict[str, Any] = {"held_out": None}

    style = yield from _fit_style(method, records)
    if style:
        report["reward_model"] = style.to_report()
    if style and not style.head.has_signal:
        style = None
        reason = "The rankings hold no signal that the reward model can tell from chance."
        if not task.reward:
            yield from _finish_without_model(loop, report, reason)
            return
        yield Note(reason)
    method.configure(config, style)

    encoder = session.RecordEncoder(method)
    distinct = {repr(record.context): record for record in exclude_prompts(records, task.validation)}
    examples = yield from encoder.read(list(distinct.values()), config.max_prompts)
    held_out = yield from encoder.read(task.validation)
    yield from encoder.report(len(examples), len(held_out))
    if task.resume:
        yield Note(f"Going on from the checkpoint of step {len(loop.history.losses):,}.")
    yield from loop.train(examples)

    scaler = AdapterScaler(method)
    scale, report["checks"] = yield from scaler.select_scale(examples)
    if not scale:
        yield from _finish_without_model(loop, report, "Training did not beat the starting model without harming it.")
        return
    yield TrainingProgress("Comparing with the starting model")
    comparison = _compare(method, scaler, scale, held_out)
    scaler.set_scale(scale)
    method.student.save(task.directory / "model")
    result = session.summarize_run(loop.history, method.student.device, comparison) | report
    result |= {"examples": len(examples), "held_out_examples": len(held_out)}
    yield Finished(task.directory / "model", result, method.student.get_model_info())


def _fit_style(method: ImproveMethod, records: Sequence[Record]) -> Generator[Event, None, StyleReward | None]:
    """Return the style of the rankings, or None if they are too few and the task has a reward of its own."""
    ranked = [record for record in records if list_comparisons(record) and _is_usable(method, record)][:MAX_RANKINGS]
    decided_count = sum(any(record.pairs()) for record in ranked)
    if decided_count < MIN_RANKINGS:
        if method.task.reward:
            return None
        raise Refused(
            f"Improve needs {MIN_RANKINGS} rankings that prefer one answer to another and fit the "
            f"model's context, and there are {decided_count}."
        )
    student = method.student
    encoder = AnswerEncoder(student.chat, method.compute_likelihoods)
    groups = []
    for index, record in enumerate(ranked):
        yield TrainingProgress(f"Reading the rankings: {index:,} of {len(ranked):,}")
        groups.append(encoder.encode([(record, response.message) for response in record.responses]))

    def compute_next_logits(ids: list[int]) -> Tensor:
        pack = Pack([Example([TokenSequence.from_prompt_and_answer(ids, [0])])], student.device)
        return next(student.iter_reference_logits(pack))[0]

    yield TrainingProgress("Fitting the reward model")
    tokenizer, embeddings = student.chat.tokenizer, student.model.get_input_embeddings().weight
    answers = [answer for group in groups for answer in group]
    features = Features(answers, embeddings, tokenizer, find_descriptive_words(tokenizer, compute_next_logits))
    style = StyleReward(encoder, ranked, groups, features)
    head = style.head
    yield Note(f"The reward model orders {head.accuracy:.0%} of unseen pairs as the {head.rankings:,} rankings do.")
    return style


def _is_usable(method: ImproveMethod, record: Record) -> bool:
    """Return whether the chat template accepts the record's prompt, and an answer fits after it."""
    if not record.context:
        return False
    try:
        method.student.chat.encode_prompt(
            record.context, False, TemplateOptions(record.tools), method.builder.limit - 2
        )
    except Refused:
        return False
    return True


def _compare(method: ImproveMethod, scaler: AdapterScaler, scale: float, held_out: list[Example]) -> dict[str, Any]:
    """Compare the adapter at `scale` with the starting model, with equal sampling settings and seeds.

    The interval allows for the choice of prompts and, by the jackknife over folds, for the style reward's error.
    """
    if not held_out:
        return verdict.compare(None, None)
    baseline_groups = scaler.sample_cases(0, held_out, HELD_OUT_SAMPLES)
    groups = scaler.sample_cases(scale, held_out, HELD_OUT_SAMPLES)
    answers = []
    for [(record, before), *_], [(_, after), *_] in zip(baseline_groups, groups, strict=True):
        before_text, after_text = (format_answer(reply).replace("\0", "") for reply in (before, after))
        answers.append(verdict.AnswerPair(record.context[-1]["content"], before_text, after_text))
    rates = estimate_win_rates(method, groups, baseline_groups)
    model_error = float(rates.mean(0).std() * math.sqrt(reward_head.FOLDS - 1))
    scores = {"win_rate": rates.mean(1).tolist()}
    return verdict.compare({"win_rate": [0.5] * len(rates)}, scores, answers[: verdict.COMPARED_ANSWERS], model_error)


def _finish_without_model(loop: TrainingLoop, report: dict[str, Any], reason: str) -> Iterator[Event]:
    result = session.summarize_run(loop.history, loop.method.student.device, verdict.compare(None, None))
    yield Note(reason)
    yield Finished(None, result | report | {"reason": f"{reason} No model was made."}, {})
