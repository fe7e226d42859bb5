"""A looped model in plain PyTorch, which `vllm-loop quantize` runs to calibrate it.

It is written as its difference from an ordinary decoder in transformers, which supplies the
embedding, attention masks, RoPE, the layers, the final norm and the LM head.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.loop.plan import Plan, Visit

# What goes from one visit to the next: "tokens" [batch, tokens], the layers' input "hidden"
# [batch, tokens, ...], and anything that a family adds.
State = dict[str, Tensor]


class Reference(nn.Module):
    """Runs the visits with nothing between them.

    A subclass's modules are filled from the checkpoint's decoder, by their names, and are never
    quantized.
    """

    # Where the checkpoint's names are not those of transformers: the prefix of the decoder, and
    # the names of its modules, such as "embed_tokens" or "layers.0".
    decoder_prefix: str | None = None
    stored_names: Mapping[str, str] = {}
    computed_tensors: tuple[str, ...] = ()  # stored, but no weights

    def __init__(self, config: PreTrainedConfig, plan: Plan) -> None:
        """`config` has been completed by its family."""
        super().__init__()
        self.config, self.plan = config, plan

    def decoder_settings(self) -> dict[str, Any]:
        """The keys that transformers' decoder needs, and that the family's config lacks."""
        return {}

    def stored_layer(self, layer: Any, index: int) -> nn.Module:
        """Turns a layer of transformers' decoder into one with the checkpoint's tensors."""
        return layer

    def before(self, visit: Visit, state: State) -> State:
        """Runs what precedes a visit. It must not modify `state`."""
        return state

    def output(self, state: State) -> Tensor:
        """From the state after the last visit to the final norm's input."""
        return state["hidden"]


class NormedPasses(Reference):
    """All layers repeat. If the plan has steps between passes, these are the final norm."""

    def __init__(self, config: PreTrainedConfig, plan: Plan) -> None:
        super().__init__(config, plan)
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def follows_a_pass(self, visit: Visit) -> bool:
        return self.plan.runs_between_passes and visit.layer == 0 and visit.pass_index > 0

    @override
    def before(self, visit: Visit, state: State) -> State:
        if not self.follows_a_pass(visit):
            return state
        return state | {"hidden": self.norm(state["hidden"])}
