"""Tries to loop every text architecture of vLLM for which transformers has a config.

Each is built as on an H200, but on the meta device, and loads the tensors that transformers would
save. This needs vLLM's CUDA wheel, and no GPU. Without arguments it rewrites the table in
docs/families.md. With names of architectures it only prints their results.

    PYTHONPATH=. .venv-cuda/bin/python scripts/try_families.py
"""

# ruff: noqa: E402
from tests.contracts import hopper

hopper.install()  # before anything imports vLLM

import collections
import multiprocessing
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
import vllm
import vllm.model_executor.models.transformers  # once, and not in each process
from transformers.core_model_loading import revert_weight_conversion
from vllm.model_executor.models import registry
from vllm.v1.worker.workspace import init_workspace_manager

from vllm_loop_plugin.checkpoint.dry_run import DryRun
from vllm_loop_plugin.loop.decoder import CannotLoopError
from vllm_loop_plugin.tools.inspect import meta_engine

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
TABLE_HEAD = "| Result | Architectures |\n|---|---|\n"
FAILS = "Fails"
LAYERS, EXPERTS = 8, 16  # more only take time

_BIASED_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_HYBRID = {"layer_types": ["conv", "full_attention"] * 4}
# vLLM reads these keys of the published configs. transformers has no default for them, or none
# that shows what the published models do.
SETTINGS: dict[str, dict[str, Any]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v2": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2},
    "deepseek_v3": _BIASED_ROUTER,
    "deepseek_v32": _BIASED_ROUTER,
    "dory": {"n_input_layers": 2, "n_recurrent_layers": 4, "n_output_layers": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": _BIASED_ROUTER | {"first_k_dense_replace": 1},
    "glm_moe_dsa": _BIASED_ROUTER,
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 1536, "route_norm": True}
    | {"qk_norm": True},
    "inkling_text": dict.fromkeys(("use_embed_norm", "use_gate_bias", "use_global_scale"), True)
    | {"local_layer_ids": [0, 1], "q_bias": False, "o_bias": False, "norm_after_topk": True}
    | {"gate_activation": "sigmoid", "final_logit_softcapping": None},
    "kimi_linear": {"mla_use_nope": True},
    "lfm2": _HYBRID | {"block_dim": 2560, "conv_dim": 2560},
    "lfm2_moe": _HYBRID,
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True}
    | {"num_layers": 4, "zero_expert_type": "identity"},
    "mimo_v2_flash": {"hybrid_layer_pattern": [0] * LAYERS, "layernorm_epsilon": 1e-5}
    | {"layer_types": ["full_attention"] * LAYERS, "moe_layer_freq": [0] + [1] * (LAYERS - 1)}
    | _BIASED_ROUTER,
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron": {"num_key_value_heads": 8},
    "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"] * 2},
    "qwen4_exp_text": {"output_gate_type": "sigmoid"},
}


def text_architectures() -> list[str]:
    on_the_backend = {
        name
        for name, (_, model_class) in registry._TRANSFORMERS_SUPPORTED_MODELS.items()
        if model_class in ("TransformersForCausalLM", "TransformersMoEForCausalLM")
    }
    names = registry._TEXT_GENERATION_MODELS.keys() | on_the_backend
    return sorted(name for name in names if hasattr(transformers, name))


def small_config(name: str) -> Any:
    config_class = getattr(transformers, name).config_class
    settings = {"architectures": [name], **SETTINGS.get(config_class.model_type, {})}
    try:
        config = config_class(num_hidden_layers=LAYERS, **settings)
    except Exception:  # its other defaults need the default depth
        config = config_class(**settings)
    text = config.get_text_config()
    text.update(SETTINGS.get(text.model_type, {}))
    for key in ("num_experts", "n_routed_experts", "num_local_experts"):
        if isinstance(count := getattr(text, key, None), int) and count > EXPERTS:
            setattr(text, key, EXPERTS)
    return config


def saved_tensors(name: str) -> dict[str, torch.Tensor]:
    with DryRun(), torch.device("meta"):
        model = getattr(transformers, name)._from_config(small_config(name), dtype=torch.bfloat16)
    tensors = {n: t for n, t in model.state_dict().items() if n not in model.all_tied_weights_keys}
    return revert_weight_conversion(model, tensors)


def start(name: str, loads: bool, **overrides: Any) -> bool:
    """Returns whether the model runs on the Transformers backend."""
    flags = {"skip_tokenizer_init": True, "enforce_eager": True, "dtype": "bfloat16"}
    flags |= {"additional_config": {"vllm_loop_plugin": {"kernels": "reference"}}}
    if name == "FlintForCausalLM":
        flags["attention_backend"] = "FLASHINFER"
    tensors = saved_tensors(name) if loads else None
    with (
        tempfile.TemporaryDirectory() as folder,
        meta_engine.without_hardware(),
        hopper.TensorsOnTheHost(),
        mock.patch("torch.accelerator.current_device_index", return_value=0),
        # This check of vLLM's needs values.
        mock.patch("vllm_loop_plugin.minicpm3.backends._gathers_each_row_once"),
    ):
        small_config(name).save_pretrained(folder)
        init_workspace_manager(torch.device("meta"))
        config = vllm.EngineArgs(folder, hf_overrides=overrides, **flags).create_engine_config()
        with meta_engine.meta_model(config) as model:
            if tensors:
                meta_engine.load_headers(model, config, tensors)
    return config.model_config.using_transformers_backend()


def attempt(name: str, loads: bool, overrides: dict[str, Any]) -> str:
    try:
        on_the_backend = start(name, loads, **overrides)
    except CannotLoopError as error:
        return f"Refused: {error.reason}"
    except Exception:
        traceback.print_exc()
        return FAILS
    return "Loops on the Transformers backend" if on_the_backend else "Loops on vLLM's own class"


def result_of(name: str) -> str:
    def run(loads: bool, **overrides: Any) -> str:
        # A process for each start, since vLLM changes transformers' classes and its own settings.
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            return pool.submit(attempt, name, loads, overrides).result()

    last = small_config(name).get_text_config().num_hidden_layers - 1
    plan = {"slices": [[0, last - 1], [1, last - 1], [last, last + 1]]}  # it repeats, and skips
    result = run(loads=True, loop_settings=plan)
    if result != FAILS or run(loads=True) != FAILS:
        return result
    result = run(loads=False, loop_settings=plan)
    if result.startswith("Loops"):
        return f"{result}, but was not loaded: that fails unlooped too"
    if result == FAILS and run(loads=False) == FAILS:
        return "Unknown: even unlooped, vLLM does not build it from this config without a GPU"
    return result


def main(names: list[str]) -> None:
    results = collections.defaultdict(list)
    for name in names or text_architectures():
        result = result_of(name)
        results[result].append(f"`{name.removesuffix('ForCausalLM')}`")
        print(f"{name}: {result}", flush=True)
    if not names:
        rows = (f"| {result} | {', '.join(found)} |\n" for result, found in sorted(results.items()))
        PAGE.write_text(PAGE.read_text().partition(TABLE_HEAD)[0] + TABLE_HEAD + "".join(rows))
    sys.exit(FAILS in results)


if __name__ == "__main__":
    main(sys.argv[1:])
