"""Text classification on an encoder, for few or many examples of each label.

1. Each label's vector starts at the mean embedding of its examples (Snell et al., 2017).
2. The encoder is fine-tuned with an additive cosine margin (Wang et al., 2018).
3. Its weights are averaged with the pretrained ones, if held-out examples favour that (Wortsman et al., 2022).
4. A kernel head replaces the label vectors, and is calibrated on held-out examples.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from inference.encoder.bert import Bert
from inference.encoder.classifier import ClassifierHead, get_input_text
from training import verdict
from training.config.task import TrainingTask
from training.data.answer_format import AnswerFormat, check_labels, get_label
from training.data.examples import UnusableRecordError
from training.data.packing import Example, Pack, TokenSequence
from training.methods import kernel_head
from training.methods.base import Method
from training.model.classifier import TrainableClassifier
from training.model.ranks import Ranks
from training.records import Record

COSINE_SCALE = 12.0  # from cosines to logits, in training
MARGIN = 0.1  # subtracted from the correct label's cosine in training
TOKEN_DROPOUT = 0.1
MAX_PROTOTYPE_EXAMPLES = 16  # of each label
MAX_SUPPORT_EXAMPLES = 10_000  # The kernel matrix takes their square in memory.
MAX_AVERAGING_EXAMPLES = 3000  # With more, fine-tuning overfits little, and embedding them again takes long.
_WORD_BOUNDARY = re.compile(r"[_./:-]+|(?<=[a-z])(?=[A-Z])")


class Classification(Method[TrainableClassifier]):
    units = {"loss": "records", "accuracy": "records"}
    stops_by_accuracy = True

    @classmethod
    def load_model(cls, task: TrainingTask, training: Sequence[Record], ranks: Ranks) -> TrainableClassifier:
        label_counts = Counter(label for record in training if (label := get_label(record)))
        check_labels(label_counts)
        torch.manual_seed(task.settings.seed)  # A pooler that the checkpoint lacks is drawn while loading.
        encoder = _load_encoder(task)
        dtype = getattr(torch, task.plan.precision)
        return TrainableClassifier(encoder, label_counts, task.settings.max_length, dtype, ranks.device)

    def setup(self) -> None:
        self.label_indices = {label: index for index, label in enumerate(self.student.labels)}
        self.truncated_count = 0
        # A label's name, such as "card_arrival", is one more example of it.
        self.name_examples = {
            index: self._build_example(_WORD_BOUNDARY.sub(" ", label), index)
            for label, index in self.label_indices.items()
            if sum(map(str.isalpha, label)) > 1
        }

    def encode(self, record: Record) -> Iterator[Example]:
        text, label = get_input_text(record.context), get_label(record)
        if not text.strip():
            raise UnusableRecordError("have no user message")
        if label is None:
            raise UnusableRecordError("have no label, or several")
        if label not in self.label_indices:
            raise UnusableRecordError("have a label that no training record has")
        example = self._build_example(text, self.label_indices[label])
        self.truncated_count += example.size == self.student.max_length
        yield example

    def iter_notes(self) -> Iterator[str]:
        counts = self.student.label_counts
        size_range = f"{min(counts.values()):,} to {max(counts.values()):,}"
        yield f"There are {len(counts):,} labels, with {size_range} examples each."
        if self.truncated_count:
            yield f"Truncated {self.truncated_count:,} of the texts at {self.student.max_length:,} tokens."

    @torch.no_grad()
    def initialize(self, examples: Sequence[Example]) -> None:
        selected = self._select_balanced(examples, MAX_PROTOTYPE_EXAMPLES * len(self.student.labels))
        embeddings, label_indices = self._embed(selected)
        prototypes = embeddings.new_zeros(self.student.label_vectors.shape).index_add_(0, label_indices, embeddings)
        self.student.label_vectors.copy_(functional.normalize(prototypes))

    def prepare(self, examples: list[Example], step: int | None) -> list[Example]:
        if step is None:
            return examples
        prepared = []
        for example in examples:
            generator = np.random.default_rng([self.settings.seed, step, example.number])
            prepared.append(_drop_tokens(example, generator))
            index = _get_label_index(example)
            label_count = self.student.label_counts[self.student.labels[index]]
            if index in self.name_examples and generator.random() < 1 / label_count:  # about once in each epoch
                prepared.append(self.name_examples[index])
        return prepared

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        logits = self._compute_logits([sequence.ids for sequence in pack.sequences])
        is_correct = logits.argmax(1) == pack.labels
        if torch.is_grad_enabled():
            logits = logits - COSINE_SCALE * MARGIN * functional.one_hot(pack.labels, logits.shape[1])
        return {"loss": functional.cross_entropy(logits, pack.labels, reduction="none"), "accuracy": is_correct.float()}

    @torch.no_grad()
    def finalize(self, examples: Sequence[Example], held_out: Sequence[Example]) -> Iterator[str]:
        support = self._select_balanced(examples, MAX_SUPPORT_EXAMPLES)
        self.student.head, loss = self._fit_head(support, held_out)
        if not held_out:
            yield "No record is held out, so the probabilities are not calibrated."
            return
        if len(examples) <= MAX_AVERAGING_EXAMPLES:
            yield self._try_weight_averaging(support, held_out, loss)
        yield f"Calibrated the probabilities on {len(held_out):,} held-out examples."

    def _try_weight_averaging(self, support: Sequence[Example], held_out: Sequence[Example], tuned_loss: float) -> str:
        """Average the tuned and the pretrained weights, unless that raises the loss. Return a line for the log."""
        model = self.student.model
        tuned = {name: weight.to("cpu", copy=True) for name, weight in model.state_dict().items()}
        pretrained = _load_encoder(self.task).model.state_dict()
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.lerp_(pretrained[name].to(parameter.device), 0.5)
        head, loss = self._fit_head(support, held_out)
        effect = f"takes the held-out loss from {tuned_loss:.3f} to {loss:.3f}"
        if loss < tuned_loss:
            self.student.head = head
            return f"Averaged the tuned and the pretrained weights, which {effect}."
        model.load_state_dict(tuned)
        return f"Kept the tuned weights: averaging them with the pretrained ones {effect}."

    @torch.no_grad()
    def sample_answers(self, records: Sequence[Record]) -> dict[str, str]:
        all_texts = dict.fromkeys(get_input_text(record.context) for record in records)
        texts = [text for text in all_texts if text.strip()][: verdict.COMPARED_ANSWERS]
        if not self.trained:
            return dict.fromkeys(texts, "(no label)")
        logits = self._compute_logits([self.student.encode_text(text) for text in texts])
        return {text: self.student.labels[index] for text, index in zip(texts, logits.argmax(1).tolist(), strict=True)}

    def get_answer_format(self) -> AnswerFormat:
        return {"labels": self.student.labels}

    def _compute_logits(self, inputs: list[np.ndarray]) -> Tensor:
        student = self.student
        if student.head is None:
            return COSINE_SCALE * student.compute_cosines(inputs)
        return student.head.compute_logits(student.embed(inputs)).to(student.device)

    def _fit_head(self, support: Sequence[Example], held_out: Sequence[Example]) -> tuple[ClassifierHead, float]:
        """Return a head for the encoder as it is now, and its loss on `held_out`, which also calibrate it."""
        head = kernel_head.fit_head(*self._embed(support), self.student.labels, self.student.max_length)
        return kernel_head.calibrate_head(head, *self._embed(held_out)) if held_out else (head, 0.0)

    def _embed(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Return the normalized embeddings and the label indices of `examples`, on the CPU and in one order."""

        def embed_pack(_: list[Example], pack: Pack) -> tuple[Tensor, Tensor]:
            embeddings = self.student.embed([sequence.ids for sequence in pack.sequences])
            return functional.normalize(embeddings).cpu(), pack.labels.cpu()

        embeddings, label_indices = zip(*self.batcher.map_micro_batches(examples, embed_pack), strict=True)
        return torch.cat(embeddings), torch.cat(label_indices)

    def _select_balanced(self, examples: Sequence[Example], max_count: int) -> list[Example]:
        """Return the labels' names and `examples`, up to `max_count` in all, taking one of each label in turn."""
        counts: Counter[int] = Counter()
        ranked = []
        for example in [*self.name_examples.values(), *examples]:
            counts[_get_label_index(example)] += 1
            ranked.append((counts[_get_label_index(example)], example))
        return [example for _, example in sorted(ranked, key=itemgetter(0))[:max_count]]

    def _build_example(self, text: str, label_index: int) -> Example:
        reads, labels = np.zeros(1, np.int32), np.array([label_index], np.int32)
        return Example([TokenSequence(self.student.encode_text(text), reads, labels)])


def _load_encoder(task: TrainingTask) -> Bert:
    assert task.model is not None
    return Bert.load(task.model.model_copy(update={"dtype": "float32"}), transformers.AutoModel)


def _get_label_index(example: Example) -> int:
    return int(example.sequences[0].labels[0])


def _drop_tokens(example: Example, generator: np.random.Generator) -> Example:
    """Return `example` without a random TOKEN_DROPOUT of its tokens. The special tokens and one other always stay."""
    [sequence] = example.sequences
    is_kept = generator.random(len(sequence.ids)) >= TOKEN_DROPOUT
    is_kept[[0, -1]] = True
    if not is_kept[1:-1].any():
        return example
    return Example([replace(sequence, ids=sequence.ids[is_kept])], number=example.number)
