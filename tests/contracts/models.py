"""Each of our models and methods as a small checkpoint, and its start with vLLM's defaults."""

import contextlib
import functools
from unittest import mock

from vllm import EngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.usage.usage_lib import UsageContext
from vllm.utils.torch_utils import set_default_torch_dtype

from tests.contracts.hopper import TensorsOnTheHost
from tests.quantization.fp4.test_experts_engine import write_gpt_oss
from tests.support import families, family_goldens, goldens, nunchaku, omni, published
from tests.support import quantize as q
from tests.support.configs import single_rank
from vllm_loop_plugin.quantization.svdquant.format import Scheme

PLAN = {"slices": [[0, 4], [1, 4], [1, 2], [5, 6]]}
VISITS = [0, 1, 2, 3, 1, 2, 3, 1, 5]
LOOP_FP4 = {"quantization": "loop_fp4"}
LOOP_BOTH_LAYERS = {"hf_overrides": {"loop_settings": {"slices": [[0, 2], [0, 2]]}}}


def _looped(family, folder):
    families.write_model(family, folder)
    q.update_config(folder, loop_settings=PLAN)


def _nvfp4(family, folder):
    families.write_model(family, folder, num_hidden_layers=2)
    rules = {"k_proj": q.nvfp4("modelopt", 7e-4), "_proj": q.nvfp4("modelopt")}
    q.quantize_folder(folder, rules, q.modelopt_config())


def _experts(folder):
    families.write_model("qwen3_moe", folder, num_hidden_layers=2)
    ignore = ["lm_head", "re:.*self_attn", "re:.*mlp.gate$"]
    config = q.compressed_config(q.compressed_group("mxfp4"), ignore=ignore)
    q.quantize_folder(folder, {"experts": q.mxfp4}, config)


def _nunchaku(scheme, stored_format, folder):
    families.write_model("qwen3", folder, num_hidden_layers=2)
    rules = {"_proj": nunchaku.quantizer(scheme, shares=("smoothing", "down"))}
    nunchaku.quantize_folder(folder, rules, stored_format)


# name -> what writes the checkpoint, and the flags that the docs give for it
CHECKPOINTS = {
    "sensenova": (functools.partial(goldens.write_case, "release"), {}),
    "sensenova-nvfp4": (published.nvfp4_w4a16, {}),
    "sensenova-mixed": (published.mixed, {}),
    "sensenova-awq": (published.awq, {}),
    **{n: (functools.partial(family_goldens.write_case, n), {}) for n in family_goldens.CASES},
    **{f"looped-{family}": (functools.partial(_looped, family), {}) for family in families.MODELS},
    "minicpm3": (functools.partial(families.write_model, "minicpm3", num_hidden_layers=2), {}),
    "talker": (omni.write_checkpoint, {"config_format": "qwen3_omni_talker"}),
    "nvfp4-qwen3": (functools.partial(_nvfp4, "qwen3"), LOOP_FP4),
    "nvfp4-llama": (functools.partial(_nvfp4, "llama"), LOOP_FP4),  # on the Transformers backend
    "looped-nvfp4-llama": (functools.partial(_nvfp4, "llama"), LOOP_BOTH_LAYERS),
    "mxfp4-experts": (_experts, LOOP_FP4),
    "gpt-oss": (functools.partial(write_gpt_oss, "mxfp4"), LOOP_FP4),
    "svdquant": (functools.partial(_nunchaku, Scheme.INT4, {"rank": 16}), {}),
    "nunchaku-awq": (functools.partial(_nunchaku, Scheme.AWQ, {"awq_layers": ("re:.*",)}), {}),
    "stock-qwen3": (functools.partial(families.write_model, "qwen3", num_hidden_layers=1), {}),
}


def serve_config(folder, name, **flags):
    """As `vllm serve` resolves it."""
    arguments = EngineArgs(str(folder), **CHECKPOINTS[name][1] | flags)
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


@contextlib.contextmanager
def worker(config):
    config.device_config.device = "cpu"
    if config.load_config.load_format == "qwen3_omni_talker":  # the Talker's worker registers it
        config.load_config.load_format = "auto"
    with single_rank(config), TensorsOnTheHost():
        yield


def build(config):
    with worker(config), set_default_torch_dtype(config.model_config.dtype):
        return initialize_model(config)


# All that compiles or launches a kernel as weights load. What chooses a kernel still runs.
_GPU_WORK = {
    "vllm_loop_plugin.quantization.svdquant.awq.compile_kernels": None,
    "vllm_loop_plugin.quantization.svdquant.linear.compile_kernels": None,
    "vllm_loop_plugin.quantization.fp4.experts.Fp4ExpertsMethod._trials": {},
    "vllm_loop_plugin.quantization.fp4.experts.find_fault": None,
    "vllm_loop_plugin.quantization.fp4.experts.load": None,
    "vllm_loop_plugin.quantization.fp4.packed.PackedLayer.compile_kernels": None,
    "vllm_loop_plugin.kernels.w4.fp4.linear.find_fault": None,
    "vllm_loop_plugin.quantization.fp4.linear.prove_backend": None,
    "vllm_loop_plugin.quantization.fp4.packed.PackedLayer.apply": mock.MagicMock(),
    "vllm_loop_plugin.families.sensenova.decode_kernels.find_fault": None,
    "vllm_loop_plugin.loop.fused.step.Trial.find_fault": None,
    "vllm_loop_plugin.kernels.attention.decode.compile_kernels": None,
    "vllm_loop_plugin.kernels.dense.streaming.compile_kernels": None,
    "vllm_loop_plugin.kernels.w4.svdquant.linear._gated_plan": mock.MagicMock(),
    "vllm_loop_plugin.kernels.w4.svdquant.linear.load": None,
    "vllm_loop_plugin.speech.talker.backbone.Backbone._find_fault": None,
    "vllm.model_executor.layers.quantization.auto_awq.AutoAWQMarlinLinearMethod."
    "process_weights_after_loading": None,
}
_PACKING = {
    "vllm_loop_plugin.kernels.w4.experts.humming.pack": lambda experts, dtype, **_: experts,
    "vllm_loop_plugin.kernels.w4.fp4.humming_layout.repack": lambda codes, scales, *_: (
        codes,
        scales,
    ),
}


@contextlib.contextmanager
def loaded(config):
    """Yields the model with its weights, in its worker."""
    with contextlib.ExitStack() as stack:
        for target, result in _GPU_WORK.items():
            stack.enter_context(mock.patch(target, return_value=result, create=True))
        for target, replacement in _PACKING.items():
            stack.enter_context(mock.patch(target, replacement, create=True))
        stack.enter_context(worker(config))
        yield get_model(vllm_config=config)
