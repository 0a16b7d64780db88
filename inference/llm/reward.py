"""Reward models: a decoder or a BERT-style encoder with a head that gives one score to a reply."""

import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from inference.architecture import get_context_length, is_encoder
from inference.backend import Backend
from inference.errors import Refused
from inference.llm import adapters, loading
from inference.llm.chat_format import ChatFormat, Prompt
from inference.protocol import Count, Describe, ModelInfo, ModelSource, ModelSpec, RewardRequest
from inference.sources import fetch

Encoded = tuple[list[int], list[int]]  # token ids, and the segment ids of an encoder that has them
BATCH_TOKENS = 1024
ADAPTER_CACHE_SIZE = 8


def load_classifier(source: ModelSource, dtype: torch.dtype | str, **extra: Any) -> Any:
    """The model with a head of one output, which is new unless the files hold one."""
    return loading.load_model(source, dtype, AutoModelForSequenceClassification, num_labels=1, **extra)


class RewardFormat:
    """The ids by which a reply is scored, in training and in serving. They are what plain transformers would read."""

    def __init__(self, chat: ChatFormat, config: Any) -> None:
        self.chat = chat
        self.encoder = is_encoder(config)
        self.limit = min(get_context_length(config), chat.tokenizer.model_max_length)
        self._padding = getattr(config, "pad_token_id", None)
        self._closing: list[int] = []  # what the template puts after the end-of-turn token
        if chat.has_template and not self.encoder:
            ids = chat.encode_conversation(
                [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
            )
            if chat.end_of_turn in ids:
                self._closing = ids[len(ids) - ids[::-1].index(chat.end_of_turn) :]

    def encode(self, context: Prompt, texts: Sequence[str], limit: int | None = None) -> list[Encoded]:
        """Where they do not fit together, the context and the reply each keep at least half of the room."""
        limit = min(limit or self.limit, self.limit)
        if self.encoder:
            return [self._encode_pair(context, text, limit) for text in texts]
        prompt = self.chat.encode_prompt(context)
        closing = self._closing if context and not isinstance(context, str) else []
        encoded: list[Encoded] = []
        for text in texts:
            reply = (self.chat.encode_response(context, text) + closing)[: max(limit - len(prompt), limit // 2)]
            ids = (prompt + reply)[-limit:]
            while len(ids) > 1 and ids[-1] == self._padding:  # transformers reads the last token that is not padding.
                ids.pop()
            encoded.append((ids, []))
        return encoded

    def _encode_pair(self, context: Prompt, text: str, limit: int) -> Encoded:
        if not isinstance(context, str):
            context = "\n\n".join(message["content"] for message in context)
        parts = (context, text) if context else (text,)
        encoding = self.chat.tokenizer(*parts, truncation=True, max_length=limit, split_special_tokens=True)
        return encoding["input_ids"], encoding.get("token_type_ids", [])


def classify(model: Any, items: Sequence[tuple[Any, Any]]) -> Tensor:
    """The scores of encoded replies, from one padded batch."""

    def pad_rows(rows: Sequence[Any], padding_value: int = 0) -> Tensor:
        tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=padding_value).to(model.device)

    ids, segments = zip(*items, strict=True)
    mask = pad_rows([[1] * len(row) for row in ids])
    inputs = {"input_ids": pad_rows(ids, getattr(model.config, "pad_token_id", None) or 0), "attention_mask": mask}
    if is_encoder(model.config):
        return (
            model(**inputs, **({"token_type_ids": pad_rows(segments)} if len(segments[0]) else {})).logits[:, 0].float()
        )
    hidden = model.base_model(**inputs, use_cache=False).last_hidden_state
    return model.score(hidden[torch.arange(len(ids)), mask.sum(1) - 1])[:, 0].float()


class RewardBackend(Backend):
    """One base model, and the adapters that make reward models of it."""

    def __init__(self, spec: ModelSpec, device: torch.device | None = None) -> None:
        self.model = load_classifier(spec.source, loading.select_dtype(spec.dtype)).to(device or loading.get_device())
        self.format = RewardFormat(loading.load_format(spec.source), self.model.config)
        self.memory_bytes = self.model.get_memory_footprint()
        self._has_head = loading.measure(spec.source).reward_head
        read = partial(adapters.read, shapes=adapters.get_adaptable_shapes(self.model), device=self.model.device)
        self._read_adapter = lru_cache(ADAPTER_CACHE_SIZE)(read)
        self._lock = threading.Lock()

    def describe(self, query: Describe) -> ModelInfo:
        self.score_replies(query.model, [("", "Hello")])
        return ModelInfo(
            context_length=self.format.limit,
            chat_template=self.format.chat.has_template,
            logprobs=False,
            parameters=self.model.num_parameters(),
            memory_bytes=self.memory_bytes,
            device=str(self.model.device),
            serving_path="transformers",
        )

    def count(self, query: Count) -> int:
        with self._lock:
            return len(self.format.chat.encode_prompt(query.prompt))

    def rate(self, query: RewardRequest) -> list[float]:
        return self.score_replies(query.model, [(item.context, item.text) for item in query.items])

    def score_replies(self, spec: ModelSpec, replies: Sequence[tuple[Prompt, str]]) -> list[float]:
        with self._lock:
            encoded = [self.format.encode(context, [text])[0] for context, text in replies]
        waiting = sorted(range(len(encoded)), key=lambda i: -len(encoded[i][0]))
        scores = [0.0] * len(encoded)
        while waiting:
            size = max(1, BATCH_TOKENS // len(encoded[waiting[0]][0]))
            batch, waiting = waiting[:size], waiting[size:]
            with self._lock, torch.no_grad():  # Taken for each batch, so that a long request lets others in.
                values = self._classify(spec, [encoded[i] for i in batch])
            for i, value in zip(batch, values.tolist(), strict=True):
                scores[i] = value
        return scores

    def _classify(self, spec: ModelSpec, items: list[Encoded]) -> Tensor:
        if spec.adapter:
            with adapters.apply_adapter(self.model, self._read_adapter(fetch(spec.adapter))):
                return classify(self.model, items)
        if not self._has_head:
            raise Refused(f"{spec.name} is not a reward model: it has no head that gives a score.")
        return classify(self.model, items)


def load(spec: ModelSpec) -> Backend:
    return RewardBackend(spec)


def estimate_bytes(spec: ModelSpec) -> int:
    measured = loading.measure(spec.source)
    output_layer = 0 if measured.tied else measured.vocabulary * measured.width  # The head takes its place.
    return (measured.parameters - output_layer) * loading.select_dtype(spec.dtype).itemsize
