"""With `--use-replayssm`, the layer that plans a cache group's step is the one that runs first."""

from types import SimpleNamespace

import pytest
from vllm.v1.worker.gpu.model_states import mamba_hybrid
from vllm.v1.worker.replayssm_utils import assign_replayssm_decode_planners

from tests.contracts.models import build
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.loop.replayssm import check_planners


@pytest.fixture
def looped(config_of):
    """Its DeltaNet layers as they run, and all layers by name.

    They are numbered 0, 1, 2, 4, 5, 8, 10, 11 and 6: repeats come after the eight stored layers.
    """
    config = config_of("sensenova", use_replayssm=True)
    visits = build(config).language_model.model.layers
    deltanets = [visit.linear_attn for visit in visits if visit.layer_type == "linear_attention"]
    return deltanets, config.compilation_config.static_forward_context


def assign(groups, layers, planner):
    names = [sorted(layer.prefix for layer in group) for group in groups]
    cache = SimpleNamespace(kv_cache_groups=[SimpleNamespace(layer_names=each) for each in names])
    planner(cache, layers)
    return [[layer._plans_replayssm_decode for layer in group] for group in groups]


def test_a_repeat_plans_for_stored_layers_that_follow_it(looped):
    deltanets, layers = looped
    groups = [deltanets[:3], deltanets[3:6], deltanets[6:]]
    plans = assign(groups, layers, mamba_hybrid.assign_replayssm_decode_planners)
    assert plans == [[True, False, False]] * 3
    check_planners((layer, group) for group in groups for layer in group)


def test_a_start_with_vllms_own_choice_would_be_refused(looped):
    deltanets, layers = looped
    group = deltanets[6:]
    assert assign([group], layers, assign_replayssm_decode_planners)[0].index(True) == 2
    with pytest.raises(BrokenContractError, match="would run before the layer that plans"):
        check_planners((layer, group) for layer in group)
