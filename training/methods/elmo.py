"""Training an ELMo from scratch. The loss is the mean of the two directions' cross-entropies (Peters et al. 2018)."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from inference.encoder.elmo import CONTEXT_LENGTH, SPECIAL, UNKNOWN, BiLm, Elmo, tokenize
from inference.errors import Refused
from training.config.settings import SIZES
from training.config.task import TrainingTask
from training.data.examples import UnusableRecordError
from training.data.packing import Example, Pack, TokenSequence
from training.data.text import iter_texts, sample_mask_predictions, split_windows
from training.methods.base import Method
from training.model.ranks import Ranks
from training.records import Record

MIN_COUNT = 2  # A rarer word is still read by its spelling, but is predicted as the unknown word.


class TrainableElmo:
    shares_prefixes = checkpointing = False

    def __init__(self, model: BiLm, dtype: torch.dtype, device: torch.device) -> None:
        self.model, self.dtype, self.device = model.to(device), dtype, device

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    def enable_checkpointing(self) -> None:
        self.checkpointing = True

    def compute_logprobs(self, texts: list[list[str]], labels: Tensor) -> Tensor:
        """Of each word from its left and from its right: (2, words)."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            predict = self.model.compute_predictor_states
            states = checkpoint(predict, texts, use_reentrant=False) if self.checkpointing else predict(texts)
        return self.model.softmax(torch.cat(states), labels.repeat(2)).output.view(2, -1)

    def save(self, directory: Path) -> None:
        self.model.save(directory)

    def get_model_info(self) -> dict[str, Any]:
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        return {
            "parameters": parameters,
            "context_length": CONTEXT_LENGTH,
            "logprobs": False,
            "serving_path": Elmo.family,
        }


class ElmoTraining(Method[TrainableElmo]):
    units = {"loss": "tokens"}

    @classmethod
    def load_model(cls, task: TrainingTask, training: Sequence[Record], ranks: Ranks) -> TrainableElmo:
        width, _, size = SIZES[task.settings.from_scratch]
        counts = Counter(word for text in iter_texts(training) for word in tokenize(text)[0])
        common = {word: count for word, count in counts.most_common(size - len(SPECIAL)) if count >= MIN_COUNT}
        if not common:
            raise Refused("There is too little text to train on: no word occurs twice outside the held-out records.")
        torch.manual_seed(task.settings.seed)
        model = BiLm([*SPECIAL, *common], width)
        frequencies = torch.tensor([counts.total() - sum(common.values()) + 1, 1, 1, *common.values()])
        model.unigram_logprobs.copy_((frequencies / frequencies.sum()).log())
        return TrainableElmo(model, getattr(torch, task.plan.precision), ranks.device)

    def encode(self, record: Record) -> Iterator[Example]:
        texts = [words for text in iter_texts([record]) if (words := tokenize(text)[0])]
        if not texts:
            raise UnusableRecordError("have no text")
        word_ids = self.student.model.ids
        for words in texts:
            ids = np.array([word_ids.get(word, word_ids[UNKNOWN]) for word in words], np.int32)
            for window in split_windows(len(words), self.settings.max_length):
                sequence = TokenSequence(ids[window], np.arange(len(ids[window]), dtype=np.int32), ids[window])
                yield Example([sequence], extra={"text": " ".join(words[window])})

    def measure(self, examples: list[Example], pack: Pack) -> dict[str, Tensor]:
        logprobs = self.student.compute_logprobs(
            [example.extra["text"].split(" ") for example in examples], pack.labels
        )
        return {"loss": -pack.sum_per_sequence(logprobs.mean(0))}

    def sample_answers(self, records: Sequence[Record]) -> dict[str, str]:
        return sample_mask_predictions(Elmo("The model", self.student.model), records)
