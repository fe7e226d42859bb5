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
}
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
        if "norm" in name and (scales_by_weight or "vision_tower" in name):
            values += name.endswith("weight")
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
