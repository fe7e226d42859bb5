"""Adds a looped model's plan, and its requests by depth, to `/metrics`."""

from typing import Any

from vllm_loop_plugin.base import patches
from vllm_loop_plugin.base.compat import VllmConfig
from vllm_loop_plugin.loop.depth import LOOP_PASSES
from vllm_loop_plugin.loop.depth.requests import most_passes
from vllm_loop_plugin.loop.family import looped_family, plan_of

# By depth. vLLM too keeps the metrics of only the process's latest engine.
_requests: dict[int, Any] = {}


def count_request(passes: int) -> None:
    if passes in _requests:
        _requests[passes].inc()


def add_loop_metrics() -> None:
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    def create(upstream: Any, logger: Any, vllm_config: VllmConfig, *args: Any, **kw: Any) -> None:
        upstream(logger, vllm_config, *args, **kw)
        _requests.clear()
        if looped_family(vllm_config.model_config.hf_config):
            _add_metrics(logger, vllm_config.model_config)

    patches.wrap(PrometheusStatLogger, "__init__", create)


def _add_metrics(logger: Any, model_config: Any) -> None:
    plan, model = plan_of(model_config.hf_config), model_config.served_model_name
    passes = most_passes(model_config) or 0
    facts = {
        "model_name": model,
        "plan": plan.order,
        "stored_layers": plan.num_stored,
        "visits": len(plan.visits),
        "passes": passes or "",
    }
    info = logger._gauge_cls(
        name="vllm:loop_plan_info",
        documentation="The order in which the looped model runs its layers.",
        labelnames=list(facts),
        multiprocess_mode="mostrecent",
    )
    info.labels(*map(str, facts.values())).set(1)
    requests = logger._counter_cls(
        name="vllm:loop_requests",
        documentation="Requests sent to the engine, by their number of passes.",
        labelnames=["model_name", LOOP_PASSES],
    )
    _requests.update({n: requests.labels(model, str(n)) for n in range(1, passes + 1)})
