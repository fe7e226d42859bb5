"""As `worker_extension_cls`, makes a MiniCPM3 prefill take its cached context in several parts."""

from vllm_loop_plugin.minicpm3 import backends

backends.CONTEXT_ROWS = 128


class Extension:
    pass
