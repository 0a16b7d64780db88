"""A text classifier: an encoder and a kernel head. It answers a chat request with a label.

Its directory is that of the encoder, with CONFIG_FILE and HEAD_FILE added.
"""

import asyncio
import json
import threading
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.functional import normalize

from inference.backend import Backend
from inference.encoder.backend import MAX_TOKEN_CHARACTERS
from inference.encoder.backend import estimate_bytes as estimate_bytes
from inference.encoder.bert import Bert
from inference.errors import Refused, Unsupported
from inference.llm import loading
from inference.messages import Message
from inference.protocol import Count, Delta, Describe, Event, Finish, Generate, ModelInfo, ModelSpec, Token

CONFIG_FILE, HEAD_FILE, FORMAT_VERSION = "classifier.json", "classifier.safetensors", 1
MAX_BATCH_SIZE = 64  # concurrent requests in one pass


def load(spec: ModelSpec) -> "ClassifierBackend":
    head = ClassifierHead.load(loading.locate(spec.source))
    return ClassifierBackend(Bert.load(spec, transformers.AutoModel), head)


def get_input_text(prompt: Sequence[Message] | str) -> str:
    """Return the text that is classified, in training and in serving: the last user message."""
    if isinstance(prompt, str):
        return prompt
    return next((message["content"] for message in reversed(prompt) if message["role"] == "user"), "")


def encode_text(tokenizer: Any, text: str, max_length: int) -> list[int]:
    """Return the token ids of `text`, truncated to `max_length`."""
    return tokenizer(text[: MAX_TOKEN_CHARACTERS * max_length], truncation=True, max_length=max_length)["input_ids"]


def compute_kernel(embeddings: Tensor, support: Tensor, gamma: float) -> Tensor:
    """Return the RBF kernel between each two unit vectors: (embeddings, support)."""
    return (embeddings @ support.T).sub_(1).mul_(gamma).exp_()


@dataclass(frozen=True)
class ClassifierHead:
    """The logits are a weighted sum of a text's similarity to training examples. Their softmax is calibrated."""

    labels: list[str]
    support: Tensor  # (examples, width): normalized embeddings
    coefficients: Tensor  # (examples, labels)
    gamma: float
    max_length: int  # tokens of the input that are read

    def compute_logits(self, embeddings: Tensor) -> Tensor:
        return compute_kernel(normalize(embeddings).cpu(), self.support, self.gamma) @ self.coefficients

    def save(self, directory: Path) -> None:
        config = {"format": FORMAT_VERSION, "labels": self.labels, "gamma": self.gamma, "max_length": self.max_length}
        (directory / CONFIG_FILE).write_text(json.dumps(config, indent=2))
        save_file({"support": self.support, "coefficients": self.coefficients.contiguous()}, directory / HEAD_FILE)

    @classmethod
    def load(cls, directory: Path) -> Self:
        try:
            config, tensors = json.loads((directory / CONFIG_FILE).read_bytes()), load_file(directory / HEAD_FILE)
            if (version := config["format"]) != FORMAT_VERSION:
                raise Refused(f"This classifier has format {version}, and this release reads {FORMAT_VERSION}.")
            labels = list(map(str, config["labels"]))
            support, coefficients = tensors["support"], tensors["coefficients"]
            head = cls(labels, support, coefficients, float(config["gamma"]), int(config["max_length"]))
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise Refused(f"The classifier in {directory} is damaged: {error!r:.200}") from None
        if coefficients.shape != (len(support), len(labels)):
            raise Refused(f"The classifier in {directory} is damaged: its labels do not match its coefficients.")
        return head


class ClassifierBackend(Backend):
    """The label is the reply's only token, so the reply's log-probability is the label's. Sampling does not apply."""

    def __init__(self, encoder: Bert, head: ClassifierHead) -> None:
        self.encoder, self.head = encoder, head
        tensors = [head.support, head.coefficients, *encoder.model.parameters()]
        self.memory_bytes = sum(tensor.nbytes for tensor in tensors)
        self._lock = threading.Lock()
        self._pending: deque[tuple[str, Future[tuple[Tensor, int]]]] = deque()

    def describe(self, query: Describe) -> ModelInfo:
        with self._lock:
            self._classify(["Hello"])
        return ModelInfo(
            context_length=self.head.max_length,
            chat_template=True,
            parameters=self.encoder.model.num_parameters(),
            memory_bytes=self.memory_bytes,
            device=self.encoder.model.device.type,
            serving_path=self.encoder.family,
        )

    def count(self, query: Count) -> int:
        with self._lock:
            return len(encode_text(self.encoder.tokenizer, get_input_text(query.prompt), self.head.max_length))

    async def generate(self, request: Generate) -> AsyncGenerator[Event, None]:
        if request.json_schema is not None or request.tool_choice not in ("auto", "none") or request.continue_last:
            raise Unsupported(f"{request.model.name} is a classifier, which only answers with one of its labels.")
        text = get_input_text(request.prompt)
        if not text.strip():
            raise Refused(f"{request.model.name} classifies the last user message, which is missing or empty.")
        future: Future[tuple[Tensor, int]] = Future()
        self._pending.append((text, future))
        await asyncio.to_thread(self._process_pending, future)
        logprobs, prompt_tokens = future.result()

        values, indices = logprobs.topk(min(max(1, request.logprobs or 0), len(logprobs)))
        ranking = [(self.head.labels[i], value) for i, value in zip(indices.tolist(), values.tolist(), strict=True)]
        label, logprob = ranking[0]
        tokens = [] if request.logprobs is None else [Token(label, logprob, ranking[: request.logprobs])]
        for index in range(request.n):
            yield Delta(index, label, tokens)
            yield Finish(index, "stop", prompt_tokens, completion_tokens=1)

    def _process_pending(self, future: Future) -> None:
        """Classify pending texts in batches, oldest first, until `future` is done."""
        with self._lock:
            while not future.done():
                batch = [self._pending.popleft() for _ in range(min(MAX_BATCH_SIZE, len(self._pending)))]
                try:
                    results = self._classify([text for text, _ in batch])
                except Exception as error:  # Raised again by each request of the batch.
                    for _, waiting in batch:
                        waiting.set_exception(error)
                else:
                    for (_, waiting), result in zip(batch, results, strict=True):
                        waiting.set_result(result)

    @torch.inference_mode()
    def _classify(self, texts: list[str]) -> list[tuple[Tensor, int]]:
        """Return each text's log-probabilities of all labels, and its token count."""
        inputs = [encode_text(self.encoder.tokenizer, text, self.head.max_length) for text in texts]
        logits = self.head.compute_logits(self.encoder.embed_token_ids(inputs))
        return list(zip(logits.log_softmax(-1), map(len, inputs), strict=True))
