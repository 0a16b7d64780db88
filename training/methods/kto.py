"""KTO (Ethayarajh et al., 2024): learning from answers that are each marked good or bad, with no pairs."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor

from inference.errors import Refused
from training.data.packing import Example, Pack, TokenSequence
from training.methods import losses
from training.methods.language import ReferenceMethod, build_best_mask
from training.records import Record


class Kto(ReferenceMethod):
    """Good and bad answers weigh the same in all, however unequal their numbers."""

    units = {"loss": "answers", "accuracy": "answers", "margin": "answers"}

    def setup(self) -> None:
        self.label_counts: Counter[bool] = Counter()
        self.kl = 0.0  # the step's reference point

    def encode(self, record: Record) -> Iterator[Example]:
        for example in super().encode(record):
            self.label_counts.update(i in example.best for i in range(len(example.sequences)))
            yield example

    def iter_notes(self) -> Iterator[str]:
        yield f"{self.label_counts[True]:,} answers are marked good, and {self.label_counts[False]:,} bad."
        yield from super().iter_notes()

    @torch.no_grad()
    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        if len(self.label_counts) < 2:
            raise Refused("KTO needs both good and bad answers. With good ones alone, use SFT.")
        self.kl = self._estimate_kl(self.ranks.gather(examples)) if self.trained else 0.0
        return examples

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        logprobs, reference = self.compute_policy_and_reference_logprobs(examples, pack)
        good = build_best_mask(examples, pack.device)
        margins = losses.compute_kto_margins(logprobs - reference, good, self.kl, self.settings.beta)
        half = self.label_counts.total() / 2
        weights = torch.where(good, half / self.label_counts[True], half / self.label_counts[False])
        return {
            "loss": pack.sum_per_example(weights * losses.compute_kto_loss(margins)),
            "accuracy": pack.sum_per_example((margins.sign() + 1) / 2),
            "margin": pack.sum_per_example(margins),
        }

    def _estimate_kl(self, batch: list[Example]) -> float:
        """The mean log-ratio of answers under another record's prompt, which is not allowed below zero."""
        if len(batch) < 2:
            return 0.0
        mismatched = [
            Example(
                [
                    self._swap_answer(sequence, other.sequences[i % len(other.sequences)])
                    for i, sequence in enumerate(example.sequences)
                ]
            )
            for example, other in zip(batch, batch[-1:] + batch[:-1], strict=True)
        ]

        def sum_log_ratios(group: list[Example], pack: Pack) -> float:
            with self.student.switch_to_reference() as original:
                reference = original.compute_logprobs(pack)
            return float((self.student.compute_logprobs(pack) - reference).sum())

        total = self.ranks.sum(
            {"total": sum(self.batcher.map_micro_batches(self.ranks.select_local(mismatched), sum_log_ratios))}
        )["total"]
        return max(0.0, total / sum(len(example.sequences) for example in batch))

    def _swap_answer(self, sequence: TokenSequence, other: TokenSequence) -> TokenSequence:
        prompt = sequence.ids[: sequence.reads[0] + 1].tolist()
        return TokenSequence.from_prompt_and_answer(prompt, other.labels[: self.builder.limit - len(prompt)].tolist())
