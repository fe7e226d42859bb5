"""Admits the KV connectors that move each visit's cache, and keeps different loops' caches apart.

vLLM's KV cache config lists every visit, so a connector that follows it needs no help to count.
But vLLM identifies stored or sent caches by the checkpoint's name and sizes, which two loops of one
checkpoint share. So whatever leaves the engine also gets the loop's fingerprint.
"""

import copy
import hashlib
import json
from typing import Any

from vllm.config import VllmConfig

from vllm_loop_plugin.base.validation import invalid
from vllm_loop_plugin.loop.family import selected_family

_CLASSES = f"{__package__}.connector_classes"
_NIXL = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
# What these hold ends with the engine.
_PRIVATE = ("SimpleCPUOffloadConnector", "DecodeBenchConnector", "PrefillBenchConnector")
_COUNTS_LAYERS = "it counts stored layers, not visits"
_MIXES_LOOPS = "it would take another loop's caches for this one's"
_WHY_NOT = {
    "LMCacheConnectorV1": _COUNTS_LAYERS,
    "LMCacheMPConnector": _MIXES_LOOPS,
    "MooncakeStoreConnector": _COUNTS_LAYERS,
    "MooncakeConnector": _MIXES_LOOPS,
}
_UNCHECKED = "it is not known to move each visit's cache, and to keep different loops apart"
_REMEDY = (
    "Use --kv-offloading-size with the native back end, OffloadingConnector (its fs tier keeps "
    "caches in files) or NixlConnector."
)
# OffloadingConnector's stores. Those that outlive an engine are keyed by the model's name.
_SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec", "FSOffloadingSpec")
_TIERS = ("fs", "obj", "p2p")


def loop_fingerprint(vllm_config: VllmConfig) -> str:
    """Differs for any two loops of one checkpoint, also where they have equally many visits."""
    config = vllm_config.model_config.hf_config
    family = selected_family(config)
    settings = {key: getattr(config, key, None) for key in family.settings}
    loop = json.dumps([str(family.plan(config)), settings], sort_keys=True)
    return f"loop-{hashlib.sha256(loop.encode()).hexdigest()[:16]}"


def configure_connectors(vllm_config: VllmConfig) -> None:
    cache = vllm_config.cache_config
    is_offloading = cache.kv_offloading_size is not None
    if is_offloading and cache.kv_offloading_backend != "native":
        raise _refusal(f"--kv-offloading-backend {cache.kv_offloading_backend}", _MIXES_LOOPS)
    if getattr(vllm_config.attention_config, "hisparse_config", None):  # it adds its own connector
        raise _refusal("hisparse_config in --attention-config", _UNCHECKED)
    if vllm_config.kv_transfer_config is not None:
        # The caller may pass the same object to another engine.
        transfer = vllm_config.kv_transfer_config = copy.deepcopy(vllm_config.kv_transfer_config)
        if is_offloading:  # as vLLM will set them later, keeping the other fields
            transfer.kv_connector, transfer.kv_role = "OffloadingConnector", "kv_both"
        _configure(vars(transfer), vllm_config)


def _configure(fields: dict[str, Any], vllm_config: VllmConfig) -> None:
    """`fields` are those of a `KVTransferConfig`, and are changed in place."""
    name, extra = fields.get("kv_connector"), fields.setdefault("kv_connector_extra_config", {})
    if (module := fields.get("kv_connector_module_path")) not in (None, _CLASSES):
        raise _refusal(f"The KV connector {name} of {module}", _UNCHECKED)
    if name == "MultiConnector":
        for child in extra.get("connectors", ()):
            _configure(child, vllm_config)
    elif name == "ExampleConnector":  # its files are keyed by the tokens alone
        folder = extra.get("shared_storage_path", "/tmp")
        extra["shared_storage_path"] = f"{folder}/{loop_fingerprint(vllm_config)}"
    elif name == "OffloadingConnector":
        _refuse_unknown_stores(extra)
        fields["kv_connector_module_path"] = _CLASSES
    elif name in _NIXL:
        if vllm_config.parallel_config.pipeline_parallel_size > 1:
            raise ValueError(
                f"{name} does not work with a looped model in pipeline stages: it sorts all "
                "repeats after the last stage's layers. Use --tensor-parallel-size."
            )
        if (mode := extra.get("transfer_mode", "pull")) not in ("pull", "push"):
            raise invalid("transfer_mode", mode, 'Set it to "pull" or "push".')
        if name == "NixlConnector" and mode == "push":
            fields["kv_connector"] = "NixlPushConnector"
        fields["kv_connector_module_path"] = _CLASSES
    elif name is not None and name not in _PRIVATE:
        raise _refusal(f"The KV connector {name}", _WHY_NOT.get(name, _UNCHECKED))


def _refuse_unknown_stores(extra: dict[str, Any]) -> None:
    if (spec := extra.get("spec_name", _SPECS[0])) not in _SPECS:
        raise _refusal(f"The offloading spec {spec}", _UNCHECKED)
    for tier in extra.get("secondary_tiers", ()):
        if isinstance(tier, dict) and tier.get("type") not in _TIERS:
            raise _refusal(f"The offloading tier {tier.get('type')}", _UNCHECKED)


def _refusal(what: str, why: str) -> ValueError:
    return ValueError(f"{what} does not work with a looped model: {why}. {_REMEDY}")
