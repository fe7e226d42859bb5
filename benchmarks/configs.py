"""The full-size models of the benchmarks, as `config.json` contents."""

from typing import Any

Config = dict[str, Any]

_LAYER_TYPES = ["linear_attention"] * 3 + ["full_attention"]


def qwen3_5(layers: int) -> Config:
    """Qwen3.5-9B's sizes, with SenseNova-Loop's rotary settings."""
    return {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": {
            "model_type": "qwen3_5_text",
            "num_hidden_layers": layers,
            "layer_types": _LAYER_TYPES * (layers // 4),
            "hidden_size": 4096,
            "intermediate_size": 12288,
            "vocab_size": 248320,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "linear_num_key_heads": 16,
            "linear_num_value_heads": 32,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_conv_kernel_dim": 4,
            "mamba_ssm_dtype": "float32",
            "mtp_num_hidden_layers": 1,
            "max_position_embeddings": 524288,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 2.0,
                "original_max_position_embeddings": 262144,
                "rope_theta": 10000000,
                "partial_rotary_factor": 0.25,
                "mrope_section": [11, 11, 10],
                "mrope_interleaved": True,
            },
        },
        "vision_config": {
            "model_type": "qwen3_5_vision",
            "depth": 27,
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_heads": 16,
            "patch_size": 16,
            "temporal_patch_size": 2,
            "spatial_merge_size": 2,
            "num_position_embeddings": 2304,
            "out_hidden_size": 4096,
            "deepstack_visual_indexes": [],
        },
    }


def llama(layers: int) -> Config:
    """Llama-3.2-3B's sizes."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
        "num_hidden_layers": layers,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "vocab_size": 128256,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 131072,
    }


SENSENOVA = qwen3_5(32) | {
    "architectures": ["SenseNovaLoopForConditionalGeneration"],
    "model_type": "sensenova_loop",
    "loop_settings": {"start": 4, "end": 28, "eval_count": 2},
    "mhc": {"start": 4, "end": 28, "streams": 2, "iterations": 20, "fixed_identity": False},
}
LOOPED_LLAMA = llama(28) | {"loop_settings": {"start": 8, "end": 20, "eval_count": 2}}
_DENSE_LAYERS = ["lm_head", "model.visual*", "*.in_proj_a", "*.in_proj_b"]
NVFP4 = {
    "quantization_config": {
        "quant_method": "modelopt",
        "quant_algo": "W4A16_NVFP4",
        "ignore": [*_DENSE_LAYERS, "*.in_proj_ba", "mtp*"],
    }
}
_INT4 = {"bits": 4, "group_size": 128, "zero_point": True}
_AWQ = _INT4 | {
    "quant_method": "awq",
    "lm_head": True,
    "modules_to_not_convert": ["visual", "in_proj_a", "in_proj_b", "mtp"],
}
# Stock vLLM has no packed embedding, so the twin's is dense.
AWQ = {"quantization_config": _AWQ | {"embedding": _INT4 | {"layout": "row_major"}}}

# The sizes of the publisher's draft for SenseNova-Loop.
DFLASH2 = {
    "architectures": ["DFlash2DraftModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 4 + ["full_attention"],
    "use_sliding_window": True,
    "sliding_window": 2048,
    "hidden_size": 4096,
    "intermediate_size": 8192,
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 262144,
    "is_causal": False,
    "target_feature_sources": [3, 27, 51, 54, "final_postnorm"],
    "dflash_config": {
        "target_layer_ids": [3, 27, 51, 54],
        "mask_token_id": 248044,
        "block_size": 8,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
}

_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
# Qwen3-30B-A3B's sizes, with MXFP4 experts.
QWEN3_MOE = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_hidden_layers": 48,
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "vocab_size": 151936,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {"experts": {"targets": ["Linear"], "weights": _MXFP4}},
        "ignore": ["lm_head", "re:.*self_attn", "re:.*mlp.gate$"],
    },
}

_FACTORS = [1.0591, 1.1242, 1.2597, 1.5380, 2.0940, 3.1447, 4.9380, 7.5245]
_FACTORS += [18 - factor for factor in reversed(_FACTORS)]
MINICPM3 = {
    "architectures": ["MiniCPM3ForCausalLM"],
    "model_type": "minicpm3",
    "dtype": "bfloat16",
    "num_hidden_layers": 62,
    "hidden_size": 2560,
    "intermediate_size": 6400,
    "vocab_size": 73448,
    "num_attention_heads": 40,
    "num_key_value_heads": 40,
    "q_lora_rank": 768,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "rms_norm_eps": 1e-5,
    "scale_emb": 12,
    "scale_depth": 1.4,
    "dim_model_base": 256,
    "max_position_embeddings": 32768,
    "rope_scaling": {
        "type": "longrope",
        "original_max_position_embeddings": 32768,
        "short_factor": _FACTORS,
        "long_factor": _FACTORS,
    },
}

_BF16 = {"dtype": "bfloat16", "tie_word_embeddings": False}
OURO = _BF16 | {
    "architectures": ["OuroForCausalLM"],
    "model_type": "ouro",
    "num_hidden_layers": 24,
    "total_ut_steps": 4,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "vocab_size": 49152,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "max_position_embeddings": 65536,
}
NANBEIGE = _BF16 | {
    "architectures": ["NanbeigeForCausalLM"],
    "model_type": "nanbeige",
    "num_hidden_layers": 22,
    "num_loops": 2,
    "hidden_size": 3072,
    "intermediate_size": 10752,
    "vocab_size": 166144,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
}
# The publisher's own keys default to these sizes.
HUGINN = _BF16 | {
    "architectures": ["RavenForCausalLM"],
    "model_type": "huginn_raven",
    "mean_recurrence": 32,
    "hidden_size": 5280,
    "intermediate_size": 17920,
    "vocab_size": 65536,
    "num_attention_heads": 55,
    "num_key_value_heads": 55,
    "head_dim": 96,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": True,
}


def llama_twin(config: Config, visits: int) -> Config:
    """A Llama of the same sizes. It has none of a family's further norms, and no adapter."""
    own = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": visits,
    }
    return {key: (config | own)[key] for key in llama(visits)}


# name -> our model, and the twin with its visits copied out that stock vLLM runs
PAIRS: dict[str, tuple[Config, Config]] = {
    "sensenova": (SENSENOVA, qwen3_5(56)),
    "nvfp4": (SENSENOVA | NVFP4, qwen3_5(56) | NVFP4),
    "awq": (SENSENOVA | AWQ, qwen3_5(56) | {"quantization_config": _AWQ}),
    "llama": (LOOPED_LLAMA, llama(40)),
    "experts": (QWEN3_MOE, QWEN3_MOE),
}
OUR_FLAGS: dict[str, Config] = {"experts": {"quantization": "loop_fp4"}}
FP8_PRODUCTS: Config = {"additional_config": {"vllm_loop_plugin": {"activations": "fp8"}}}
# Stock vLLM's way to FP8 products: it converts the weights to FP8 as it loads them.
STOCK_FP8: Config = {"quantization_config": {"linear": "fp8_per_channel", "ignore": _DENSE_LAYERS}}
