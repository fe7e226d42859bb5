"""The steps of a layer of Llama's kind, each on the plugin's kernel where an engine has one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig

from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.kernels.dense import linear as dense
from vllm_loop_plugin.kernels.fusion import Norm, silu_and_multiply
from vllm_loop_plugin.kernels.residual import fused, reference
from vllm_loop_plugin.kernels.residual.reference import Addition
from vllm_loop_plugin.kernels.runtime.support import why_no_gpu_kernels
from vllm_loop_plugin.loop.fused import choice
from vllm_loop_plugin.loop.fused.attention import Mixer

NORMS, ROPE = "fused norms", "fused RoPE"
_FEW_TOKENS = 32  # up to here, a norm lets the linear layer after it start early


def _operands(norm: Any) -> Norm | None:
    return None if norm is None else (norm.weight, norm.variance_epsilon)


def project(layer: Any, x: Tensor) -> Tensor:
    """One of vLLM's linear layers, whether or not it also returns a bias that it did not add."""
    y = layer(x)
    return y[0] if isinstance(y, tuple) else y


@dataclass(frozen=True)
class Ops:
    """By default all steps run in PyTorch or on vLLM's kernels. Norms are vLLM's `RMSNorm`s.

    Layers hand on the residual stream as an `Addition` that is not yet computed, so that one kernel
    can do it together with the next sublayer's norm.
    """

    uses_triton: bool = False
    fuses_rope: bool = False
    decode_tokens: int = 0  # the most of one request that the decode attention takes
    gated: frozenset[Any] = frozenset()  # the layers that have SiLU in their epilogue

    def read(self, stream: Addition, norm: Any = None) -> tuple[Tensor, Tensor]:
        """The residual stream after `norm`, and before it."""
        if not self.uses_triton or torch.compiler.is_compiling():
            return reference.add_and_norm(stream, _operands(norm))
        is_few = len(stream.branch) <= _FEW_TOKENS
        return fused.add_and_norm(stream, _operands(norm), starts_next=is_few)

    def sublayer(
        self,
        stream: Addition,
        branch: Callable[[Tensor], Tensor],
        *,
        before: Any = None,
        after: Any = None,
        on_sum: Any = None,
    ) -> Addition:
        """on_sum(stream + after(branch(before(stream)))), where the three are optional norms."""
        x, residual = self.read(stream, before)
        return Addition(branch(x), residual, _operands(after), _operands(on_sum))

    def attend(self, mixer: Mixer, positions: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not self.fuses_rope or torch.compiler.is_compiling():
            return mixer.as_in_vllm(positions, q, k, v)
        return mixer.fused(self.decode_tokens, positions, q, k, v)

    def mlp(self, gate_up: Any, down: Any, x: Tensor) -> Tensor:
        if not self.uses_triton or torch.compiler.is_compiling():
            return project(down, silu_and_multiply(project(gate_up, x)))
        if gate_up in self.gated and 0 < len(x) <= gate_up.quant_method.gated_tokens:
            return project(down, gate_up.quant_method.apply_gated(gate_up, x))
        return project(down, dense.gate(project(gate_up, x).contiguous()))


def choose_ops(mixers: list[Mixer], gate_ups: Iterable[Any], vllm_config: VllmConfig) -> Ops:
    """Call it after loading, once the linear layers have their kernels."""
    paths, no_triton = tuned_paths(vllm_config), why_no_gpu_kernels(vllm_config)
    no_cuda = choice.why_no_decode_kernels(vllm_config)
    no_rope = no_triton or mixers[0].why_no_fused_rope()
    most_tokens = 1 + vllm_config.num_speculative_tokens

    def prepare_decode() -> str | None:
        if any(mixer.attn.sliding_window for mixer in mixers):
            return "a layer has a sliding window"
        if len({(type(m.attn.impl), m.attn.kv_cache_dtype) for m in mixers}) > 1:
            return "the layers differ in their back end or their KV cache's dtype"
        return mixers[0].prepare_decode(most_tokens, vllm_config)

    def is_gated(layer: Any) -> bool:
        why_not = choice.why_no_decode_kernels(vllm_config, portable=True)
        why_not = why_not or choice.guarded(choice.prepare_gate, layer, vllm_config)
        return paths.choose(choice.GATE, why_not)

    uses_triton, fuses_rope = paths.choose(NORMS, no_triton), paths.choose(ROPE, no_rope)
    decodes = paths.choose(choice.ATTENTION, no_cuda or no_rope or choice.guarded(prepare_decode))
    return Ops(
        uses_triton, fuses_rope, most_tokens * decodes, frozenset(filter(is_gated, gate_ups))
    )
