"""Pipeline parallelism. vLLM gives each stage a range of stored layers, and it runs their visits.

Activations only move on to later stages, so no boundary may lie inside the repeated layers.
"""

from itertools import pairwise

from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.loop.family import selected_family
from vllm_loop_plugin.loop.plan import Plan

_OTHER_WAY = "Use --tensor-parallel-size."


def own_stage(num_stored: int) -> range:
    """The stored layers of this worker."""
    from vllm.distributed import get_pp_group

    return _layers_of_stage(num_stored, get_pp_group().rank_in_group, get_pp_group().world_size)


def _layers_of_stage(num_stored: int, stage: int, num_stages: int) -> range:
    from vllm.distributed.utils import get_pp_indices

    return range(*get_pp_indices(num_stored, stage, num_stages))


def why_not_these_stages(vllm_config: VllmConfig) -> str | None:
    """The reason and the remedy, if the model cannot run in the stages that vLLM would make."""
    count = vllm_config.parallel_config.pipeline_parallel_size
    if count == 1:
        return None
    config = vllm_config.model_config.hf_config
    family = selected_family(config)
    plan, allowed = family.plan(config), family.stage_boundaries(config)
    best = _even_split(plan, allowed, count)
    if best is None:
        return (
            "a pass cannot go back to an earlier stage, and the layers outside the loop do not "
            f"give {count} stages. {_OTHER_WAY}"
        )
    if not family.has_stages:
        return f"the plugin does not split {family.title} into stages. {_OTHER_WAY}"
    if getattr(vllm_config.speculative_config, "method", "ngram") != "ngram":
        return f"its drafts have not been tested in stages. {_OTHER_WAY}"
    stages = [_layers_of_stage(plan.num_stored, stage, count) for stage in range(count)]
    remedy = f"Set VLLM_PP_LAYER_PARTITION={','.join(map(str, best))}."
    for layers in stages:
        if not plan.within(layers).visits:
            return f"the plan would leave a stage with no layer to run. {remedy}"
        if layers.start and layers.start not in allowed:
            pair = f"layers {layers.start - 1} and {layers.start}"
            return f"vLLM would split {pair}, which the loop needs in one stage. {remedy}"
    return None


def _even_split(plan: Plan, boundaries: list[int], count: int) -> list[int] | None:
    """The stored layers of each stage, such that the stages have about as many visits."""
    total = len(plan.visits)
    # Boundaries that differ only by skipped layers count as one.
    by_visits = {len(plan.within(range(layer)).visits): layer for layer in boundaries}
    options = sorted(by_visits.keys() - {0, total})
    if len(options) < count - 1:
        return None
    starts = [0]
    for stage in range(1, count):
        spare = len(options) - (count - 1 - stage)  # the later stages need one each
        chosen = min(options[:spare], key=lambda visits: abs(visits - total * stage / count))
        options = options[options.index(chosen) + 1 :]
        starts.append(by_visits[chosen])
    return [end - start for start, end in pairwise([*starts, plan.num_stored])]
