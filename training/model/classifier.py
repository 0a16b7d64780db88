"""An encoder under training as a classifier: with one vector for each label at first, and a kernel head at the end."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from inference.encoder.bert import Bert
from inference.encoder.classifier import ClassifierHead, encode_text
from training.model.bert import BERT_LAYER_MODEL_TYPES, TrainableBert


class TrainableClassifier(TrainableBert):
    """The embeddings stay frozen: few examples cover little of the vocabulary, and they are half of a small encoder."""

    def __init__(
        self, encoder: Bert, label_counts: Counter[str], max_length: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        super().__init__(encoder, dtype, device)
        self.label_counts, self.labels = label_counts, sorted(label_counts)
        self.max_length = min(max_length or encoder.context_length, encoder.context_length)
        self.head: ClassifierHead | None = None  # fitted after the last step
        self.label_vectors = nn.Parameter(torch.zeros(len(self.labels), self.model.config.hidden_size, device=device))
        self.shares_prefixes = self.model.config.model_type in BERT_LAYER_MODEL_TYPES  # These need no padding.
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(not name.startswith(("embeddings.", "pooler.")))

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        parameters = {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        return parameters | {"label_vectors": self.label_vectors}

    def encode_text(self, text: str) -> np.ndarray:
        return np.array(encode_text(self.tokenizer, text, self.max_length), np.int32)

    def compute_cosines(self, inputs: list[np.ndarray]) -> Tensor:
        """Return the cosine between each input's embedding and each label's vector: (inputs, labels)."""
        return normalize(self.embed(inputs)) @ normalize(self.label_vectors).T

    def save(self, directory: Path) -> None:
        super().save(directory)
        assert self.head is not None
        self.head.save(directory)

    def get_model_info(self) -> dict[str, Any]:
        return super().get_model_info() | {"context_length": self.max_length, "chat_template": True, "logprobs": True}
