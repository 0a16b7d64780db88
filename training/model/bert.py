"""A BERT-style model under training, with a forward pass that computes only what the loss reads."""

from collections import Counter
from collections.abc import Iterable
from itertools import groupby, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import trainers
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from inference.encoder.bert import Bert
from training.config.settings import SIZES, Settings

HEAD_WIDTH = 64
CONTEXT_LENGTH = 512
FREQUENCY_SAMPLE = 20_000  # texts
FREQUENCIES, POSITION_SCALE, SHARPNESS = 16, 0.06, 2.0  # of a new model's first attention layer
BERT_LAYER_MODEL_TYPES = ("bert", "roberta", "xlm-roberta", "camembert")  # the model types whose modules are BERT's


def create_bert_model(settings: Settings, tokenizer: Any, auto_class: Any, texts: Iterable[str]) -> Any:
    """It starts out predicting word frequencies. Left to learn them, its layers collapse to one output for all."""
    width, layers, _ = SIZES[settings.from_scratch]
    config = transformers.BertConfig(
        vocab_size=len(tokenizer),
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // HEAD_WIDTH,
        max_position_embeddings=max(CONTEXT_LENGTH, settings.max_length),
        pad_token_id=tokenizer.pad_token_id,
    )
    model = auto_class.from_config(config).eval()
    sample = tokenizer(list(islice(texts, FREQUENCY_SAMPLE)) or [""], add_special_tokens=False, verbose=False)
    counts = 1 + np.bincount([token for ids in sample["input_ids"] for token in ids], minlength=len(tokenizer))
    model.get_output_embeddings().bias.data.copy_(torch.from_numpy(np.log(counts / counts.sum())))
    _init_local_attention(model.base_model)
    return model


@torch.no_grad()
def _init_local_attention(model: Any) -> None:
    """Start each head of the first layer looking at one neighbour: the token before, the one after, and so on.

    From BERT's own initialization, thousands of steps pass before the loss falls below that of word frequencies.
    The first dimensions of the embeddings get sinusoidal positions, so that a shift by an offset is a rotation.
    """
    embeddings, attention, used = model.embeddings, model.encoder.layer[0].attention.self, 2 * FREQUENCIES
    frequencies = 1.5 * torch.logspace(0, -1.7, FREQUENCIES)
    positions = embeddings.position_embeddings.weight.zero_()
    angles = torch.arange(len(positions))[:, None] * frequencies
    positions[:, :used] = torch.cat([angles.cos(), angles.sin()], 1) * POSITION_SCALE
    embeddings.word_embeddings.weight[:, :used] = 0
    embeddings.token_type_embeddings.weight.zero_()
    for head in range(attention.num_attention_heads):
        offset = (head // 2 + 1) * (1 if head % 2 else -1)
        cos, sin = (offset * frequencies).cos().diag(), (offset * frequencies).sin().diag()
        rows = slice(head * HEAD_WIDTH, head * HEAD_WIDTH + used)
        attention.query.weight[rows, :used] = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
        attention.key.weight[rows, :used] = SHARPNESS * torch.eye(used)


def train_wordpiece_tokenizer(texts: Iterable[str], size: int) -> Any:
    """Uncased WordPiece. The same texts always give the same ids, which resuming and several ranks depend on."""
    blank, texts = transformers.BertTokenizer(strip_accents=False), list(texts)
    core, counts = blank.backend_tokenizer, Counter[str]()
    for text in texts:
        counts.update(core.normalizer.normalize_str(text).replace(" ", ""))
    alphabet = sorted(letter for letter, _ in counts.most_common(size // 4))
    special = sorted(blank.get_vocab(), key=blank.convert_tokens_to_ids)
    trainer = trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=2,
        special_tokens=[*special, *(f"##{letter}" for letter in alphabet)],  # or it numbers these in hash order
        initial_alphabet=alphabet,
        limit_alphabet=len(alphabet),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    vocabulary = core.get_vocab(with_added_tokens=False)
    return transformers.BertTokenizer(vocab=vocabulary, strip_accents=False)


class TrainableBert:
    """Dropout is off, as in every method, so that a resumed run equals an unbroken one."""

    shares_prefixes = checkpointing = False
    new_head = False  # the checkpoint had none for masked words

    def __init__(self, encoder: Bert, dtype: torch.dtype, device: torch.device) -> None:
        self.encoder, self.dtype, self.device = encoder, dtype, device
        self.model, self.tokenizer = encoder.model.to(device), encoder.tokenizer

    def get_trainable_parameters(self) -> dict[str, nn.Parameter]:
        return dict(self.model.named_parameters())

    def enable_checkpointing(self) -> None:
        self.checkpointing = True

    def save(self, directory: Path) -> None:
        self.encoder.save(directory)

    def get_model_info(self) -> dict[str, Any]:
        parameters, context_length = self.model.num_parameters(), self.encoder.context_length
        return {"parameters": parameters, "context_length": context_length, "logprobs": False}

    def compute_logits(
        self, inputs: list[np.ndarray], segments: list[np.ndarray], reads: list[np.ndarray]
    ) -> tuple[Tensor, Tensor | None]:
        """Of the words at the positions `reads` of each input, and of next-sentence prediction if there is a head."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.model.config.model_type not in BERT_LAYER_MODEL_TYPES:
                return self._forward_padded(inputs, reads), None
            hidden, first = self._forward_unpadded(inputs, segments, reads)
            if isinstance(self.model, transformers.BertForPreTraining):
                return self.model.cls(hidden, self.model.bert.pooler(first[:, None]))
            return (self.model.cls if hasattr(self.model, "cls") else self.model.lm_head)(hidden), None

    def embed(self, inputs: list[np.ndarray]) -> Tensor:
        """Return the pooled vector of each input, as `Bert.embed_token_ids` does: (inputs, width)."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            if self.model.config.model_type not in BERT_LAYER_MODEL_TYPES:
                return self.encoder.embed_token_ids([ids.tolist() for ids in inputs])
            segments = [np.zeros_like(ids) for ids in inputs]
            hidden, first = self._forward_unpadded(inputs, segments, [np.arange(len(ids)) for ids in inputs])
        if self.encoder.pooling == "cls":
            return first.float()
        return torch.stack([states.mean(0) for states in hidden.float().split([len(ids) for ids in inputs])])

    def _forward_unpadded(
        self, inputs: list[np.ndarray], segments: list[np.ndarray], reads: list[np.ndarray]
    ) -> tuple[Tensor, Tensor]:
        """The last layer's output at `reads` and at each input's first token. All inputs lie end to end in one row."""
        base, config = self.model.base_model, self.model.config
        order = sorted(range(len(inputs)), key=lambda i: len(inputs[i]))  # Those of one length attend as one batch.
        lengths = [len(inputs[i]) for i in order]
        starts = np.empty(len(inputs), int)
        starts[order] = np.cumsum(lengths) - lengths
        rows = self._concatenate([*(start + positions for start, positions in zip(starts, reads, strict=True)), starts])
        first_position = 0 if config.model_type == "bert" else config.pad_token_id + 1
        hidden = base.embeddings(
            input_ids=self._concatenate([inputs[i] for i in order])[None],
            token_type_ids=self._concatenate([segments[i] for i in order])[None],
            position_ids=self._concatenate([first_position + np.arange(length) for length in lengths])[None],
        )[0].to(self.dtype)
        batches = [(len(list(same)), length) for length, same in groupby(lengths)]
        for layer in base.encoder.layer:
            arguments = layer, hidden, batches, rows if layer is base.encoder.layer[-1] else None
            hidden = (
                checkpoint(_forward_layer, *arguments, use_reentrant=False)
                if self.checkpointing
                else _forward_layer(*arguments)
            )
        return hidden[: -len(inputs)], hidden[-len(inputs) :]

    def _forward_padded(self, inputs: list[np.ndarray], reads: list[np.ndarray]) -> Tensor:
        """Any other architecture runs as transformers has it, but its head sees only the positions that are read."""
        padded = self.tokenizer.pad({"input_ids": [ids.tolist() for ids in inputs]}, return_tensors="pt")
        rows = self._concatenate([i * padded["input_ids"].shape[1] + positions for i, positions in enumerate(reads)])

        def select(module: nn.Module, arguments: Any, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[None, rows]

        with self.model.base_model.register_forward_hook(select):
            return self.model(**padded.to(self.device)).logits[0]

    def _concatenate(self, parts: list[np.ndarray]) -> Tensor:
        return torch.as_tensor(np.concatenate(parts), dtype=torch.long, device=self.device)


def _forward_layer(layer: Any, hidden: Tensor, batches: list[tuple[int, int]], rows: Tensor | None) -> Tensor:
    """A BertLayer over (tokens, width), which holds `batches` of (count, length). With `rows`, only those come out."""
    attention, heads = layer.attention.self, layer.attention.self.num_attention_heads
    sizes = [count * length for count, length in batches]
    parts = [linear(hidden).split(sizes) for linear in (attention.query, attention.key, attention.value)]
    mixed = []
    for (count, length), *projections in zip(batches, *parts, strict=True):
        query, key, value = (part.view(count, length, heads, -1).transpose(1, 2) for part in projections)
        mixed.append(_attend(query, key, value).transpose(1, 2).reshape(count * length, -1))
    context = torch.cat(mixed)
    if rows is not None:
        context, hidden = context.index_select(0, rows), hidden.index_select(0, rows)
    hidden = layer.attention.output(context, hidden).to(hidden.dtype)
    return layer.output(layer.intermediate(hidden), hidden).to(hidden.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """On a CPU, torch's fused attention is up to six times slower in bfloat16 than in float32.

    Plain products in bfloat16 beat both, but only over a batch that repays compiling them for its shape.
    """
    if query.device.type != "cpu" or query.dtype == torch.float32:
        return functional.scaled_dot_product_attention(query, key, value)
    with torch.autocast("cpu", enabled=False):
        if len(query) >= 8:
            return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
        return functional.scaled_dot_product_attention(query.float(), key.float(), value.float()).to(query.dtype)
