"""The Talker's modules, named as in the checkpoint. `engine/state.py` runs them frame by frame."""

import copy
from typing import Any

import torch
from torch import nn
from typing_extensions import override
from vllm.config import VllmConfig
from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.interfaces import SupportsMRoPE, SupportsQuant
from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

from vllm_loop_plugin.base.compile_key import require_config_hook
from vllm_loop_plugin.base.tuned_paths import tuned_paths
from vllm_loop_plugin.checkpoint.audit import TensorAudit
from vllm_loop_plugin.checkpoint.headers import Weights
from vllm_loop_plugin.checkpoint.names import FUSED_LAYERS
from vllm_loop_plugin.speech.config import SpeechConfig
from vllm_loop_plugin.speech.talker.backbone import Backbone
from vllm_loop_plugin.speech.talker.predictor import CodePredictor
from vllm_loop_plugin.speech.weights import TEXT_EMBEDDING, talker_name

_RENAMES = WeightsMapper(
    orig_to_new_prefix={
        TEXT_EMBEDDING: "talker.text_embedding.",
        "talker.model.codec_embedding.": "talker.model.embed_tokens.",
    }
)


class Projection(nn.Module):
    """Projects from the Thinker's hidden size to the Talker's."""

    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        inputs, middle = SpeechConfig.of(config).thinker_hidden_size, config.intermediate_size
        options = {"quant_config": vllm_config.quant_config, "return_bias": False}
        self.linear_fc1 = ColumnParallelLinear(
            inputs, middle, prefix=f"{prefix}.linear_fc1", **options
        )
        self.linear_fc2 = RowParallelLinear(
            middle, config.hidden_size, prefix=f"{prefix}.linear_fc2", **options
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.linear_fc2(nn.functional.silu(self.linear_fc1(x)))


class Talker(nn.Module):
    def __init__(self, vllm_config: VllmConfig, prefix: str) -> None:
        super().__init__()
        config = vllm_config.model_config.hf_config
        speech = SpeechConfig.of(config)
        self.text_embedding = VocabParallelEmbedding(
            speech.text_vocab_size, speech.thinker_hidden_size
        )
        self.text_projection = Projection(vllm_config, f"{prefix}.text_projection")
        self.hidden_projection = Projection(vllm_config, f"{prefix}.hidden_projection")
        self.model = Backbone(vllm_config=vllm_config, prefix=f"{prefix}.model")
        self.codec_head = ParallelLMHead(config.vocab_size, config.hidden_size)
        self.code_predictor = CodePredictor(
            speech, vllm_config.quant_config, f"{prefix}.code_predictor"
        )


class Qwen3OmniTalkerForSpeech(nn.Module, SupportsMRoPE, SupportsQuant):
    packed_modules_mapping = copy.deepcopy(FUSED_LAYERS)  # vLLM may add to it

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        require_config_hook(vllm_config)
        tuned_paths(vllm_config).wait_for(self)  # `TalkerState` makes the choices
        config = self.config = vllm_config.model_config.hf_config
        self.talker = Talker(vllm_config, "talker")
        self.logits_processor = LogitsProcessor(config.vocab_size)
        self._audit = TensorAudit(self, vllm_config, _RENAMES, "talker.", unused=())
        # The last step's states at `capture_layers`. A fixed buffer, so CUDA graphs can write it.
        layers = len(self.talker.model.aux_hidden_state_layers)
        rows = vllm_config.scheduler_config.max_num_batched_tokens
        self.captured = torch.zeros(layers, rows, config.hidden_size)
        self.sampled_hidden = torch.empty(0)

    @staticmethod
    def get_model_state_cls() -> type:
        from vllm_loop_plugin.speech.engine.state import TalkerState

        return TalkerState

    @override
    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: list[Any]
    ) -> tuple[torch.Tensor, int]:
        return torch.arange(len(input_tokens)).expand(3, -1), 0

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.talker.model.embed_input_ids(input_ids)

    def forward(
        self,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: None = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> torch.Tensor:
        backbone = self.talker.model
        if inputs_embeds is not None and backbone.fuses(inputs_embeds):
            hidden = backbone.fused(positions, inputs_embeds)
        else:
            hidden = backbone(input_ids, positions, None, inputs_embeds)
        if len(self.captured):
            hidden, states = hidden
            self.captured[:, : len(hidden)] = torch.stack(states)
        return hidden

    def compute_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        self.sampled_hidden = hidden_states  # the predictor's input; a sampler gets only logits
        return self.first_logits(hidden_states)

    def first_logits(self, hidden_states: torch.Tensor) -> torch.Tensor:
        return self.logits_processor(self.talker.codec_head, hidden_states)

    def load_weights(self, weights: Weights) -> set[str]:
        own = ((renamed, tensor) for name, tensor in weights if (renamed := talker_name(name)))
        loader = AutoWeightsLoader(self)
        return self._audit.load(lambda each: loader.load_weights(each, mapper=_RENAMES), own)
