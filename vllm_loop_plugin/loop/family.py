"""The interface of a family of looped models. `features.FAMILIES` lists the families."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedConfig
from typing_extensions import override

from vllm_loop_plugin.base import registry
from vllm_loop_plugin.base.compat import ModelConfig, VllmConfig
from vllm_loop_plugin.base.contracts import BrokenContractError
from vllm_loop_plugin.base.feature import Feature
from vllm_loop_plugin.base.validation import invalid, short_repr
from vllm_loop_plugin.checkpoint.reader import Checkpoint
from vllm_loop_plugin.loop.config_json import read_config_json
from vllm_loop_plugin.loop.plan import PLAN_KEYS, Plan
from vllm_loop_plugin.loop.reference import Reference

# The family of each looped architecture that is registered in this process.
REGISTERED: dict[str, "Family"] = {}


def looped_family(hf_config: PreTrainedConfig) -> "Family | None":
    """The family that has completed this config, if it is a looped model's."""
    return next(filter(None, map(REGISTERED.get, hf_config.architectures or ())), None)


def selected_family(hf_config: PreTrainedConfig) -> "Family":
    family = looped_family(hf_config)
    assert family is not None
    return family


def plan_of(hf_config: PreTrainedConfig) -> Plan:
    return selected_family(hf_config).plan(hf_config)


@dataclass(frozen=True)
class UpstreamModel:
    """A model of vLLM's whose forward runs `layers` in order, and whose layers share no state."""

    architecture: str  # vLLM picks defaults by this name, such as the kind of CUDA graph


class Family(Feature):
    """All that the engine and the commands need to know about one kind of looped model."""

    title: str  # for messages
    # The family's names for `architectures`, each with the model that it is built on.
    architectures: Mapping[str, UpstreamModel]
    # Classes that go before `LoopedModel` and the upstream model in the looped class's bases.
    mixins: tuple[type, ...] = ()
    # For a `model_type` that transformers lacks. It replaces the checkpoint's remote code.
    config_class: type[PreTrainedConfig] | None = None
    # The `model_type` in transformers that `reference` builds on. `quantize` needs it.
    reference_type: str | None = None
    # The config's keys that shape the loop, each with its inner keys, to catch misspellings.
    settings: Mapping[str, tuple[str, ...]] = {"loop_settings": PLAN_KEYS}
    model_impls: tuple[str, ...] = ("auto", "vllm")  # what `--model-impl` may be
    has_stages = False  # whether its model class can be split for pipeline parallelism
    # The methods that `--speculative-config` may name, and the family's own draft classes.
    draft_methods: tuple[str, ...] = ("ngram", "loop")
    draft_architectures: Mapping[str, str] = {}
    # Modules of the decoder that checkpoints hold and inference never reads.
    unused_modules: tuple[str, ...] = ()
    # By a part of its name, what a tensor is that a checkpoint holds and the config does not use.
    unexpected_tensors: Mapping[str, str] = {}

    def claims(self, config: PreTrainedConfig) -> bool:
        """Whether a config is this family's. It need not be valid."""
        is_own_type = self.config_class and config.model_type == self.config_class.model_type
        return bool(is_own_type or self.architectures.keys() & set(config.architectures or ()))

    def read_checkpoint(self, config: PreTrainedConfig, checkpoint: Checkpoint) -> None:
        """Notes in the config what only the tensors tell. It runs before `complete_config`."""

    @abstractmethod
    def complete_config(self, config: PreTrainedConfig, stored: dict[str, Any]) -> None:
        """Validates a config and calls `name_class`. `stored` is config.json without overrides."""

    def plan(self, config: PreTrainedConfig) -> Plan:
        return Plan.parse(config.loop_settings, config.get_text_config().num_hidden_layers)

    def stage_boundaries(self, config: PreTrainedConfig) -> list[int]:
        """The stored layers at which a pipeline stage may start."""
        return self.plan(config).boundaries

    def model_class(self, architecture: str) -> str:
        """Override this to write the class out, in place of listing `mixins`."""
        return f"vllm_loop_plugin.loop.classes:{architecture}"

    def complete_draft_config(self, config: PreTrainedConfig) -> None:
        """Called in place of `complete_config` when the checkpoint is used as a draft."""
        raise ValueError(
            "--speculative-config takes its draft from a looped model, which has not been "
            'tested. Remove the flag, or use "method": "ngram".'
        )

    def configure_engine(self, vllm_config: VllmConfig) -> None:
        """Adjusts the engine's config, and that of its draft, before any worker starts."""

    def reference(self, config: PreTrainedConfig) -> Reference:
        """The model in plain PyTorch, on which `quantize` calibrates."""
        return Reference(config, self.plan(config))

    def details(self, config: PreTrainedConfig) -> dict[str, Any]:
        """Further fields for the report of `inspect`."""
        return {}

    def name_class(self, config: PreTrainedConfig, architecture: str, *allowed: str) -> None:
        """Sets `architectures` to the looped class, which vLLM resolves, and its upstream model.

        Beforehand the config may name only that class, or those `allowed` if any are given.
        """
        allowed = allowed or (architecture,)
        if not set(config.architectures or ()) <= set(allowed):
            raise ValueError(
                f"architectures is {short_repr(config.architectures)}, which would not run this "
                f"{config.model_type} model with its loop. Set it to [{allowed[0]!r}]."
            )
        config.architectures = [architecture, self.architectures[architecture].architecture]

    def refuse_a_second_loop(self, config: PreTrainedConfig) -> None:
        plan = getattr(config, "loop_settings", None)
        if plan is not None and "loop_settings" not in self.settings:
            remedy = f"{self.title} has a loop of its own. Set {next(iter(self.settings))} instead."
            raise invalid("loop_settings", plan, remedy)

    @override
    def register(self) -> None:
        from vllm_loop_plugin.loop.engine_config import LoopedEngineConfig

        if self.config_class is not None:
            registry.register_hf_config(self.config_class)
        for architecture in self.architectures:
            registry.register_model(
                architecture, self.model_class(architecture), LoopedEngineConfig
            )
            REGISTERED[architecture] = self
        for architecture, path in self.draft_architectures.items():
            registry.register_model(architecture, path)

    @override
    def is_asked_for(self, model_config: ModelConfig) -> bool:
        return self.claims(model_config.hf_config)

    @override
    def select(self, model_config: ModelConfig) -> None:
        config = model_config.hf_config
        if model_config.model_impl not in self.model_impls:
            raise ValueError(
                f"--model-impl is {model_config.model_impl!r}, which would run this model without "
                "its loop. Remove the flag, or set it to 'vllm'."
            )
        self.refuse_a_second_loop(config)
        if model_config.runner == "draft":
            self.complete_draft_config(config)
        else:
            self.read_checkpoint(config, Checkpoint.of(model_config))
            self.complete_config(config, read_config_json(model_config))

    @override
    def verify(self, model_config: ModelConfig) -> None:
        resolved = model_config.architecture
        has_upstream_name = len(model_config.architectures) == 2
        is_own = resolved in self.architectures or resolved in self.draft_architectures
        if not (has_upstream_name and is_own):
            fault = f"vLLM resolved it to {resolved} without the plugin's choice of class"
            raise BrokenContractError(fault)
