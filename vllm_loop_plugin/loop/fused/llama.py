"""Steps of few tokens for a family that is built on vLLM's Llama.

vLLM compiles that decoder once, for any number of tokens. Steps of few tokens bypass the compiled
graph, and run the same layers on the plugin's kernels.
"""

import functools
from typing import Any

import torch
from torch import Tensor
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context

from vllm_loop_plugin.base.compat import Mixin
from vllm_loop_plugin.base.tuned_paths import first_reason, tuned_paths
from vllm_loop_plugin.kernels.residual.reference import Addition
from vllm_loop_plugin.loop.fused import choice, step
from vllm_loop_plugin.loop.fused.attention import Mixer
from vllm_loop_plugin.loop.fused.ops import Ops, choose_ops, project
from vllm_loop_plugin.loop.plan import Between
from vllm_loop_plugin.quantization.few_tokens import few_tokens_of
from vllm_loop_plugin.quantization.unquantized import unquantized_layers

FUSED_STEPS = "fused decode steps"
_MOST_TOKENS = 32  # of any few-token kernel


def _mixer(layer: Any) -> Mixer:
    return Mixer(layer.self_attn.rotary_emb, layer.self_attn.attn)


def _linears(layer: Any) -> tuple[Any, ...]:
    attention, mlp = layer.self_attn, layer.mlp
    return attention.qkv_proj, attention.o_proj, mlp.gate_up_proj, mlp.down_proj


class FusedLlama(Mixin):
    """Precedes `LoopedModel`. What runs between passes, if anything, must be the final norm."""

    # A layer's attributes for the norms of its attention's and its MLP's output, if it has them.
    output_norms: tuple[str, ...] = ()

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self._ops, self._few_tokens = Ops(), 0
        self._steps, self._pass_ends = self.plan.steps, self.plan.pass_ends

    def choose_kernels(self, vllm_config: VllmConfig) -> None:
        pairs = zip(self._steps, self.model.layers, strict=True)
        visits = [layer for each, layer in pairs if not isinstance(each, Between)]
        own_sizes = vllm_config.compilation_config.compile_sizes or ()
        why_not = choice.why_no_decode_kernels(vllm_config) or first_reason(
            (vllm_config.lora_config, choice.LORA),
            (step.decodes_in_pieces(vllm_config), step.IN_PIECES),
            (step.is_compiled_whole(vllm_config), "the whole model is compiled"),
            # The warm-up would bypass those graphs, which would first run during graph capture.
            (any(size <= _MOST_TOKENS for size in own_sizes), "compile_sizes has such steps"),
        )
        if why_not is None:
            linears = unquantized_layers(self.model.layers, self.lm_head)
            choice.use_streaming(linears, None, vllm_config)
            self._few_tokens = min(few_tokens_of(each) for v in visits for each in _linears(v))
            why_not = None if self._few_tokens else "a linear layer is not on the plugin's kernels"
        if tuned_paths(vllm_config).choose(FUSED_STEPS, why_not):
            gate_ups = dict.fromkeys(visit.mlp.gate_up_proj for visit in visits)
            self._ops = choose_ops(list(map(_mixer, visits)), gate_ups, vllm_config)

    @override
    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        if self._few_tokens and not torch.compiler.is_compiling():
            control, context = self.pass_control, get_forward_context()
            if control.is_on and control.is_first_step and context.attn_metadata is None:
                self._warm_up(positions, self._embed(input_ids, inputs_embeds))
            # Outside CUDA graphs, the compiled decoder would run the passes that are not needed.
            is_ours = 0 < len(positions) <= self._few_tokens or control.skips_passes
            if is_ours and step.may_choose_kernels(context):
                embeddings = self._embed(input_ids, inputs_embeds)
                return self.output_of_passes(self._run_fused(positions, embeddings))
        output = super().forward(input_ids, positions, intermediate_tensors, inputs_embeds)
        if not self.model.aux_hidden_state_layers:
            return output
        last, earlier = output
        return self.output_of_passes([*map(self.model.norm, earlier), last])

    def output_of_passes(self, outputs: list[Tensor]) -> Tensor:
        """`outputs` are the final norm's, after each pass.

        To get the earlier ones, set the decoder's `aux_hidden_state_layers` to the `Between` steps.
        """
        return outputs[-1]

    def _embed(self, input_ids: Tensor | None, inputs_embeds: Tensor | None) -> Tensor:
        return self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds

    def _warm_up(self, positions: Tensor, embeddings: Tensor) -> None:
        """Compiles the kernels for many tokens, which only a request with a depth would need."""
        visit = functools.partial(self._visit, self.model.layers[0], positions)
        stream = visit(self._settled(visit(visit(Addition(embeddings)))))
        self._ops.read(stream, self.model.norm)

    def _run_fused(self, positions: Tensor, embeddings: Tensor) -> list[Tensor]:
        control, stream, outputs = self.pass_control, Addition(embeddings), []
        control.boundary([embeddings], 0)
        for index, (each, layer) in enumerate(zip(self._steps, self.model.layers, strict=True)):
            if isinstance(each, Between) and not control.is_skipping:
                outputs.append(self._ops.read(stream, self.model.norm)[0])
                stream = Addition(outputs[-1])
            elif not control.is_skipping:
                stream = self._visit(layer, positions, stream)
            if control.is_on and index in self._pass_ends:
                stream = self._settled(stream)
                control.boundary(list(stream[:2]), self._pass_ends[index])
        return [*outputs, self._ops.read(stream, self.model.norm)[0]]

    def _settled(self, stream: Addition) -> Addition:
        """Applies any pending norm, which leaves vLLM's (hidden_states, residual) pair.

        The compiled decoder may verify what was drafted here, so both must hand on that pair.
        """
        if stream.residual is None:  # the passes so far were skipped
            return Addition(torch.empty_like(stream.branch), torch.empty_like(stream.branch))
        if stream.branch_norm is None:
            return stream
        return Addition(self._ops.read(stream._replace(residual=None))[0], stream.residual)

    def _visit(self, layer: Any, positions: Tensor, stream: Addition) -> Addition:
        ops, (qkv_proj, o_proj, *mlp) = self._ops, _linears(layer)
        widths = layer.self_attn.q_size, layer.self_attn.kv_size, layer.self_attn.kv_size
        first, second = [getattr(layer, name) for name in self.output_norms] or (None, None)

        def attention(x: Tensor) -> Tensor:
            qkv = project(qkv_proj, x).split(widths, dim=-1)
            return project(o_proj, ops.attend(_mixer(layer), positions, *qkv))

        stream = ops.sublayer(stream, attention, before=layer.input_layernorm, after=first)
        feed_forward = functools.partial(ops.mlp, *mlp)
        return ops.sublayer(
            stream, feed_forward, before=layer.post_attention_layernorm, after=second
        )
