"""The model class. No decoder of vLLM's hands the prelude's output to later layers."""

import itertools
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsQuant
from vllm.model_executor.models.utils import AutoWeightsLoader, make_layers, maybe_prefix

from vllm_loop_plugin.checkpoint.headers import Weights
from vllm_loop_plugin.families.raven.config import InitValues, Kind, Sizes
from vllm_loop_plugin.families.raven.initial_state import initial_state
from vllm_loop_plugin.families.raven.layers import RavenLayer, linear_options
from vllm_loop_plugin.kernels.residual.reference import Addition
from vllm_loop_plugin.loop.depth.control import PassControl
from vllm_loop_plugin.loop.fused import choice
from vllm_loop_plugin.loop.fused.ops import Ops, choose_ops
from vllm_loop_plugin.loop.model import LoopedModel
from vllm_loop_plugin.quantization.few_tokens import few_tokens_of
from vllm_loop_plugin.quantization.unquantized import StreamingLinearMethod, unquantized_layers

_CACHE_SCALE = re.compile(r"\.attn\.(?:Wqkv\.)?([qkv]_scale)$")


def _padding(vllm_config: VllmConfig) -> dict[str, int]:
    """Huginn's heads allow 5 ranks, which do not divide vLLM's usual multiple of 64."""
    return {"padding_size": math.lcm(64, vllm_config.parallel_config.tensor_parallel_size)}


class RavenDecoder(nn.Module):
    """`layers` are the three parts' layers in turn. The loop makes them the plan's visits."""

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        self._sizes, self._kind = Sizes.of_attributes(config), config.layer_kind
        self._init = InitValues.parse("init_values", config.init_values)
        hidden, parts = config.n_embd, self._sizes.parts
        self.wte = VocabParallelEmbedding(config.vocab_size, hidden, **_padding(vllm_config))
        self.adapter = ReplicatedLinear(
            2 * hidden, hidden, **linear_options(vllm_config, f"{prefix}.adapter")
        )
        self.ln_f = RMSNorm(hidden, config.norm_eps)
        names = (f"{prefix}.{part}.{i}" for part, own in parts.items() for i in range(len(own)))
        *_, layers = make_layers(
            config.num_hidden_layers,
            lambda prefix: RavenLayer(vllm_config, next(names), f"{prefix}.attn"),
            prefix=f"{prefix}.layers",
        )
        # The parts come first, so that a weight is known by its name in the checkpoint.
        for part, own in parts.items():
            self.add_module(part, layers[own.start : own.stop])
        self.layers, self.ops = layers, Ops()
        self.pass_control = PassControl(self._sizes.mean_recurrence, is_on=False)

    def forward(self, input_ids: Tensor | None, positions: Tensor, embeddings: Tensor) -> Tensor:
        sizes, ops, visits = self._sizes, self.ops, iter(self.layers)
        control = self.pass_control

        def run(count: int, x: Tensor, norm: nn.Module | None = None) -> Tensor:
            stream = Addition(x)
            for _ in range(count):
                stream = next(visits)(ops, positions, stream)
            return ops.read(stream, norm)[0]

        injected = run(sizes.n_layers_in_prelude, embeddings * self._init.embed_scale)
        if deviation := self._init.std * self._init.embed_scale:
            assert input_ids is not None
            state = initial_state(input_ids, positions, sizes.n_embd, deviation).to(injected.dtype)
        else:
            state = torch.zeros_like(injected)
        adapt = self._adapter_with(injected)
        control.boundary([state], 0)
        for done in range(1, sizes.mean_recurrence + 1):
            if control.is_skipping:
                visits = itertools.islice(visits, sizes.n_layers_in_recurrent_block, None)
            else:
                state = run(sizes.n_layers_in_recurrent_block, adapt(state))
            control.boundary([state], done)
        if control.is_skipping:  # the step needs no output
            return state
        if self._kind == Kind.HUGINN:
            state, _ = ops.read(Addition(state), self.ln_f)
        return run(sizes.n_layers_in_coda, state, self.ln_f)

    def _adapter_with(self, injected: Tensor) -> Callable[[Tensor], Tensor]:
        """Half of the adapter's product is the same in each pass. Many tokens compute it once."""
        is_plain = isinstance(vars(self.adapter).get("quant_method"), StreamingLinearMethod)
        if not is_plain or len(injected) <= few_tokens_of(self.adapter):
            return lambda state: self.adapter(torch.cat([state, injected], dim=-1))
        of_state, of_injected = self.adapter.weight.T.chunk(2)
        constant = injected @ of_injected
        return lambda state: torch.addmm(constant, state, of_state)


class _Raven(nn.Module, SupportsLoRA, SupportsQuant):
    stands_in_for_vllm = True  # `LoopedModel` overrides methods of this class, not of one of vLLM's
    packed_modules_mapping = {"Wqkv": ["Wqkv"], "fc": ["fc"]}  # both are fused on disk
    embedding_modules = {"wte": "input_embeddings", "lm_head": "output_embeddings"}

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        config = self.config = vllm_config.model_config.hf_config
        self.transformer = RavenDecoder(vllm_config, maybe_prefix(prefix, "transformer"))
        self.lm_head = ParallelLMHead(
            config.vocab_size,
            config.n_embd,
            quant_config=vllm_config.quant_config,
            prefix=maybe_prefix(prefix, "lm_head"),
            **_padding(vllm_config),
        )
        if config.tie_word_embeddings:
            self.lm_head = self.lm_head.tie_weights(self.transformer.wte)
        self.logits_processor = LogitsProcessor(config.vocab_size)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.transformer.wte(input_ids)

    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Tensor:
        embeddings = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
        return self.transformer(input_ids, positions, embeddings)

    def compute_logits(self, hidden_states: Tensor) -> Tensor | None:
        return self.logits_processor(self.lm_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        # vLLM would take this `attn` for its own attention layer, and lose the cache scales.
        learnt = (
            (_CACHE_SCALE.sub(r".attn.attn.\1", name), tensor)
            for name, tensor in weights
            if name != "freqs_cis"  # Huginn's rotary table
        )
        return AutoWeightsLoader(self).load_weights(learnt)


class RavenForCausalLM(LoopedModel, _Raven):
    def _decoder(self) -> Any:
        return self.transformer

    def mark_passes(self) -> None:
        self.transformer.pass_control = self.pass_control

    def choose_kernels(self, vllm_config: VllmConfig) -> None:
        decoder = self._decoder()
        linears = unquantized_layers(decoder.layers, decoder.adapter, self.lm_head)
        choice.use_streaming(linears, choice.why_no_decode_kernels(vllm_config), vllm_config)
        gate_ups = dict.fromkeys(visit.mlp.fc for visit in decoder.layers)
        decoder.ops = choose_ops([v.attn.mixer for v in decoder.layers], gate_ups, vllm_config)
