"""The Llama decoder, of which every other family changes a few parts."""

from dataclasses import replace
from functools import cached_property
from typing import Any, get_args

import torch

from inference.llm.families.description import (
    Attention,
    Branch,
    Decoder,
    Experts,
    FeedForward,
    Module,
    Norm,
    Part,
    Rope,
    UnsupportedArchitectureError,
)
from inference.llm.kernels.rows import Activation

STATIC_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")


class Llama:
    """Reads a transformers skeleton. Biases, norms of heads, joined projections and experts are taken where found."""

    norm_offset = 0  # 1 where a norm's weight is stored as its difference from 1

    def __init__(self, skeleton: Module) -> None:
        self.skeleton, self.model, self.config = skeleton, skeleton.model, skeleton.config

    def describe_decoder(self) -> Decoder:
        branches = [branch for i, layer in enumerate(self.model.layers) for branch in self.describe_layer(layer, i)]
        scale = getattr(self.model.embed_tokens, "scalar_embed_scale", 1)
        return Decoder(self.skeleton, branches, self.describe_final_norm(), scale)

    def describe_final_norm(self) -> Norm:
        return self.describe_norm(self.model.norm)

    def describe_layer(self, layer: Module, index: int) -> list[Branch]:
        return [
            Branch((self.describe_mixer(layer, index),), self.describe_norm(layer.input_layernorm)),
            Branch(self.describe_mlp(layer), self.describe_norm(layer.post_attention_layernorm)),
        ]

    def describe_mixer(self, layer: Module, index: int) -> Part:
        """The part that mixes tokens."""
        return self.describe_attention(layer.self_attn, index)

    def describe_mlp(self, layer: Module) -> tuple[Part, ...]:
        mlp = layer.mlp
        if not hasattr(mlp, "experts"):
            return (self.describe_feed_forward(mlp),)
        experts = self.describe_experts(mlp.gate, mlp.experts)
        if not hasattr(mlp, "shared_expert"):
            return (experts,)
        return experts, Branch((self.describe_feed_forward(mlp.shared_expert),), gate=mlp.shared_expert_gate)

    def describe_attention(self, module: Module, index: int) -> Attention:
        [output] = get_present_attributes(module, "o_proj", "out_proj")
        queries = output.in_features // module.head_dim
        return Attention(
            get_present_attributes(module, "qkv_proj", "q_proj", "k_proj", "v_proj"),
            output,
            queries,
            queries // module.num_key_value_groups,
            module.head_dim,
            module.scaling,
            self.get_rope(index),
            getattr(module, "sliding_window", None),
            tuple(
                map(
                    self.describe_norm, get_present_attributes(module, "q_norm", "k_norm", "q_layernorm", "k_layernorm")
                )
            ),
            sinks=getattr(module, "sinks", None),
        )

    def describe_feed_forward(self, module: Module) -> FeedForward:
        return FeedForward(
            get_present_attributes(module, "gate_up_proj", "gate_proj", "up_proj"), module.down_proj, self.activation
        )

    def describe_experts(self, router: Module, stacks: Module) -> Experts:
        return Experts(router, stacks, router.top_k, self.activation, getattr(router, "norm_topk_prob", True))

    def describe_norm(self, module: Module) -> Norm:
        [epsilon] = get_present_attributes(module, "variance_epsilon", "eps")
        return Norm(module.weight, epsilon, self.norm_offset)

    @property
    def activation(self) -> Any:
        [name, *_] = get_present_attributes(self.config, "hidden_activation", "hidden_act")
        if name not in get_args(Activation):
            raise UnsupportedArchitectureError(f"they lack the activation {name}")
        return name

    def get_rope(self, index: int) -> Rope:
        return self._rope

    @cached_property
    def _rope(self) -> Rope:
        return self.read_rope(self.config.rope_parameters)

    def read_rope(self, settings: dict[str, Any], prefix: str = "") -> Rope:
        """The frequencies come from transformers' own module, built again off the meta device."""
        if settings["rope_type"] not in STATIC_ROPE_TYPES:
            raise UnsupportedArchitectureError(f"they lack {settings['rope_type']} RoPE")
        module = type(self.model.rotary_emb)(self.config)
        frequencies, amplitude = (getattr(module, prefix + name) for name in ("inv_freq", "attention_scaling"))
        rope, original = (
            Rope(frequencies.numpy().copy(), amplitude),
            settings.get("original_max_position_embeddings", 0),
        )
        if settings["rope_type"] == "longrope":
            module(torch.zeros(1), torch.tensor([[original]]))  # It switches to the long frequencies.
            rope = replace(rope, long_frequencies=module.inv_freq.numpy(), short_context=original)
        if beta := settings.get("llama_4_scaling_beta"):
            rope = replace(rope, query_growth=(beta, original))
        return rope


def get_present_attributes(holder: Any, *names: str) -> tuple[Any, ...]:
    """Return the values of those attributes in `names` that `holder` has and that are not None."""
    return tuple(value for name in names if (value := getattr(holder, name, None)) is not None)
