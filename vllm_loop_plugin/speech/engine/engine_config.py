"""Sets up the engine for the Talker, and refuses what would not work, before any worker starts."""

import torch
from typing_extensions import override
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.platforms import current_platform
from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_loop_plugin.base import compat
from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.base.settings import Settings
from vllm_loop_plugin.base.validation import invalid, is_integer, refuse_flags
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.kernels.runtime.support import uses_gpu_kernels
from vllm_loop_plugin.speech import TALKER_CONFIG_FORMAT

WORKER = "vllm_loop_plugin.speech.engine.worker.TalkerWorker"
WHY_WEIGHTS_ARE_FIXED = "its embedding tables are precomputed at startup"
_REQUEST_CHECK = "vllm_loop_plugin.speech.utterance:RejectTextRequests"


class TalkerEngineConfig(VerifyAndUpdateConfig):
    @staticmethod
    @override
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        Settings.of(vllm_config.additional_config)
        _refuse_unsupported(vllm_config)
        _check_capture_layers(vllm_config)
        add_to_compile_key(vllm_config)
        model_config, parallel = vllm_config.model_config, vllm_config.parallel_config
        model_config.logits_processors = [_REQUEST_CHECK]
        # A frame's codes are returned as logprob token ids, one for each codebook.
        if model_config.max_logprobs != -1:
            codebooks = model_config.hf_config.speech["num_codebooks"]
            model_config.max_logprobs = max(model_config.max_logprobs, codebooks)
        # Token ids do not determine the input embeddings, so prefix hits would be wrong.
        vllm_config.cache_config.enable_prefix_caching = False
        if uses_gpu_kernels(vllm_config):
            _set_defaults_for_fusion(vllm_config)
        if parallel.worker_cls == "auto":
            parallel.worker_cls = WORKER
        if vllm_config.load_config.load_format in ("auto", "hf", "safetensors"):
            vllm_config.load_config.load_format = TALKER_CONFIG_FORMAT


def _set_defaults_for_fusion(vllm_config: VllmConfig) -> None:
    """Sets the options that the fused backbone needs, if it can run and they are unset."""
    kernels, compilation = vllm_config.kernel_config, vllm_config.compilation_config
    if (
        not platform_card().is_tuned
        or vllm_config.model_config.dtype != torch.bfloat16
        or vllm_config.model_config.quantization
        or vllm_config.parallel_config.world_size_across_dp > 1
    ):
        return
    if kernels.moe_backend == "auto":
        kernels.moe_backend = "triton"  # keeps the weight layout that the fused kernels read
    is_default = compat.is_unset(compilation.mode) and compat.is_unset(compilation.cudagraph_mode)
    if is_default and vllm_config.optimization_level > 0:
        # The fused kernels replace torch.compile, which saves over a minute at startup. Prompts
        # are short enough to run in full CUDA graphs too.
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.FULL


def _check_capture_layers(vllm_config: VllmConfig) -> None:
    config = vllm_config.model_config.hf_config
    layers, last = config.capture_layers, config.num_hidden_layers
    if not isinstance(layers, list) or not all(is_integer(n) and 0 <= n <= last for n in layers):
        remedy = f"Set it to a list of integers from 0 (the input) to {last} (the last output)."
        raise invalid("capture_layers", layers, remedy)


def _refuse_unsupported(vllm_config: VllmConfig) -> None:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    if parallel.worker_cls == "auto" and not current_platform.is_cuda():
        raise ValueError("The Talker needs an NVIDIA GPU, and vLLM found none.")
    if parallel.worker_cls != "auto" and not hasattr(
        resolve_obj_by_qualname(parallel.worker_cls), "take_trace"
    ):
        raise ValueError(f"--worker-cls must be a subclass of {WORKER}. Remove the flag.")
    has_connector = vllm_config.kv_transfer_config or vllm_config.cache_config.kv_offloading_size
    own_sampler = "it has its own sampler"
    no_split = "it cannot split its input embeddings"
    feeds_back = "the last stage samples the codes that the first stage needs as its next input"
    one_code = "each step makes 16 audio codes, and a draft proposes only the first"
    flags = [
        (vllm_config.speculative_config, "--speculative-config", one_code),
        (vllm_config.lora_config, "--enable-lora", "adapters would skip its code predictor"),
        (has_connector, "A KV connector", "token ids do not identify its KV cache blocks"),
        (parallel.pipeline_parallel_size > 1, "--pipeline-parallel-size", feeds_back),
        (parallel.prefill_context_parallel_size > 1, "Context parallelism", no_split),
        (parallel.enable_dbo, "--enable-dbo", no_split),
        (parallel.enable_batch_sharded_sampling, "Batch-sharded sampling", own_sampler),
        (vllm_config.watermark_config, "--watermark-config", own_sampler),
        (model.return_sampling_mask, "--return-sampling-mask", own_sampler),
        (set(model.logits_processors or ()) - {_REQUEST_CHECK}, "--logits-processors", own_sampler),
        (getattr(model, "masked_token_ids", None), "--masked-token-ids", own_sampler),
        (model.override_generation_config, "--override-generation-config", own_sampler),
        (vllm_config.weight_transfer_config, "--weight-transfer-config", WHY_WEIGHTS_ARE_FIXED),
        (model.enable_prompt_embeds, "--enable-prompt-embeds", "it takes embeddings in `context`"),
        (model.runner_type != "generate", f"--runner {model.runner_type}", "it only speaks"),
    ]
    refuse_flags("the Talker", ((on, flag, f"{why}. Remove the flag.") for on, flag, why in flags))
    if problem := compat.why_not_v2_runner(vllm_config):
        raise ValueError(f"The Talker needs vLLM's V2 model runner, {problem}.")
