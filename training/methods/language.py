"""The methods that learn from given answers, and what all methods for language models have in common."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import Tensor

from inference.architecture import get_context_length
from inference.errors import Refused
from inference.llm import loading
from inference.protocol import Sampling
from training import samples, verdict
from training.config.task import TrainingTask
from training.data.examples import ExampleBuilder
from training.data.packing import Example, Pack, sum_segments
from training.methods import losses
from training.methods.base import Method
from training.model import scratch
from training.model.logprobs import map_row_chunks
from training.model.network import Network
from training.model.ranks import Ranks
from training.model.trainable import TrainableModel, load_merged
from training.records import Record

SAMPLE_COUNT, SAMPLE_TOKENS = verdict.COMPARED_ANSWERS, verdict.COMPARED_TOKENS
MAX_SAMPLE_PROMPT_TOKENS = 1000
MIN_LOG_RATIO_PER_TOKEN = -1.0  # See `Dpo`.


class LanguageMethod(Method[TrainableModel]):
    """A method for a transformers language model, or for a reward model built on one."""

    # How far the reference model's loss on this model's answers may rise, in nats per token. See `training.run.guard`.
    fluency_tolerance = 1.5

    @classmethod
    def load_model(cls, task: TrainingTask, training: Sequence[Record], ranks: Ranks) -> TrainableModel:
        spec = task.model
        if task.settings.from_scratch:
            texts = (response.text for record in training for response in record.responses)
            spec = scratch.create_random_model(task.directory / f"start-{ranks.number}", task.settings, texts, spec)
        assert spec is not None
        return TrainableModel(spec, task.settings, getattr(torch, task.plan.precision), ranks.device, task.plan.sharded)

    @cached_property
    def builder(self) -> ExampleBuilder:
        return ExampleBuilder(self.student.chat, self.student.model.config, self.settings)

    def encode(self, record: Record) -> Iterator[Example]:
        return getattr(self.builder, self.settings.description.data.form)(record)

    def iter_notes(self) -> Iterator[str]:
        if self.builder.truncated_count:
            yield f"Cut {self.builder.truncated_count:,} of the answers at {self.builder.limit:,} tokens."
        if not (self.student.shares_prefixes or self.student.encoder):
            reason = self.student.fallback_reason
            yield f"This architecture cannot share a prefix between sequences, so each is computed whole ({reason})."

    def sample_answers(self, records: Sequence[Record]) -> dict[str, str]:
        if not (self.settings.description.generates_text and (prompts := self._select_sample_prompts(records))):
            return {}
        completions = self.student.generate_texts(
            list(prompts.values()), Sampling(temperature=0, max_tokens=SAMPLE_TOKENS)
        )
        texts = [text.replace("\0", "") + "…" * (len(ids) == SAMPLE_TOKENS) for [(ids, text)] in completions]
        return dict(zip(prompts, texts, strict=True))

    def _select_sample_prompts(self, records: Sequence[Record]) -> dict[str, list[int]]:
        """Return the token ids of the first short prompts, by their display text."""
        prompts, chat = {}, self.student.chat
        max_prompt_tokens = get_context_length(self.student.model.config) - SAMPLE_TOKENS
        for record in records:
            text = samples.format_sample_prompt(record)
            try:
                options = chat.get_template_options([response.message for response in record.responses], record.tools)
                ids = (
                    chat.encode_prompt(record.context, options=options)
                    if record.context
                    else chat.encode_document(text)
                )
            except Refused:
                continue
            if len(ids) <= min(max_prompt_tokens, MAX_SAMPLE_PROMPT_TOKENS):
                prompts[text] = ids
        is_checked = not self.task.answer_format and samples.has_checkable_answers(records)
        return dict(list(prompts.items())[: SAMPLE_COUNT * (samples.CHECKED_FACTOR if is_checked else 1)])


class Distill(LanguageMethod):
    """The student learns the teacher's distribution at every token of the answers."""

    units = {"loss": "tokens"}

    def setup(self) -> None:
        teacher, student = self.task.guide, self.student
        assert teacher is not None
        if loading.load_tokenizer(teacher.source).get_vocab() != student.chat.tokenizer.get_vocab():
            raise Refused(
                f"{teacher.name} and {student.spec.name} have different vocabularies, so one cannot learn the other's "
                "token distributions. Let the teacher write answers instead."
            )
        self.teacher = Network(load_merged(teacher, student.dtype).to(student.device), student.chat, student.dtype)
        self.width = min(len(self.teacher.head.weight), len(student.head.weight))  # Either may be padded.

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        def compute_divergence(student_hidden: Tensor, teacher_hidden: Tensor) -> Tensor:
            width = self.width
            return losses.compute_kl_divergence(
                self.student.compute_logits(student_hidden)[:, :width],
                self.teacher.compute_logits(teacher_hidden)[:, :width],
            )

        teacher_hidden = self.teacher.compute_hidden_states(pack)
        at_nodes = map_row_chunks(
            compute_divergence, self.width, self.student.compute_hidden_states(pack), teacher_hidden
        )
        return {"loss": pack.sum_per_example(pack.sum_per_sequence(at_nodes[pack.to_tensor(pack.rows)]))}


class RewardModelling(LanguageMethod):
    units = {"loss": "records", "accuracy": "pairs", "margin": "pairs"}

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        return _compute_ranking_metrics(examples, self.student.compute_scores(pack))


class ReferenceMethod(LanguageMethod):
    """Compares given answers' log-probabilities with those of the model that the run started from."""

    def compute_policy_and_reference_logprobs(self, examples: list[Example], pack: Pack) -> tuple[Tensor, Tensor]:
        """Each sequence's log-probability now, and under the reference, which is computed once for each example."""
        # The ranks of a sharded model must all make the same passes, whatever each has cached.
        missing = [e for e in examples if self.student.sharded or str(e.number) not in self.state]
        if missing and self.trained:
            with self.student.switch_to_reference() as reference:
                part = Pack(missing, pack.device)
                self._cache_reference_logprobs(missing, part.sum_per_sequence(reference.compute_logprobs(part)))
        logprobs = pack.sum_per_sequence(self.student.compute_logprobs(pack))
        if not self.trained:
            self._cache_reference_logprobs(examples, logprobs)
        return logprobs, logprobs.new_tensor([value for e in examples for value in self.state[str(e.number)]])

    def _cache_reference_logprobs(self, examples: list[Example], logprobs: Tensor) -> None:
        for example, values in zip(examples, logprobs.split([len(e.sequences) for e in examples]), strict=True):
            self.state[str(example.number)] = values.tolist()


class Dpo(ReferenceMethod):
    """With `sft_weight`, the best answers' negative log-likelihood is added to what is minimized.

    DPO's loss keeps falling as a rejected answer's probability goes to zero, and on easy pairs that unbounded push
    makes a model loop. So a rejected answer gets no gradient once its log-ratio is below MIN_LOG_RATIO_PER_TOKEN.
    """

    units = {**RewardModelling.units, "reward_chosen": "pairs", "reward_rejected": "pairs", "nll": "best tokens"}

    def setup(self) -> None:
        self.objective = {"loss": 1.0, "nll": self.settings.sft_weight}

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        logprobs, reference = self.compute_policy_and_reference_logprobs(examples, pack)
        scores = losses.compute_dpo_scores(logprobs, reference, self.settings.beta)
        floors = self.settings.beta * MIN_LOG_RATIO_PER_TOKEN * scores.new_tensor(pack.lengths)
        chosen, rejected = (_sum_over_pairs(side, examples) for side in scores[_build_pair_indices(examples)].T)
        metrics = _compute_ranking_metrics(examples, scores, loser_scores=torch.maximum(scores, floors))
        nll = -pack.sum_per_example(logprobs * build_best_mask(examples, pack.device))
        return metrics | {"reward_chosen": chosen, "reward_rejected": rejected, "nll": nll}


class Cpo(LanguageMethod):
    units = {"preference_loss": "records", "nll": "best tokens", "accuracy": "pairs", "margin": "pairs"}
    objective = {"preference_loss": 1.0, "nll": 1.0}

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        logprobs = pack.sum_per_sequence(self.student.compute_logprobs(pack))
        measures = _compute_ranking_metrics(examples, losses.compute_cpo_scores(logprobs, self.settings.beta))
        nll = -pack.sum_per_example(logprobs * build_best_mask(examples, pack.device))
        return {"preference_loss": measures.pop("loss"), "nll": nll, **measures}


def build_best_mask(examples: list[Example], device: torch.device) -> Tensor:
    """For each sequence of the pack, whether it is fit to imitate."""
    return torch.tensor(
        [i in example.best for example in examples for i in range(len(example.sequences))], device=device
    )


def _iter_sequence_offsets(examples: list[Example]) -> Iterator[tuple[int, Example]]:
    start = 0
    for example in examples:
        yield start, example
        start += len(example.sequences)


def _build_pair_indices(examples: list[Example]) -> Tensor:
    """(winner, loser) as indexes into the pack's sequences."""
    return torch.tensor(
        [(start + a, start + b) for start, example in _iter_sequence_offsets(examples) for a, b in example.pairs]
    )


def _sum_over_pairs(values: Tensor, examples: list[Example]) -> Tensor:
    return sum_segments(values, [len(example.pairs) for example in examples])


def _compute_ranking_metrics(
    examples: list[Example], scores: Tensor, loser_scores: Tensor | None = None
) -> dict[str, Tensor]:
    """Every ranking weighs the same, however many pairs it makes (Ouyang et al., 2022). A tie is half right.

    In the loss, `loser_scores` replaces `scores` for the rejected answer of each pair.
    """
    winners, losers = _build_pair_indices(examples).T
    margins = scores[winners] - scores[losers]
    loss_margins = margins if loser_scores is None else scores[winners] - loser_scores[losers]
    pairs = scores.new_tensor([len(example.pairs) for example in examples])
    return {
        "loss": _sum_over_pairs(losses.compute_bradley_terry_loss(loss_margins), examples) / pairs,
        "accuracy": _sum_over_pairs((margins.sign() + 1) / 2, examples),
        "margin": _sum_over_pairs(margins, examples),
    }
