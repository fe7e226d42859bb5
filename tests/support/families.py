"""A small model of each family, with weights large enough that a wrong plan shows."""

import json
import re

import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support import goldens, oracle
from tests.support.requests import Request
from tests.support.sensenova_checkpoint import byte_tokenizer, draw, write_processor

SIZES = {
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 2048,
}
_WINDOWS = {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 3}
_GEMMA_TEXT = SIZES | _WINDOWS | {"query_pre_attn_scalar": 64}
_GEMMA_TOKENS = {
    "bos_token": "<bos>",
    "eos_token": "<eos>",
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_QWEN3_5 = json.loads((goldens.FOLDER / "preview.json").read_text())["config"]
_QWEN3_5 = {key: value for key, value in _QWEN3_5.items() if key.endswith(("_config", "_id"))}
del _QWEN3_5["text_config"]["dtype"]
_SIGLIP = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 56,
    "patch_size": 14,
    "vision_use_head": False,
}

_FACTORS = [1.05912, 1.12419, 1.25969, 1.53804, 2.09398, 3.14469, 4.93795, 7.52454]
_FACTORS += [18 - factor for factor in reversed(_FACTORS)]
# MiniCPM3-4B's attention and rotary settings, in a narrower and shallower model.
_MINICPM3 = {key: SIZES[key] for key in ("vocab_size", "intermediate_size", "num_hidden_layers")}
_MINICPM3 |= {
    "hidden_size": 320,
    "num_attention_heads": 40,
    "num_key_value_heads": 40,
    "q_lora_rank": 128,
    "kv_lora_rank": 256,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "v_head_dim": 64,
    "scale_emb": 12,
    "scale_depth": 1.4,
    "dim_model_base": 64,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "factor": 1.0,
        "original_max_position_embeddings": 32768,
        "short_factor": _FACTORS,
        "long_factor": _FACTORS,
    },
}

_TOKENS = {"pad_token_id": 256, "bos_token_id": 257, "eos_token_id": 258}
_PLAIN = SIZES | _TOKENS | {"tie_word_embeddings": False}
_GPT2 = _TOKENS | {"vocab_size": 320, "n_embd": 256, "n_layer": 6, "n_head": 4}
_ROPE_BY_KIND = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    "full_attention": {"rope_type": "default", "rope_theta": 500000.0},
}
_DEEPSEEK = _PLAIN | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 4,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "max_position_embeddings": 163840,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 40.0,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_QWEN3_5_EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 4,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 64, "mamba_chunk_size": 32}
_GRANITE_HYBRID = _PLAIN | _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 3}
_GRANITE_HYBRID |= {"num_local_experts": 4, "num_experts_per_tok": 4, "attention_multiplier": 0.125}
_NEMOTRON = {key: value for key, value in _PLAIN.items() if key != "num_hidden_layers"} | {
    "layers_block_type": ["linear_attention", "mlp", "full_attention"] * 2,
    "mamba_num_heads": 8,
    "ssm_state_size": 64,
    "n_groups": 1,
    "chunk_size": 32,
}

# model_type -> the class in transformers, and its config
MODELS = {
    "llama": ("LlamaForCausalLM", SIZES),
    "mistral": ("MistralForCausalLM", SIZES | {"sliding_window": 48}),
    "qwen2": (
        "Qwen2ForCausalLM",
        SIZES
        | _WINDOWS
        | {"use_sliding_window": True, "max_window_layers": 6, "tie_word_embeddings": True},
    ),
    "qwen3": ("Qwen3ForCausalLM", SIZES),
    # Every expert is chosen: in BF16 a near tie would flip a choice, and look like a fault.
    "qwen3_moe": (
        "Qwen3MoeForCausalLM",
        SIZES | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        SIZES
        | _WINDOWS
        | {"num_local_experts": 4, "num_experts_per_tok": 4, "intermediate_size": 160}
        | {"hidden_size": 320, "max_position_embeddings": 131072},
    ),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _QWEN3_5),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _QWEN3_5["text_config"]),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": _GEMMA_TEXT,
            "vision_config": _SIGLIP,
            "mm_tokens_per_image": 4,
            "boi_token_index": 258,
            "eoi_token_index": 259,
            "image_token_index": 260,
        },
    ),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA_TEXT),
    "minicpm3": ("MiniCPM3ForCausalLM", _MINICPM3),
    "phi3": ("Phi3ForCausalLM", _PLAIN),
    "gemma2": ("Gemma2ForCausalLM", _GEMMA_TEXT),
    "olmo2": ("Olmo2ForCausalLM", _PLAIN),
    # Its decoder hands each layer the rotary table of its kind.
    "olmo3": ("Olmo3ForCausalLM", _PLAIN | _WINDOWS | {"rope_parameters": _ROPE_BY_KIND}),
    "smollm3": ("SmolLM3ForCausalLM", _PLAIN | {"no_rope_layers": [1, 0] * 3}),
    "starcoder2": ("Starcoder2ForCausalLM", _PLAIN),
    "gpt_neox": ("GPTNeoXForCausalLM", _PLAIN | {"num_key_value_heads": 4}),
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", _GPT2),
    "opt": ("OPTForCausalLM", _PLAIN | {"ffn_dim": 512, "num_key_value_heads": 4}),
    "glm4": ("Glm4ForCausalLM", _PLAIN),
    "granite": ("GraniteForCausalLM", _PLAIN | {"attention_multiplier": 0.125}),
    # vLLM's window is a token longer than transformers'. Here the kinds differ only in RoPE.
    "cohere2": ("Cohere2ForCausalLM", SIZES | _TOKENS | _WINDOWS | {"sliding_window": 512}),
    "mixtral": ("MixtralForCausalLM", SIZES | {"num_local_experts": 4, "num_experts_per_tok": 4}),
    "olmoe": ("OlmoeForCausalLM", _PLAIN | {"num_experts": 4, "num_experts_per_tok": 4}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _DEEPSEEK),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _QWEN3_5["text_config"] | _QWEN3_5_EXPERTS),
    # Each layer has both attention and Mamba.
    "falcon_h1": ("FalconH1ForCausalLM", _PLAIN | _MAMBA | {"mamba_d_ssm": 512}),
    "granitemoehybrid": ("GraniteMoeHybridForCausalLM", _GRANITE_HYBRID),
    # Each layer is Mamba, attention or an MLP alone, which has no cache.
    "nemotron_h": ("NemotronHForCausalLM", _NEMOTRON),
}
# A family for each way in which the plugin meets a model. `make test` starts an engine for these.
COMMON = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text"),
    *("gemma3", "gemma3_text", "minicpm3"),
)
IMAGE_REQUESTS = {
    "qwen3_5": [Request(goldens.IMAGE_PROMPT)],
    "gemma3": [Request("Look:<start_of_image>What is this?")],
}


def write_model(family, folder, **config_changes):
    """Saves the model in BF16, and returns it in FP32 with the same values."""
    class_name, config = MODELS[family]
    model_class = getattr(hf, class_name)
    model = model_class(model_class.config_class(**(config | config_changes))).eval()
    scales_by_weight = not family.startswith(("qwen3_5", "gemma"))
    for name, parameter in model.named_parameters():
        values = draw(name, tuple(parameter.shape), seed=0).float()
        if re.search("norm|ln_", name) and (scales_by_weight or "vision_tower" in name):
            values += name.endswith("weight")
        elif family == "gpt2" and ".c_" in name and values.dim() == 2:  # stored transposed
            values *= (values.shape[1] / values.shape[0]) ** 0.5
        elif "embed_tokens" in name and model.config.tie_word_embeddings:
            # Or a token's own logit would drown all the layers do.
            values /= 16 * getattr(model.config, "scale_emb", 1)
        elif ".experts." in name:  # drawn as if all of an expert's values were one row
            values *= parameter.shape[2 if family == "gpt_oss" and values.dim() == 3 else 1] ** 0.5
        parameter.data = values.bfloat16()
    model.save_pretrained(folder)
    if family == "gemma3":
        _write_gemma_processor(folder)
        # The tower's names as published, which vLLM expects and transformers no longer writes.
        published = {
            re.sub(r"vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): tensor
            for name, tensor in oracle.read_tensors(folder).items()
        }
        (folder / "model.safetensors").unlink()
        save_file(published, folder / "model.safetensors")
    else:
        write_processor(_QWEN3_5["vision_config"], folder)
    return model.to(torch.float32)


def _write_gemma_processor(folder):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(list(_GEMMA_TOKENS.values()))
    tokenizer.add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **_GEMMA_TOKENS)
    images = hf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    hf.Gemma3Processor(images, tokenizer, image_seq_length=4).save_pretrained(folder)
