"""A small config for each family, with the structure of its real ones."""

from tests import tiny

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
ALTERNATING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": {"rope_scaling": LLAMA3, "attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 24, "tie_word_embeddings": False},
    "qwen2": {"rope_scaling": YARN, "tie_word_embeddings": False},
    "qwen3": {},
    "qwen3_moe": {
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "norm_topk_prob": True,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
    },
    "qwen3_5_text": {
        "layer_types": ["linear_attention", "full_attention"],
        **{
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 12,
        },
    },
    "gemma2": {
        **ALTERNATING,
        "attn_logit_softcapping": 0.5,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 7,
    },
    "gemma3_text": {
        **ALTERNATING,
        "query_pre_attn_scalar": 64,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma4_text": {
        **{
            "num_hidden_layers": 5,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "sliding_window": 24,
        },
        "layer_types": [
            "sliding_attention",
            "full_attention",
            "sliding_attention",
            "sliding_attention",
            "full_attention",
        ],
        **{
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 8,
            "vocab_size_per_layer_input": 272,
            "final_logit_softcapping": 30.0,
        },
    },
}


def folder(name):
    return tiny.folder(model_type=name, **CONFIGS[name])
