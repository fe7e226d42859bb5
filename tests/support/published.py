"""A small checkpoint in the layout of each published quantized SenseNova-Loop, oddities included.

Each writer returns the tensors of its dequantized twin, those of the MTP head too.
"""

import re

import torch
from safetensors.torch import load_file, save_file

from tests.support import goldens
from tests.support import quantize as q
from tests.support import sensenova_checkpoint as layout

LAYERS = f"{layout.LM}.layers"
NVFP4 = q.nvfp4("modelopt")
WEIGHT_ONLY_NVFP4 = q.nvfp4("modelopt", input_scale=False)
# By stored layer. Far enough apart that a cache written with another layer's would clip.
CACHE_SCALES = {3: {"k": 0.011, "v": 0.017}, 7: {"k": 0.23, "v": 0.31}}


def _dense(case, folder):
    """The tensors of a golden case and of an MTP head, with no weights left in the folder."""
    goldens.write_case(case, folder)
    tensors = {}
    for file in sorted(folder.glob("*.safetensors*")):
        tensors |= load_file(file) if file.suffix == ".safetensors" else {}
        file.unlink()
    return {name: t if "mhc" in name else t.bfloat16() for name, t in tensors.items()}


def _modules(tensors, regex):
    modules = (name.removesuffix(".weight") for name in tensors if name.endswith(".weight"))
    return [module for module in modules if re.search(regex, module)]


def write_shards(folder, tensors, count):
    folder.mkdir(exist_ok=True)
    files = [f"model-{shard + 1:05}-of-{count:05}.safetensors" for shard in range(count)]
    weight_map = {name: files[index % count] for index, name in enumerate(tensors)}
    for file in files:
        shard = {name: t.contiguous() for name, t in tensors.items() if weight_map[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    layout.write_json(folder / "model.safetensors.index.json", {"weight_map": weight_map})


def nvfp4_preview(folder):
    """W4A4 in one file with a BF16 head. One module after the loop is left out as well."""
    dense = _dense("preview", folder)
    left_out = r"lm_head|embed_tokens|conv1d|in_proj_[ab]|^mtp\.|layers\.7\.mlp\.down_proj"
    stored, twin = q.quantize_tensors(dense, {f"visual|{left_out}": None, "_proj": NVFP4})
    q.replace_tensors(folder, stored)
    ignore = ["model.visual*", *_modules(dense, left_out)]
    q.update_config(folder, quantization_config=q.modelopt_config(ignore=ignore, group_size=16))
    beside = {"quant_algo": "NVFP4", "group_size": 16, "exclude_modules": ignore}
    layout.write_json(
        folder / "hf_quant_config.json", {"producer": {"name": "modelopt"}, "quantization": beside}
    )
    return twin


def nvfp4_w4a16(folder, layers="_proj"):
    """With a quantized `lm_head`, and a BF16 MTP head that the config does not mention."""
    dense = _dense("release", folder)
    rules = {r"visual|in_proj_[ab]|^mtp\.": None, f"{layers}|lm_head": WEIGHT_ONLY_NVFP4}
    stored, twin = q.quantize_tensors(dense, rules)
    write_shards(folder, stored, 2)
    ignore = ["model.visual*", "*.in_proj_a", "*.in_proj_b"]
    ignore += ["*self_attn*", "*linear_attn*"] if layers == "mlp" else []
    q.update_config(folder, quantization_config=q.modelopt_config("W4A16_NVFP4", ignore))
    return twin


def nvfp4_mlp(folder):
    return nvfp4_w4a16(folder, "mlp")


def mixed(folder):
    """NVFP4 MLPs and `lm_head`, FP8 attention and GDN projections, and an FP8 cache."""
    dense = _dense("release", folder)
    fp4, fp8 = (
        r"language_model.*\.mlp\.|lm_head",
        r"language_model.*attn\.(._proj|\w+_(qkv|z)|out_)",
    )
    stored, twin = q.quantize_tensors(dense, {fp4: WEIGHT_ONLY_NVFP4, fp8: q.fp8(input_scale=0.05)})
    stored |= {
        f"{LAYERS}.{layer}.self_attn.{kind}_proj.{kind}_scale": torch.tensor(scale)
        for layer, scales in CACHE_SCALES.items()
        for kind, scale in scales.items()
    }
    write_shards(folder, stored, 2)
    recipes = {
        name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in _modules(dense, fp4)
    }
    recipes |= {name: {"quant_algo": "FP8"} for name in _modules(dense, fp8)}
    cache = {"dynamic": False, "num_bits": 8, "type": "float"}
    config = q.modelopt_config("MIXED_PRECISION", [], quantized_layers=recipes)
    q.update_config(folder, quantization_config=config | {"kv_cache_scheme": cache})
    return twin


def fp8_per_tensor(folder):
    """`in_proj_a`, `in_proj_b` and all of the MTP head are FP8 too."""
    dense = _dense("release", folder)
    stored, twin = q.quantize_tensors(dense, {"visual": None, r"_proj|mtp\.fc": q.fp8()})
    write_shards(folder, stored, 2)
    ignored = _modules(dense, r"visual.*(qkv|attn\.proj|linear_fc)")
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "ignored_layers": ignored}
    q.update_config(folder, quantization_config=config)
    return twin


def fp8_blocks(folder):
    """Part of the tower is FP8. The real list of exclusions is unknown, so this one has gaps."""
    dense = _dense("release", folder)
    rules = {r"visual.*attn\.": q.fp8_blocks, r"visual|in_proj_[ab]": None, "_proj": q.fp8_blocks}
    stored, twin = q.quantize_tensors(dense, rules)
    write_shards(folder, stored, 2)
    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
    config |= {"weight_block_size": [128, 128], "modules_to_not_convert": ["lm_head"]}
    q.update_config(folder, quantization_config=config)
    return twin


def awq(folder):
    """The publisher's: an INT4 embedding and `lm_head`, and the head in a folder of its own."""
    dense = _dense("release", folder)
    del dense[f"{layout.LM}.loop_gate.logits"]
    rules = {r"visual|in_proj_[ab]|^mtp\.": None, "embed_tokens": q.awq_embedding}
    stored, twin = q.quantize_tensors(dense, rules | {"_proj|lm_head": q.awq})
    head = {name: stored.pop(name) for name in dense if name.startswith("mtp.")}
    write_shards(folder, stored, 3)
    head["mtp.main_norm.weight"] = dense[f"{layout.LM}.norm.weight"]
    write_shards(folder / "mtp", head, 1)

    config = q.read_config(folder)
    layout.write_json(folder / "mtp/config.json", config)
    config.pop("auto_map", None)
    config["architectures"] = ["Qwen3_5LoopForConditionalGeneration"]
    config["attn_implementation"] = "flash_attention_2"
    text = config["text_config"]
    text["mtp_num_hidden_layers"] = 0
    text["max_position_embeddings"] = text["rope_parameters"]["original_max_position_embeddings"]
    int4 = {"bits": 4, "group_size": 128, "zero_point": True}
    config["quantization_config"] = int4 | {
        "quant_method": "awq",
        "version": "gemm",
        "lm_head": True,
        "embedding": int4 | {"layout": "row_major"},
        "modules_to_not_convert": ["model.visual", "in_proj_a", "in_proj_b", "mhc_attn", "mhc_ffn"],
    }
    layout.write_json(folder / "config.json", config)
    (folder / "video_preprocessor_config.json").unlink()
    return twin


WRITERS = {
    writer.__name__: writer
    for writer in (nvfp4_preview, nvfp4_w4a16, nvfp4_mlp, mixed, fp8_per_tensor, fp8_blocks, awq)
}
FP8_LAYOUTS = ("mixed", "fp8_per_tensor", "fp8_blocks")


def dflash2(folder, features, **changes):
    """The publisher's draft at the goldens' sizes. `features` are visits, and the final norm."""
    hidden, inner, head, rank = 256, 512, 256, 32
    visits = [feature for feature in features if feature != "final_postnorm"]
    settings = {"target_layer_ids": visits, "mask_token_id": 256, "block_size": 8}
    settings |= {"conv_kernel_size": 2, "conv_group_size": 16}
    config = {
        "architectures": ["DFlash2DraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "vocab_size": 320,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": head,
        "max_position_embeddings": 2048,
        "use_sliding_window": True,
        "sliding_window": 64,
        "layer_types": ["sliding_attention", "full_attention"],
        "is_causal": False,
        "dflash_config": settings | {"selector_rank": rank, "selector_top_k": 16},
        "target_feature_sources": features,
    }
    layer = layout.decoder_layer(config, "full_attention")
    layer["self_attn.q_proj.weight"] = (4 * head, hidden)  # no gate
    conv = {"base_kernel": (2, 2, hidden), "kernel_projection.weight": (4 * hidden // 16, hidden)}
    layer |= layout.under("attention_conv", conv) | layout.under("mlp_conv", conv)
    shapes = layout.under("layers.0", layer) | layout.under("layers.1", layer)
    shapes |= {"fc.weight": (hidden, len(features) * hidden)}
    shapes |= {"hidden_norm.weight": (hidden,), "norm.weight": (hidden,)}
    selector = dict.fromkeys(("predecessor_codebook", "successor_codebook"), (320, rank))
    selector["hidden_projection.weight"] = (rank, hidden)
    shapes |= layout.under("candidate_selector", selector)
    folder.mkdir()
    q.replace_tensors(folder, {name: layout.draw(name, shape, 0) for name, shape in shapes.items()})
    layout.write_json(folder / "config.json", config | changes)
    return str(folder)


INT4_HEAD = {"quantization_config": {"targets": {"*lm_head": {"weight": "int4_per_group_32_asym"}}}}
