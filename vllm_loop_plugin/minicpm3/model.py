"""vLLM's MiniCPM3, with the plugin's attention and decoder layers."""

import functools
from itertools import islice
from typing import Any, ClassVar

from torch import Tensor
from typing_extensions import override
from vllm import envs
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.model_executor.models import minicpm3 as upstream
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper, make_layers
from vllm.platforms import current_platform
from vllm.sequence import IntermediateTensors

from vllm_loop_plugin.base.compile_key import add_to_compile_key
from vllm_loop_plugin.base.contracts import find_lost_override, require_overrides
from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.checkpoint.audit import TensorAudit
from vllm_loop_plugin.checkpoint.first_load import prepare_engine
from vllm_loop_plugin.checkpoint.headers import Weights
from vllm_loop_plugin.kernels.runtime.card import platform_card
from vllm_loop_plugin.minicpm3.attention import FUSED_INPUTS, fuses_inputs
from vllm_loop_plugin.minicpm3.backends import find_backend_fault
from vllm_loop_plugin.minicpm3.choice import Latent, choose_attention, refuse_unsupported
from vllm_loop_plugin.minicpm3.latent import LatentAttention
from vllm_loop_plugin.minicpm3.layers import DecoderLayer, layer_class


def _choose(vllm_config: VllmConfig) -> Latent | None:
    refuse_unsupported(vllm_config)
    choice: Latent | str
    if envs.VLLM_MLA_DISABLE:
        choice = "VLLM_MLA_DISABLE is set"
    elif envs.VLLM_BATCH_INVARIANT:
        choice = "its absorbed and expanded forms are not batch-invariant"
    elif current_platform.is_cuda() or current_platform.is_cpu():
        choice = choose_attention(vllm_config, platform_card())
    else:
        choice = "this platform has no back end for it"
    if isinstance(choice, Latent):
        choice = find_lost_override(LatentAttention) or find_backend_fault(choice) or choice
    if isinstance(choice, str):
        tuned_paths(vllm_config).choose("latent cache", choice)
        return None
    tuned_paths(vllm_config).choose(f"latent cache ({choice.value})")
    return choice


class _Decoder(upstream.MiniCPM3Model):
    @override
    def _init_layers(self, prefix: str, config: Any, cache_config: Any, quant_config: Any) -> None:
        latent = _choose(get_current_vllm_config())
        kind = layer_class(config, quant_config, latent)
        add_to_compile_key(get_current_vllm_config(), f"{latent} {kind.__name__}")
        self._fuses_inputs = fuses_inputs(config, quant_config, latent)
        make = functools.partial(kind, latent, config, cache_config, quant_config)
        self.start_layer, self.end_layer, self.layers = make_layers(
            config.num_hidden_layers, make, f"{prefix}.layers"
        )

    @override
    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        """vLLM's `forward` would drop the last layer's pending residual add."""
        if get_pp_group().is_first_rank:
            x = self.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            state: Any = x, None
        else:
            assert intermediate_tensors is not None
            state = intermediate_tensors["hidden_states"], intermediate_tensors["residual"]
        for_draft = self._maybe_add_hidden_state([], 0, *state)
        for done, layer in enumerate(islice(self.layers, self.start_layer, self.end_layer), 1):
            state = layer(positions, *state)
            self._maybe_add_hidden_state(for_draft, done, *state)
        if not get_pp_group().is_last_rank:
            return IntermediateTensors({"hidden_states": state[0], "residual": state[1]})
        output = self.norm(state[0] + state[1])
        return (output, for_draft) if for_draft else output

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        stacked = {
            f".{part}.": (f".{fused}.", shard)
            for fused, parts in MiniCPM3.packed_modules_mapping.items()
            for shard, part in enumerate(parts)
            if fused != FUSED_INPUTS or self._fuses_inputs
        }
        mapper = WeightsMapper(orig_to_new_stacked=stacked)
        return AutoWeightsLoader(self).load_weights(weights, mapper=mapper)


class MiniCPM3(upstream.MiniCPM3ForCausalLM):
    """The base of the looped model too. It has no tensor audit, since that model has its own."""

    packed_modules_mapping: ClassVar = {
        "gate_up_proj": ["gate_proj", "up_proj"],
        FUSED_INPUTS: ["q_a_proj", "kv_a_proj_with_mqa"],
    }

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        remedy = "Unless the model is looped, VLLM_MLA_DISABLE=1 runs vLLM's own MiniCPM3."
        require_overrides(type(self), _Decoder, DecoderLayer, other_remedy=remedy)
        super().__init__(vllm_config=vllm_config, prefix=prefix)

    @override
    def _init_model(self, *, vllm_config: VllmConfig, prefix: str = "") -> _Decoder:
        return _Decoder(vllm_config=vllm_config, prefix=prefix)


class LatentMiniCPM3ForCausalLM(MiniCPM3):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        self._paths = prepare_engine(vllm_config)
        self._paths.wait_for(self)
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        own = range(self.model.start_layer, self.model.end_layer)
        other_stages = (f"model.layers.{i}." for i in range(len(self.model.layers)) if i not in own)
        self._audit = TensorAudit(self, vllm_config, None, "model.", other_stages)

    @override
    def load_weights(self, weights: Weights) -> set[str]:
        return self._audit.load(super().load_weights, weights)

    def process_weights_after_loading(self) -> None:
        self._paths.log()
