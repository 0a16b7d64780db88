"""The sizes of a model, which decide what serving and tuning it cost. Imports neither torch nor transformers.

`inference.llm.loading.measure` finds them from a model's files without reading a weight. To store them, use
`dataclasses.asdict`.
"""

from dataclasses import dataclass
from typing import Any

DEFAULT_CONTEXT = 2048


@dataclass(frozen=True)
class Architecture:
    """The dimensions of a model. Of a multimodal checkpoint, only the text model is measured."""

    model_type: str  # transformers' name for the family
    parameters: int  # tied weights count once
    embedding_parameters: int  # lookup tables and the output layer
    layers: int
    width: int  # of the hidden states
    inner: int  # the feed-forward width that one token goes through in a mean layer, its experts together
    keys: int  # the width of all key heads of an attention layer
    vocabulary: int
    context: int
    lora_width: int  # inputs plus outputs of the blocks' linear layers: LoRA on them has `rank` times as many weights
    gated: bool = True  # feed-forward layers have three matrices, not two
    tied: bool = True  # the output layer is the embedding
    experts: int = 0  # in a mixture-of-experts layer
    active_experts: int = 0  # that a token is routed to
    expert_parameters: int = 0
    expert_lora_width: int = 0  # as `lora_width`, over every expert
    recurrent: bool = False  # some layers carry a state from token to token, instead of attending
    encoder: bool = False  # attention is bidirectional
    reward_head: bool = False  # the checkpoint is a classifier with one output
    multimodal: bool = False  # the checkpoint holds more than the text model
    dtype: str = "float32"  # of the checkpoint's weights
    quantization: str = ""  # the method of a checkpoint that is already quantized, such as "awq" or "mxfp4"

    @property
    def block_parameters(self) -> int:
        return self.parameters - self.embedding_parameters

    @property
    def active_block_parameters(self) -> int:
        """The number of block parameters that one token is multiplied with."""
        idle = self.expert_parameters * (self.experts - self.active_experts) // max(1, self.experts)
        return self.block_parameters - idle

    @property
    def active_parameters(self) -> int:
        return self.active_block_parameters + self.embedding_parameters

    @classmethod
    def from_model(cls, model: Any, **overrides: Any) -> "Architecture":
        """Measure a transformers model, which may be on the meta device. `overrides` replaces measured fields."""
        config = model.config.get_text_config()
        modules = dict(model.named_modules())
        width = model.get_input_embeddings().weight.shape[1]
        width = _get_config_int(config, "hidden_size") or width
        head = model.get_output_embeddings()
        tables = [m for m in modules.values() if hasattr(m, "num_embeddings") or m is head]
        linear = {name: shape for name, m in modules.items() if m is not head and (shape := get_linear_shape(m))}
        stacks = [p for name, p in model.named_parameters() if p.ndim == 3 and "expert" in name]  # [expert, *, *]
        experts = len(stacks[0]) if stacks else 0
        active = _get_config_int(config, "num_experts_per_tok", "top_k_experts", "moe_top_k", "moe_k") or experts
        expert_parameters = sum(stack.numel() for stack in stacks)
        heads, layers = (
            _get_config_int(config, "num_attention_heads"),
            _get_config_int(config, "num_hidden_layers") or 1,
        )
        head_size = _get_config_int(config, "head_dim") or width // max(1, heads)

        feed_forward = {name: a * b for name, (a, b) in linear.items() if not _is_token_mixer(name)}
        gated = bool(stacks) or any("gate" in name or name.endswith(".w3") for name in feed_forward)
        per_token = sum(feed_forward.values()) + expert_parameters * active // max(1, experts)
        measured = {
            "model_type": model.config.model_type,
            "parameters": sum(p.numel() for p in model.parameters()),
            "embedding_parameters": sum(weight.numel() for weight in {table.weight for table in tables}),
            "layers": layers,
            "width": width,
            "inner": round(per_token / (layers * width * (2 + gated))),
            "keys": (_get_config_int(config, "num_key_value_heads") or heads) * head_size,
            "vocabulary": len(model.get_input_embeddings().weight),
            "context": get_context_length(config),
            "lora_width": sum(map(sum, linear.values())),
            "gated": gated,
            "tied": head is None or head.weight is model.get_input_embeddings().weight,
            "experts": experts,
            "active_experts": active if experts else 0,
            "expert_parameters": expert_parameters,
            "expert_lora_width": sum(len(stack) * sum(stack.shape[1:]) for stack in stacks),
            "recurrent": is_recurrent(model),
            "encoder": is_encoder(model.config),
            "dtype": str(model.dtype).removeprefix("torch."),
        }
        return cls(**measured | overrides)


def is_encoder(config: Any) -> bool:
    """Whether a transformers config is that of a bidirectional model, such as BERT."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    family = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES or "bert" in config.model_type
    return family and not getattr(config, "is_decoder", False) and not config.is_encoder_decoder


def is_recurrent(model: Any) -> bool:
    """State-space and linear-attention layers all begin with a convolution over time."""
    return any(hasattr(module, "kernel_size") and hasattr(module, "groups") for module in model.modules())


def get_context_length(config: Any) -> int:
    names = "max_position_embeddings", "n_positions", "max_seq_len", "n_ctx", "seq_length"
    return _get_config_int(config.get_text_config(), *names) or DEFAULT_CONTEXT


def get_linear_shape(module: Any) -> tuple[int, int] | None:
    """(outputs, inputs) of a linear layer, GPT-2's transposed `Conv1D` included."""
    if hasattr(module, "in_features") and hasattr(module, "out_features"):
        return module.out_features, module.in_features
    return (module.nf, module.nx) if type(module).__name__ == "Conv1D" else None


def _is_token_mixer(name: str) -> bool:
    return any(part in name.lower() for part in ("attn", "attention", "mixer", "mamba", "conv"))


def _get_config_int(config: Any, *names: str) -> int:
    """Return the first of `names` that `config` sets to a non-zero integer, or 0.

    Where layers differ, read the first.
    """
    config = config.per_layer_config[0] if getattr(config, "is_heterogeneous", False) else config
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)
