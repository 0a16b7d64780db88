"""The model families that run on the fused CPU kernels, each as what it changes of Llama."""

from dataclasses import replace
from typing import Any

from inference.llm.families.description import (
    NO_ROPE,
    Attention,
    Branch,
    Decoder,
    FeedForward,
    GatedDeltaNet,
    LinearAttention,
    Mamba2,
    Module,
    Norm,
    Part,
    Rope,
    ShortConvolution,
    UnsupportedArchitectureError,
)
from inference.llm.families.gemma import Gemma3, Gemma4
from inference.llm.families.llama import Llama
from inference.llm.kernels.formats import GROUP
from inference.llm.kernels.language import LANES
from inference.llm.kernels.recurrent import StateShape


class Mistral(Llama):
    def describe_attention(self, module: Module, index: int) -> Attention:
        return replace(super().describe_attention(module, index), window=self.config.sliding_window)


class SmolLM3(Llama):
    def get_rope(self, index: int) -> Rope:
        return super().get_rope(index) if self.config.no_rope_layers[index] else NO_ROPE


class GptOss(Llama):
    activation: Any = "clamped_swiglu"

    def describe_mlp(self, layer: Module) -> tuple[Part, ...]:
        return (self.describe_experts(layer.mlp.router, layer.mlp.experts),)


class Qwen35(Llama):
    """Most layers are a gated DeltaNet, and the others gate their attention."""

    norm_offset = 1

    def describe_mixer(self, layer: Module, index: int) -> Part:
        if not hasattr(layer, "linear_attn"):
            return replace(self.describe_attention(layer.self_attn, index), gated=True)
        net = layer.linear_attn
        shape = StateShape(net.num_k_heads, net.head_k_dim, net.num_v_heads, net.head_v_dim)
        common = (
            net.conv1d,
            shape,
            net.A_log,
            net.dt_bias,
            replace(self.describe_norm(net.norm), offset=0),
            net.out_proj,
        )
        return GatedDeltaNet(*common, (net.in_proj_qkv, net.in_proj_z), (net.in_proj_a, net.in_proj_b))


class Granite(Llama):
    """Embeddings, branches and logits are scaled. Granite 4 may have experts, Mamba-2 layers and no RoPE."""

    def describe_decoder(self) -> Decoder:
        return replace(super().describe_decoder(), embedding_scale=self.config.embedding_multiplier)

    def describe_final_norm(self) -> Norm:
        return replace(super().describe_final_norm(), scale=1 / self.config.logits_scaling)

    def describe_layer(self, layer: Module, index: int) -> list[Branch]:
        return [replace(branch, scale=layer.residual_multiplier) for branch in super().describe_layer(layer, index)]

    def get_rope(self, index: int) -> Rope:
        return super().get_rope(index) if self.model.rotary_emb else NO_ROPE

    def describe_mixer(self, layer: Module, index: int) -> Part:
        if not (net := getattr(layer, "mamba", None)):
            return super().describe_mixer(layer, index)
        if tuple(net.time_step_limit) != (0, float("inf")):
            raise UnsupportedArchitectureError("it limits Mamba's time step")
        shape = StateShape(net.n_groups, net.ssm_state_size, net.num_heads, net.head_dim)
        return Mamba2(
            net.conv1d, shape, net.A_log, net.dt_bias, self.describe_norm(net.norm), net.out_proj, net.in_proj, net.D
        )

    def describe_mlp(self, layer: Module) -> tuple[Part, ...]:
        parts = super().describe_mlp(layer) if hasattr(layer, "mlp") else ()
        if moe := getattr(layer, "block_sparse_moe", None):
            parts += (self.describe_experts(moe.router, moe.experts),)
        if shared := getattr(layer, "shared_mlp", None):
            parts += (FeedForward((shared.input_linear,), shared.output_linear, self.activation),)
        return parts


class Lfm2(Llama):
    """Most layers are a short gated convolution."""

    def describe_final_norm(self) -> Norm:
        return self.describe_norm(self.model.embedding_norm)

    def describe_layer(self, layer: Module, index: int) -> list[Branch]:
        conv, mlp = getattr(layer, "conv", None), layer.feed_forward
        mixer = ShortConvolution(conv.in_proj, conv.conv, conv.out_proj) if conv else self.describe_mixer(layer, index)
        return [
            Branch((mixer,), self.describe_norm(layer.operator_norm)),
            Branch((FeedForward((mlp.w1, mlp.w3), mlp.w2, "silu"),), self.describe_norm(layer.ffn_norm)),
        ]


FAMILIES: dict[str, type[Llama]] = {
    **dict.fromkeys(["llama", "ministral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe"], Llama),
    **dict.fromkeys(["mistral", "ministral3", "mixtral", "phi3"], Mistral),
    **dict.fromkeys(["qwen3_5_text", "qwen3_5_moe_text"], Qwen35),
    **dict.fromkeys(["granite", "granitemoe", "granitemoehybrid"], Granite),
    **dict.fromkeys(["gemma4_text", "gemma4_unified_text"], Gemma4),
    "gemma3_text": Gemma3,
    "gpt_oss": GptOss,
    "lfm2": Lfm2,
    "smollm3": SmolLM3,
}


def describe(skeleton: Module) -> Decoder:
    """Raises `UnsupportedArchitectureError` for a model that the kernels cannot compute."""
    if (family := FAMILIES.get(skeleton.config.model_type)) is None:
        raise UnsupportedArchitectureError(f"they lack the family {skeleton.config.model_type}")
    decoder = family(skeleton).describe_decoder()
    grouped = [module.in_features for module in skeleton.modules() if hasattr(module, "in_features")]
    grouped += [size for name, w in skeleton.named_parameters() if name.endswith("down_proj") for size in w.shape[1:]]
    heads = [attention.size for attention in decoder.attention]
    for part in decoder.parts:
        if isinstance(part, LinearAttention):
            heads += part.shape.key_size, part.shape.value_size
    if any(width % GROUP for width in grouped) or any(size % LANES for size in heads):
        raise UnsupportedArchitectureError(f"its widths are not multiples of {GROUP}, or its heads of {LANES}")
    return decoder
