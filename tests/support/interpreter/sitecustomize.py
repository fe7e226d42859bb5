"""vLLM's V2 runner asks for Triton's CPU back end, but runs in Triton's interpreter as well."""

import types

import triton.backends
import triton.language as tl
from triton.language.extra import libdevice

_DRIVER = types.SimpleNamespace(is_active=lambda: False)
_COMPILER = types.SimpleNamespace(supports_target=lambda _: False)
triton.backends.backends["cpu"] = types.SimpleNamespace(driver=_DRIVER, compiler=_COMPILER)
libdevice.log1p = lambda x: tl.log(1 + x)  # the rejection sampler needs it
