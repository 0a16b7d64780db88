"""BERT and the other bidirectional models of transformers."""

import json
import re
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from inference import architecture
from inference.encoder.base import Encoder, TokenPredictions
from inference.errors import Refused, Unsupported
from inference.llm import loading
from inference.protocol import ModelSpec

WORD_LAYERS = 4  # a word's sense shows best in the last few layers (Devlin et al. 2019, table 7)
BATCH_TOKENS = 4096  # with padding
POOLING_FILE = "1_Pooling/config.json"  # as sentence-transformers writes it


def load_weights(spec: ModelSpec, auto_class: Any, dtype: torch.dtype) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint lacks, which can only belong to a head."""
    model, report = auto_class.from_pretrained(
        loading.locate(spec.source),
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    missing, prefix = set(report["missing_keys"]), "" if model.base_model is model else f"{model.base_model_prefix}."
    if missing_base_keys := [key for key in missing if key.startswith(prefix) and "pooler" not in key]:
        raise Refused(f"The files of {spec.name} lack some of its weights, such as {min(missing_base_keys)}.")
    return model.eval(), missing


def is_mlm_head_missing(missing: set[str]) -> bool:
    return any(not re.search("pooler|seq_relationship", key) for key in missing)


class Bert(Encoder):
    """A head that the checkpoint lacks would be random, so the questions that need it are refused."""

    model: Any

    def __init__(self, name: str, model: Any, tokenizer: Any, missing: set[str], pooling: str = "mean") -> None:
        self.name, self.model, self.tokenizer, self.pooling = name, model, tokenizer, pooling
        tokenizer.split_special_tokens = True
        has_head = model.base_model is not model and not is_mlm_head_missing(missing)
        self.has_mlm_head = has_head and tokenizer.mask_token_id is not None
        self.has_next_sentence_head = isinstance(model, transformers.BertForPreTraining) and not missing
        self.context_length = min(tokenizer.model_max_length, architecture.get_context_length(model.config))

    @classmethod
    def load(cls, spec: ModelSpec, auto_class: Any = None) -> Self:
        """Load the encoder with all its pretraining heads, or as `auto_class`."""
        auto_class = auto_class or _select_model_class(loading.load_config(spec.source))
        model, missing = load_weights(spec, auto_class, loading.select_dtype(spec.dtype or "float32"))
        settings = loading.locate(spec.source) / POOLING_FILE
        chosen = json.loads(settings.read_bytes()) if settings.exists() else {}
        pooling = "cls" if chosen.get("pooling_mode_cls_token") or chosen.get("pooling_mode") == "cls" else "mean"
        return cls(spec.name, model.to(loading.get_device()), loading.load_tokenizer(spec.source), missing, pooling)

    def save(self, directory: Path) -> None:
        self.model.save_pretrained(directory)
        self.tokenizer.save_pretrained(directory)
        pooling = {
            "word_embedding_dimension": self.model.config.hidden_size,
            "pooling_mode_cls_token": self.pooling == "cls",
            "pooling_mode_mean_tokens": self.pooling == "mean",
        }
        (directory / POOLING_FILE).parent.mkdir(exist_ok=True)
        (directory / POOLING_FILE).write_text(json.dumps(pooling, indent=2))

    def fill_masks(self, segments: list[str], count: int) -> list[TokenPredictions]:
        if not self.has_mlm_head:
            raise Unsupported(f"{self.name} has no head for masked words. It can compare sentences and words.")
        opening, *closing = self.tokenizer("")["input_ids"]
        ids, mask_positions = [opening], []
        for segment in segments[:-1]:
            ids += [*self.tokenizer.encode(segment.rstrip(), add_special_tokens=False), self.tokenizer.mask_token_id]
            mask_positions.append(len(ids) - 1)
        ids += [*self.tokenizer.encode(segments[-1], add_special_tokens=False), *closing]
        logits = self.model(**self._to_batch({"input_ids": ids}))[0][0, mask_positions]  # (masks, vocabulary)
        best = logits.float().softmax(-1).topk(min(count, logits.shape[-1]))
        return [
            [(self.tokenizer.decode([token]).strip(), p) for token, p in zip(tokens, probabilities, strict=True)]
            for tokens, probabilities in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def predict_next_sentence(self, first: str, second: str) -> float:
        if not self.has_next_sentence_head:
            return super().predict_next_sentence(first, second)
        output = self.model(**self._to_batch(self.tokenizer(first, second, return_token_type_ids=True)))
        return float(output.seq_relationship_logits[0].float().softmax(-1)[0])

    def embed_sentences(self, texts: list[str], max_tokens: int | None = None) -> tuple[Tensor, int]:
        encoded = self.tokenizer(texts, verbose=False, truncation=bool(max_tokens), max_length=max_tokens)["input_ids"]
        self.check_length(max(map(len, encoded)))
        return self.embed_token_ids(encoded), sum(map(len, encoded))

    def embed_token_ids(self, encoded: list[list[int]]) -> Tensor:
        """Return each input's pooled vector. Batches hold inputs of similar length, so that little is padding."""
        pending = sorted(range(len(encoded)), key=lambda i: -len(encoded[i]))
        vectors: dict[int, Any] = {}
        while pending:
            size = max(1, BATCH_TOKENS // len(encoded[pending[0]]))
            batch, pending = pending[:size], pending[size:]
            inputs = self.tokenizer.pad({"input_ids": [encoded[i] for i in batch]}, return_tensors="pt")
            hidden = self.model.base_model(**inputs.to(self.model.device)).last_hidden_state.float()
            weights = inputs["attention_mask"][..., None]
            pooled = hidden[:, 0] if self.pooling == "cls" else (hidden * weights).sum(1) / weights.sum(1)
            vectors.update(zip(batch, pooled, strict=True))
        return torch.stack([vectors[i] for i in range(len(encoded))])

    def compute_layer_states(self, text: str) -> tuple[Tensor, list[tuple[int, int]]]:
        encoded = self.tokenizer(text, return_offsets_mapping=True)
        spans, inputs = encoded.pop("offset_mapping"), self._to_batch(encoded)
        hidden = self.model.base_model(**inputs, output_hidden_states=True).hidden_states[1:]
        words = self.model.get_input_embeddings()(inputs["input_ids"])
        # ALBERT's embeddings are narrower than its layers. Zeros change no distance.
        words = torch.nn.functional.pad(words, (0, hidden[0].shape[-1] - words.shape[-1]))
        return torch.cat([words, *hidden]).float(), spans

    def combine_layers(self, layers: Tensor) -> Tensor:
        return layers[1:][-WORD_LAYERS:].mean(0)

    def _to_batch(self, inputs: Any) -> dict[str, Tensor]:
        self.check_length(len(inputs["input_ids"]))
        return {key: torch.tensor([value], device=self.model.device) for key, value in inputs.items()}


def _select_model_class(config: Any) -> Any:
    if config.model_type == "bert":
        return transformers.AutoModelForPreTraining  # both of its heads
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    return transformers.AutoModelForMaskedLM if masked else transformers.AutoModel
