"""A tiny model of each family, with every part that the family can have."""

import torch

from inference.llm.loading import load_model
from inference.protocol import ModelSource
from tests.support.tiny import save_tiny_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 6, "long_factor": [4.0] * 6, "partial_rotary_factor": 0.75}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
GEMMA = {"head_dim": 16, "sliding_window": 21, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = GEMMA | {"global_head_dim": 32, "final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 259}
DELTA_NET = {"head_dim": 32, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.4, "logits_scaling": 2.0, "attention_multiplier": 0.1}
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_n_groups": 2, "mamba_chunk_size": 32}

# By the model type, and after a slash what is particular to the variant.
FUSED = {
    "llama": {"tie_word_embeddings": True, "rope_parameters": {"rope_type": "llama3"} | LLAMA3},
    "mistral": {"sliding_window": 21, "num_key_value_heads": 4},
    "ministral": GEMMA,
    "ministral3": {"head_dim": 16, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "mixtral": LOCAL_EXPERTS,
    "qwen2": {"rope_parameters": YARN},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 48, "num_attention_heads": 14, "num_key_value_heads": 1},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [0]},
    "qwen3_5_text": DELTA_NET | {"layer_types": ["full_attention", "linear_attention"]},
    "qwen3_5_moe_text": DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 64},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 24},
    "gemma4_text": GEMMA4
    | {"num_hidden_layers": 4, "layer_types": GEMMA["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"hidden_size_per_layer_input": 32, "use_double_wide_mlp": True},
    "gemma4_text/moe": GEMMA4
    | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    "gemma4_unified_text": GEMMA4,
    "gpt_oss": LOCAL_EXPERTS | {"head_dim": 16, "sliding_window": 21, "swiglu_limit": 1.0},
    "phi3": {"pad_token_id": 0, "rope_parameters": LONGROPE, "original_max_position_embeddings": 64},
    "smollm3": {"pad_token_id": 0, "no_rope_layers": [1, 0]},
    "granite": GRANITE,
    "granitemoe": GRANITE | LOCAL_EXPERTS,
    "granitemoehybrid": GRANITE
    | LOCAL_EXPERTS
    | MAMBA
    | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True, "block_auto_adjust_ff_dim": False},
}
OTHERS = {"gpt2": {}, "olmoe": EXPERTS | {"intermediate_size": 32}, "bloom": {}, "mamba": {}}


def save_family(directory, name):
    """Its biases, norms and scales are not at their neutral starting values, and its attention is not flat.

    Its matrices hold three values, which every quantization keeps, so that rounding cannot hide a fault.
    """
    settings = (FUSED | OTHERS)[name]
    model = load_model(ModelSource(location=str(save_tiny_model(directory / "plain", name.split("/")[0], **settings))))
    for weight in {weight.data_ptr(): weight for weight in model.state_dict().values()}.values():
        weight += torch.randn_like(weight) * 0.1
        if weight.ndim > 1:
            weight.copy_((weight * 10).round().clamp(-1, 1) * 0.12)
    model.save_pretrained(directory / "model")
    return directory / "model"
