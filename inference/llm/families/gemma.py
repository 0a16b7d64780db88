"""Gemma 3 and 4."""

from dataclasses import replace
from functools import cached_property

from inference.llm.families.description import (
    Attention,
    Branch,
    Decoder,
    Experts,
    FeedForward,
    LayerInputs,
    Module,
    Norm,
    Part,
    Rope,
    UnsupportedArchitectureError,
)
from inference.llm.families.llama import Llama


class Gemma3(Llama):
    """Norms after each branch as well, and a RoPE for each type of layer."""

    norm_offset = 1

    def describe_decoder(self) -> Decoder:
        return replace(super().describe_decoder(), logit_cap=self.config.final_logit_softcapping)

    def describe_layer(self, layer: Module, index: int) -> list[Branch]:
        mixer, norm = (self.describe_mixer(layer, index),), self.describe_norm
        return [
            Branch(mixer, norm(layer.input_layernorm), norm(layer.post_attention_layernorm)),
            Branch(
                self.describe_mlp(layer), norm(layer.pre_feedforward_layernorm), norm(layer.post_feedforward_layernorm)
            ),
        ]

    def get_rope(self, index: int) -> Rope:
        return self._ropes[self.config.layer_types[index]]

    def describe_attention(self, module: Module, index: int) -> Attention:
        if not module.is_causal:
            raise UnsupportedArchitectureError("its attention is bidirectional")
        return super().describe_attention(module, index)

    @cached_property
    def _ropes(self) -> dict[str, Rope]:
        settings = self.config.rope_parameters
        return {kind: self.read_rope(settings[kind], f"{kind}_") for kind in set(self.config.layer_types)}


class Gemma4(Gemma3):
    """Late layers share the KV cache of earlier ones. A layer may have an input of its own, and experts."""

    norm_offset = 0

    def __init__(self, skeleton: Module) -> None:
        super().__init__(skeleton)
        self._last_cache: dict[str, Attention] = {}  # by the type of layer

    def describe_decoder(self) -> Decoder:
        model, decoder = self.model, super().describe_decoder()
        if not (width := getattr(model, "hidden_size_per_layer_input", 0)):
            return decoder
        # A factor before a norm shows only in how much its epsilon counts.
        norm = self.describe_norm(model.per_layer_projection_norm)
        norm = replace(norm, epsilon=norm.epsilon / model.per_layer_model_projection_scale**2)
        inputs = LayerInputs(model.embed_tokens_per_layer, model.per_layer_model_projection, norm, width)
        return replace(decoder, layer_inputs=inputs)

    def describe_layer(self, layer: Module, index: int) -> list[Branch]:
        branches = super().describe_layer(layer, index)
        if getattr(layer, "enable_moe_block", False):
            dense = replace(branches[1], post_norm=self.describe_norm(layer.post_feedforward_layernorm_1))
            norms = (
                self.describe_norm(layer.pre_feedforward_layernorm_2),
                self.describe_norm(layer.post_feedforward_layernorm_2),
            )
            branches[1] = Branch(
                (dense, Branch((self._describe_routed_experts(layer),), *norms)), post_norm=branches[1].post_norm
            )
        if getattr(layer, "hidden_size_per_layer_input", 0):
            gated = FeedForward((layer.per_layer_input_gate,), layer.per_layer_projection, self.activation, index)
            branches.append(Branch((gated,), post_norm=self.describe_norm(layer.post_per_layer_input_norm)))
        return [*branches[:-1], replace(branches[-1], rescale=layer.layer_scalar)]

    def describe_attention(self, module: Module, index: int) -> Attention:
        attention = replace(super().describe_attention(module, index), normalized_values=True)
        if module.is_kv_shared_layer:
            return replace(attention, cache_of=self._last_cache[module.layer_type])
        self._last_cache[module.layer_type] = attention
        return attention

    def _describe_routed_experts(self, layer: Module) -> Part:
        router, active = layer.router, self.config.top_k_experts
        norm = Norm(router.scale, router.eps, scale=router.scalar_root_size)
        return Experts(router.proj, layer.experts, active, self.activation, True, norm, router.per_expert_scale)
