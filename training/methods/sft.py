"""Supervised fine-tuning: next-token prediction, of answers or of plain text."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from training.data.answer_format import normalize_answers
from training.data.packing import Example, Pack, TokenSequence
from training.methods.language import LanguageMethod
from training.model.logprobs import MIN_ROWS
from training.records import Record


class Sft(LanguageMethod):
    """With `task.answer_format`, it also measures how many held-out answers greedy decoding gets exactly right."""

    units = {"loss": "tokens"}

    def setup(self) -> None:
        self.stops_by_accuracy = bool(self.task.answer_format)
        self.held_out_units = {"accuracy": "records"}
        # For a closed set of labels: the start of an answer -> the tokens that constrained decoding allows next.
        self.next_tokens: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)

    def encode(self, record: Record) -> Iterator[Example]:
        if any(response.reasoning for response in record.responses):
            self.stops_by_accuracy = False  # Teacher forcing cannot tell what follows the model's own reasoning.
        if self.task.answer_format:
            record = normalize_answers(record, self.task.answer_format)
        for example in super().encode(record):
            if "labels" in self.task.answer_format:
                self._add_labels(example)
            yield example

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        hidden = self.student.compute_hidden_states(pack)
        logprobs = self.student.compute_logprobs(pack, hidden)
        metrics = {"loss": -pack.sum_per_example(pack.sum_per_sequence(logprobs))}
        if self.stops_by_accuracy and not torch.is_grad_enabled():
            is_wrong = self._predict_tokens(pack, hidden) != pack.labels
            metrics["accuracy"] = (pack.sum_per_example(pack.sum_per_sequence(is_wrong)) == 0).float()
        return metrics

    def _add_labels(self, example: Example) -> None:
        for sequence in example.sequences:
            for prefix, token in zip(_iter_answer_prefixes(sequence), sequence.labels.tolist(), strict=True):
                self.next_tokens[prefix].add(token)

    def _predict_tokens(self, pack: Pack, hidden: Tensor) -> Tensor:
        """Return the likeliest allowed token at each read of `pack`, given the expected tokens before it."""
        chunks = hidden[pack.to_tensor(pack.rows)].split(MIN_ROWS)
        rows = (row for chunk in chunks for row in self.student.compute_logits(chunk))
        if not self.next_tokens:
            return torch.stack([row.argmax() for row in rows])
        prefixes = (prefix for sequence in pack.sequences for prefix in _iter_answer_prefixes(sequence))
        predictions = []
        for row, prefix in zip(rows, prefixes, strict=True):
            allowed = pack.to_tensor(sorted(self.next_tokens[prefix]))
            predictions.append(allowed[row[allowed].argmax()])
        return torch.stack(predictions)


def _iter_answer_prefixes(sequence: TokenSequence) -> Iterator[tuple[int, ...]]:
    """For each read of `sequence`, yield the tokens that precede it in the same assistant turn."""
    turn_starts = np.flatnonzero(np.diff(sequence.reads) > 1) + 1
    for turn in np.split(sequence.labels, turn_starts):
        tokens = turn.tolist()
        yield from (tuple(tokens[:length]) for length in range(len(tokens)))
