"""vLLM's KV connectors under their own names, for a model whose name includes its loop.

OffloadingConnector hashes the model's name into its folders and object keys, and NIXL into the
handshake between a prefill and a decode engine. `connectors.py` points vLLM to this module.
"""

import copy
import functools
from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_loop_plugin.base.compat import Mixin
from vllm_loop_plugin.loop.connectors import loop_fingerprint


class _NamedAfterTheLoop(Mixin):
    def __init__(self, vllm_config: VllmConfig, role: Any, kv_cache_config: Any) -> None:
        renamed = copy.copy(vllm_config)
        renamed.model_config = copy.copy(vllm_config.model_config)
        renamed.model_config.model += f"@{loop_fingerprint(vllm_config)}"
        super().__init__(renamed, role, kv_cache_config)


@functools.cache
def __getattr__(name: str) -> Any:
    if not name.endswith("Connector"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    upstream = KVConnectorFactory.get_connector_class_by_name(name)
    # MultiConnector finds a connector's metrics by the name of its class.
    return type(upstream.__name__, (_NamedAfterTheLoop, upstream), {"__module__": __name__})
