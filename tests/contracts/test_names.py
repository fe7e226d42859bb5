"""Each name of vLLM's that the plugin imports, overrides or reads."""

import ast
import importlib
import inspect
import pkgutil
import re

import pytest

import vllm_loop_plugin
from tests.contracts import source

RUNNER, LAYERS = "vllm.v1.worker.gpu", "vllm.model_executor.layers"
MLA, MOE = f"{LAYERS}.attention.mla_attention", f"{LAYERS}.fused_moe"

# What we read or set beyond vLLM's documented interface, where building a model does not show it.
ATTRIBUTES = {
    "vllm.model_executor.model_loader:DefaultModelLoader": "counter_before_loading_weights Source",
    "vllm.model_executor.model_loader.reload.direct": "direct_reload_refusal",
    "vllm.model_executor.models.minicpm3:MiniCPM3Model": "_maybe_add_hidden_state",
    "vllm.config:ModelConfig": (
        "get_model_arch_config model_arch_config masked_token_ids "
        "word_embeddings_untied_by_checkpoint config_updated"
    ),
    "vllm.model_executor.models.interfaces:SupportsMultiModal": "_tower_model_names",
    "vllm.model_executor.models.registry": "_run_in_subprocess _LazyRegisteredModel",
    "vllm.model_executor.kernels.linear": "_POSSIBLE_KERNELS _POSSIBLE_FP8_KERNELS",
    f"{LAYERS}.rotary_embedding": "_ROPE_DICT",
    "vllm.platforms.interface:Platform": "_enum check_and_update_config",
    "vllm.v1.metrics.loggers:PrometheusStatLogger": "_gauge_cls _counter_cls",
    "vllm.v1.engine.input_processor:InputProcessor": "process_inputs model_config vllm_config",
    "vllm.compilation.breakable_cudagraph:BreakableCUDAGraphCapture": "add_eager",
    "vllm.config:SpeculativeConfig": "custom_method speculator_options target_model_config",
    "vllm.v1.metrics.perf": "_QUANT_WEIGHT_BYTE_SIZE",
    "vllm.v1.worker.lora_model_runner_mixin:LoRAModelRunnerMixin": "_set_active_loras",
    "vllm.entrypoints.serve.engine.serving:BaseServing": "_check_model model_config",
    "vllm.entrypoints.pooling.base.serving:PoolingBaseServing": "_check_model model_config",
    "vllm.lora.ops.torch_ops.lora_ops": "bgmv_expand bgmv_expand_slice",
    "vllm.lora.punica_wrapper.punica_cpu": "bgmv_expand bgmv_expand_slice",
    "vllm.config.utils": "is_runtime_default",
    "vllm.envs": "VLLM_RELOAD_MODE VLLM_MLA_DISABLE VLLM_BATCH_INVARIANT",
    "vllm.forward_context:ForwardContext": "no_compile_layers",
    "vllm.utils.jit_monitor": "is_active",
    "vllm.tool_parsers:ToolParser": (
        "engine_based_streaming supports_required_and_named model_tokenizer"
    ),
    MLA: (
        "init_mla_context_partial accumulate_mla_context_chunk "
        "align_mla_chunked_context_workspace_size build_mla_chunked_context_metadata"
    ),
    f"{MLA}:MLAAttention": "_v_up_proj impl kv_cache_dtype num_heads v_head_dim",
    f"{MLA}:MLACommonImpl": "_concat_k_nope_k_pe forward_mha kv_b_proj reserve_workspace",
    f"{MLA}:MLACommonMetadataBuilder": "metadata_cls reorder_batch_threshold",
    f"{MLA}:MLACommonMetadata": "head_dim slot_mapping num_decode_tokens num_actual_tokens prefill",
    f"{MLA}:MLACommonPrefillMetadata": "block_table chunked_context prefill_backend",
    f"{MLA}:MLACommonPrefillMetadata.ContextChunk": "token_slice",
    "vllm.v1.attention.backends.mla.prefill.flash_attn:FlashAttnPrefillBackend": (
        "requires_v_padding run_prefill_context_chunk"
    ),
    f"{LAYERS}.rotary_embedding.phi3_long_rope_scaled_rope:Phi3LongRoPEScaledRotaryEmbedding": (
        "use_long_rope original_max_position_embeddings"
    ),
    f"{LAYERS}.rotary_embedding:MRotaryEmbedding": "mrope_section",
    f"{MOE}.routed_experts:RoutedExperts": "apply_router_weight_on_input expert_map top_k",
    f"{LAYERS}.quantization.utils.marlin_utils_fp4": (
        "prepare_moe_mxfp4_layer_for_marlin prepare_nvfp4_moe_layer_for_marlin"
    ),
    f"{LAYERS}.quantization.compressed_tensors.schemes": (
        "CompressedTensorsW4A4Fp4 CompressedTensorsW4A4Mxfp4"
    ),
    "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata": (
        "non_spec_state_indices_tensor spec_state_indices_tensor num_accepted_tokens "
        "write_pos_d is_flush_d replayssm_seq_lens_d replayssm_align_block_size"
    ),
    "vllm.v1.worker.utils:AttentionGroup": "kv_cache_spec layer_names get_metadata_builder",
    "vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext": "compute_aligned_state_indices",
    "vllm.v1.worker.gpu_worker:Worker": "init_snapshot requested_memory model_runner",
    "vllm.v1.core.sched.output:SchedulerOutput": "preempted_req_ids finished_req_ids",
    "vllm.v1.core.sched.output:NewRequestData": (
        "req_id prefill_token_ids prompt_len sampling_params"
    ),
    f"{RUNNER}.model_runner:GPUModelRunner": "model_state",
    f"{RUNNER}.model_states.mamba_hybrid": "assign_replayssm_decode_planners",
    f"{RUNNER}.model_states.mamba_hybrid:MambaHybridModelState": (
        "_mamba_ctx prefix_caching num_accepted_tokens_gpu _use_replayssm_trackers"
    ),
    f"{RUNNER}.model_states.default:DefaultModelState": (
        "compute_sample_logits supports_prompt_embeds rope_state inputs_embeds_size "
        "max_num_reqs max_num_tokens"
    ),
    f"{RUNNER}.cudagraph_utils:ModelCudaGraphManager": "capture",
    f"{RUNNER}.spec_decode.speculator:DraftModelSpeculator": (
        "_build_uniform_attn_metadata _copy_request_inputs _map_kernel_block_tables "
        "_update_draft_decode_metadata supports_decode_metadata_update draft_attn_layer_names "
        "draft_logits draft_tokens idx_mapping input_buffers max_model_len_gpu sample_draft"
    ),
    f"{RUNNER}.mm.rope:RopeState": "init_prefill_positions get_positions",
    f"{RUNNER}.sample.output:SamplerOutput": (
        "sampled_token_ids logprobs_tensors num_nans num_sampled num_rejected"
    ),
    f"{RUNNER}.input_batch:InputBatch": (
        "has_prefill idx_mapping idx_mapping_np is_prefilling_np max_query_len "
        "num_computed_prefill_tokens_np num_computed_tokens_np num_reqs num_reqs_after_padding "
        "num_scheduled_tokens num_tokens num_tokens_after_padding positions prefill_len_np "
        "query_start_loc query_start_loc_np req_ids seq_lens seq_lens_cpu_upper_bound "
        "expanded_idx_mapping expanded_local_pos"
    ),
    "transformers:PreTrainedModel": "_from_config _init_weights",
    "torch.nn:Module": "_modules",
    "torch._C:TensorBase": "_version _make_subclass",
    "torch": "_scaled_mm",
    "torch.cuda": "_sleep",
}
# Names that vLLM sets or looks for from outside any class of ours, and the module that does.
LOOKED_FOR = {
    "get_model_state_cls": f"{RUNNER}.model_states",
    "process_weights_after_loading": "vllm.model_executor.model_loader.weight_utils",
    "_skip_layerwise_reload": "vllm.model_executor.model_loader.reload.layerwise",
    "allow_patterns_overrides": "vllm.model_executor.model_loader.default_loader",
    "secondary_weights": "vllm.model_executor.model_loader.default_loader",
    "_plans_replayssm_decode": f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn",
    "_replayssm_ring_start": f"{LAYERS}.mamba.gdn.qwen_gdn_linear_attn",
    "_k_scale": f"{LAYERS}.attention.attention",
    "W_UK_T": MLA,
    "_k_scale_float": f"{LAYERS}.quantization.kv_cache",
    "long_short_cos_sin_cache": f"{LAYERS}.rotary_embedding.phi3_long_rope_scaled_rope",
    "finish_streaming": "vllm.parser.abstract_parser",
    "skip_reasoning_parsing": "vllm.parser.abstract_parser",
}


def test_registration_meets_no_error():
    import vllm

    from vllm_loop_plugin import features

    vllm_loop_plugin.register()
    for table in (features.FAMILIES, features.FEATURES):
        assert [feature.fault for feature in features._load(table)] == [None] * len(table)
    assert "OuroForCausalLM" in vllm.ModelRegistry.get_supported_archs()


def test_every_module_imports():
    assert len(source.modules()) > 100


def _can_import(module, name):
    try:
        return hasattr(importlib.import_module(module), name) or bool(
            importlib.import_module(f"{module}.{name}")
        )
    except ImportError:
        return False


def test_every_import_resolves_also_inside_functions():
    imports = {
        (node.module, alias.name)
        for node in source.syntax_nodes()
        if isinstance(node, ast.ImportFrom)
        and node.module.partition(".")[0]
        in ("vllm", "transformers", "compressed_tensors", "humming")
        for alias in node.names
    }
    assert len(imports) > 100
    assert [pair for pair in sorted(imports) if not _can_import(*pair)] == []


def test_vllm_has_every_overridden_method_with_its_arguments():
    from vllm_loop_plugin.base.contracts import find_lost_override

    classes = source.subclasses_of_vllm()
    assert len(classes) > 30
    assert list(filter(None, map(find_lost_override, classes))) == []


def test_every_override_is_marked_as_one():
    """Only a marked method is checked. This also finds a name that vLLM has newly taken."""
    unmarked = {
        f"{base.__name__}.{name}"
        for cls in source.subclasses_of_vllm()
        for base in filter(source.is_ours, cls.__mro__)
        for name, member in vars(base).items()
        if inspect.isfunction(function := getattr(member, "__func__", member))
        and not name.startswith("__")
        and source.is_ours(function)
        and any(name in vars(stock) for stock in source.vllm_bases(cls))
        and not getattr(function, "__override__", False)
    }
    assert unmarked == {"TalkerState.compute_sample_logits"}  # 0.32 lacks it; see ATTRIBUTES


@pytest.mark.parametrize("owner", ATTRIBUTES)
def test_the_attributes_that_we_read_exist(owner):
    assert (
        set(ATTRIBUTES[owner].split()) - source.attributes_of(pkgutil.resolve_name(owner)) == set()
    )


@pytest.mark.parametrize("name", LOOKED_FOR)
def test_vllm_still_uses_the_names_that_we_share_with_it(name):
    assert re.search(rf"\b{name}\b", inspect.getsource(importlib.import_module(LOOKED_FOR[name])))


def test_no_private_name_is_read_without_a_contract():
    read, defined = set(), {"_replace", "_asdict", "_fields"}  # of named tuples
    defined.add("_C")  # vLLM's namespace in `torch.ops`
    for node in source.syntax_nodes():
        if isinstance(node, ast.Attribute):
            (read if isinstance(node.ctx, ast.Load) else defined).add(node.attr)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            read.add(getattr(node.args[1], "value", "computed"))
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    private = {name for name in read - defined if re.match("_[^_]", str(name))}
    assert "_mamba_ctx" in private
    assert private - {*" ".join(ATTRIBUTES.values()).split(), *LOOKED_FOR} == set()
