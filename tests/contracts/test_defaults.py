"""What each of our models and methods becomes on a Hopper GPU, with vLLM's default flags."""

import functools
import inspect
from unittest import mock

import pytest
import torch
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.distributed import get_pp_group
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.reload.inplace import reload_weights
from vllm.v1.worker.gpu.model_states import resolve_model_state_cls

from tests.contracts import hopper
from tests.contracts.models import VISITS, build, loaded, worker
from tests.support import families

COMPILED = CompilationMode.VLLM_COMPILE, CUDAGraphMode.FULL_AND_PIECEWISE
BREAKABLE = CompilationMode.NONE, CUDAGraphMode.FULL_AND_PIECEWISE  # as vLLM runs Qwen3.5
REFERENCE = {"additional_config": {"vllm_loop_plugin": {"kernels": "reference"}}}


def modes(config):
    return config.compilation_config.mode, config.compilation_config.cudagraph_mode


def decoder_of(model):
    return getattr(model, "language_model", model).model


@pytest.mark.parametrize(
    ("name", "architecture", "quantization", "compilation"),
    [
        ("sensenova", "SenseNovaLoopForConditionalGeneration", None, BREAKABLE),
        ("sensenova-nvfp4", "SenseNovaLoopForConditionalGeneration", "loop_fp4", BREAKABLE),
        ("sensenova-mixed", "SenseNovaLoopForConditionalGeneration", "loop_fp4", BREAKABLE),
        ("sensenova-awq", "Qwen3_5LoopForConditionalGeneration", "auto_awq", BREAKABLE),
        ("ouro", "OuroForCausalLM", None, COMPILED),
        ("nanbeige", "NanbeigeForCausalLM", None, COMPILED),
        (
            "huginn",
            "RavenForCausalLM",
            None,
            (CompilationMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY),
        ),
        ("looped-llama", "LlamaForCausalLM", None, COMPILED),
        ("looped-qwen3_5", "Qwen3_5ForConditionalGeneration", None, BREAKABLE),
        ("minicpm3", "LatentMiniCPM3ForCausalLM", None, COMPILED),
        ("talker", "Qwen3OmniTalkerForSpeech", None, (CompilationMode.NONE, CUDAGraphMode.FULL)),
        ("mxfp4-experts", "Qwen3MoeForCausalLM", "loop_fp4", COMPILED),
        ("gpt-oss", "Fp4GptOssForCausalLM", "loop_fp4", COMPILED),
        ("svdquant", "Qwen3ForCausalLM", "nunchaku", COMPILED),
    ],
    ids=lambda value: value if isinstance(value, str) and value.islower() else "",
)
def test_the_config(name, architecture, quantization, compilation, config_of):
    config = config_of(name)
    model = config.model_config
    assert (model.architecture, model.quantization) == (architecture, quantization)
    assert modes(config) == compilation


def test_mtp_gets_our_head_and_keeps_whole_graphs(config_of):
    config = config_of(
        "sensenova", speculative_config={"method": "mtp", "num_speculative_tokens": 2}
    )
    assert config.speculative_config.draft_model_config.architecture == "SenseNovaLoopMTP"
    assert modes(config) == BREAKABLE


def test_the_talker_keeps_an_explicit_choice_of_graphs(config_of):
    config = config_of("talker", compilation_config={"cudagraph_mode": "NONE"})
    assert modes(config) == (CompilationMode.VLLM_COMPILE, CUDAGraphMode.NONE)


def test_off_hopper_the_talker_gets_vllms_defaults(config_of):
    with hopper.as_capability(8, 9):
        config = config_of("talker")
    assert (modes(config), config.kernel_config.moe_backend) == (COMPILED, "auto")


def test_minicpm3_caches_288_values_a_token_and_layer(config_of):
    config = config_of("minicpm3")
    build(config)
    layers = config.compilation_config.static_forward_context.values()
    specs = [layer.get_kv_cache_config(config).spec for layer in layers]
    assert [spec.page_size_bytes / spec.block_size / 2 for spec in specs] == [288, 288]


def test_sensenovas_awq_layers_run_on_our_kernels(config_of):
    layers = decoder_of(build(config_of("sensenova-awq"))).modules()
    packed = (m for m in layers if isinstance(m, LinearBase) and hasattr(m, "qweight"))
    assert {type(layer.quant_method).__name__ for layer in packed} == {"AwqLinearMethod"}


def test_sensenova_gets_the_steady_decode_state(config_of):
    config = config_of("sensenova")
    assert resolve_model_state_cls(config, build(config)).__name__ == "SteadyDecodeState"


@pytest.mark.parametrize("family", families.MODELS)
def test_vllms_decoder_runs_each_visit_once_in_order_with_its_own_cache(family, config_of):
    config = config_of(f"looped-{family}")
    with loaded(config) as model:
        layers, ran = model.layer_list.layers, []
        x = torch.zeros(3, config.model_config.get_hidden_size(), dtype=torch.bfloat16)

        def run(visit, *args, **kwargs):
            ran.append(visit)
            if len(ran) == len(VISITS):
                raise InterruptedError  # the final norm needs a GPU
            has_residual = "residual" in inspect.signature(type(visit).forward).parameters
            return (x, x) if has_residual else x

        for visit in layers:
            visit.forward = functools.partial(run, visit)
        positions = torch.arange(3).repeat(3, 1) if config.model_config.uses_mrope else None
        with set_forward_context(None, config, skip_compiled=True), pytest.raises(InterruptedError):
            model.forward(None, torch.arange(3) if positions is None else positions, None, x)

    assert ran == list(layers)
    stored = [layers.get_submodule(str(layer)) for layer in VISITS]
    assert list(map(matrices, ran)) == list(map(matrices, stored))
    holders = [m for visit in ran for m in visit.modules() if isinstance(m, AttentionLayerBase)]
    names = [getattr(holder, "layer_name", None) or holder.prefix for holder in holders]
    registry = config.compilation_config.static_forward_context
    assert [registry[name] for name in names] == holders
    assert len(set(names)) == len(holders)


@pytest.mark.parametrize("first", [3, 4])  # the stage starts at layer 3, which the plan may skip
def test_on_the_backend_a_later_stage_hands_its_input_to_its_first_visit_alone(first, config_of):
    plan = {"slices": [[0, 3], [1, 3], [first, first + 1], [first, first + 2]]}
    config, inputs = config_of("looped-llama", hf_overrides={"loop_settings": plan}), []

    def add_one(x, **_):
        inputs.append(x.mean().item())
        if len(inputs) == 3:
            raise InterruptedError  # the final norm needs a GPU
        return x + 1

    # This process is rank 0, and the second of two stages.
    last = {"world_size": 2, "rank_in_group": 1, "ranks": [1, 0]}
    with worker(config), mock.patch.multiple(get_pp_group(), **last):
        model = get_model(vllm_config=config)
        for visit in model.model.layers:
            visit.forward = add_one
        received = model.make_empty_intermediate_tensors(3, torch.bfloat16, "cpu")
        with set_forward_context(None, config, skip_compiled=True), pytest.raises(InterruptedError):
            model.forward(None, torch.arange(3), received)
    assert inputs == [0, 1, 2]
    assert [len(visit._forward_pre_hooks) for visit in model.model.layers] == [1, 0, 0]
    # The first stage has the repeats 6 and 7.
    names = (name.split(".")[2] for name in config.compilation_config.static_forward_context)
    assert sorted(names) == [str(first), str(first + 1), "8"]


def matrices(layer):
    return [module for module in layer.modules() if isinstance(module, LinearBase)]


@pytest.mark.parametrize("family", ["llama", "qwen2", "phi3", "olmo2", "olmo3"])
def test_the_backends_decoder_compiles_into_one_graph_of_all_visits(family, config_of):
    config = config_of(f"looped-{family}")
    with loaded(config) as model, set_forward_context(None, config):
        assert config.model_config.using_transformers_backend()
        assert modes(config) == COMPILED
        graphs, ids = [], torch.arange(3)[None]

        def keep(graph, inputs):
            graphs.append((graph, inputs))
            raise InterruptedError  # its attention needs a GPU

        compiled = torch.compile(model.model.forward, backend=keep, fullgraph=True)
        torch._dynamo.reset()
        with pytest.raises(Exception, match="InterruptedError"):
            compiled(input_ids=ids, position_ids=ids, use_cache=False, return_dict=False)
    ((graph, _),) = graphs
    attends = [node for node in graph.graph.nodes if "unified_attention" in str(node.target)]
    assert len(attends) == len(VISITS)


def snapshot(model):
    """Without the cache scales as loaded: attention reads only its copies of them."""
    parameters = (
        pair for pair in model.named_parameters() if ".attn." not in pair[0] or pair[1].dim() > 1
    )
    return {name: (parameter.data_ptr(), parameter.clone()) for name, parameter in parameters}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("sensenova", {}),
        ("sensenova-awq", {}),
        ("minicpm3", {}),
        ("svdquant", {}),
        # Humming packs on the GPU. The reference replaces the same parameters.
        ("sensenova-nvfp4", REFERENCE),
        ("nvfp4-llama", REFERENCE),
        ("looped-llama", {}),
        ("looped-nvfp4-llama", REFERENCE),
        ("mxfp4-experts", REFERENCE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_reload_restores_every_parameter_in_place(name, flags, config_of, vllm_log):
    config = config_of(name, **flags)
    with loaded(config) as model:
        before = snapshot(model)
        for parameter in model.parameters():  # as after a level 2 sleep
            parameter.untyped_storage().fill_(0)
        reload_weights(config, model, None, None, is_checkpoint_format=True)
    torch.testing.assert_close(snapshot(model), before, rtol=0, atol=0)
    assert "Attention: Failed to load" not in vllm_log.text


def test_no_two_threads_build_the_same_humming_kernel(config_of, monkeypatch):
    from humming.jit.runtime import KernelRuntime

    stock, built = KernelRuntime.compile_many, []
    monkeypatch.setattr(KernelRuntime, "compile_many", getattr(stock, "unpatched", stock))

    def build(**options):
        built.append(options["tile"])
        return options["tile"]

    tiles = [8, 16, 8, 32, 16]
    with loaded(config_of("gpt-oss")):
        assert KernelRuntime.compile_many([(build, {"tile": tile}) for tile in tiles], -1) == tiles
    assert sorted(built) == [8, 16, 32]


@pytest.mark.parametrize("most", [512, 2048, 8192])
def test_the_talkers_warm_up_meets_every_variant_of_vllms_expert_kernel(most):
    from vllm.model_executor.layers.fused_moe.fused_moe import get_default_config

    from vllm_loop_plugin.speech.talker.backbone import warm_up_sizes

    def variant(tokens):  # Triton specializes an integer argument that is a multiple of 16
        return str(get_default_config(tokens, 128, 384, 1024, 6, None)), 6 * tokens % 16 == 0

    assert set(map(variant, warm_up_sizes(most))) == set(map(variant, range(1, most + 1)))
