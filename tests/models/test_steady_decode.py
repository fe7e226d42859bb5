"""DeltaNet's refreshed metadata against what vLLM builds for the same step."""

import pytest
import torch

from tests.support import goldens
from tests.support.engine import run_engine
from tests.support.requests import unequal_prompts
from vllm_loop_plugin.compat import can_refresh_deltanet_metadata

pytestmark = [
    pytest.mark.engine,
    pytest.mark.gpu,
    pytest.mark.skipif(not can_refresh_deltanet_metadata(), reason="needs vLLM 0.35"),
]

MTP = {
    "method": "mtp",
    "num_speculative_tokens": 2,
    "rejection_sample_method": "synthetic",
    "synthetic_acceptance_length": 2.0,
}


def deltanet_values(metadata):
    return {
        (layer, field): value.tolist() if isinstance(value, torch.Tensor) else value
        for layer, of_layer in metadata.items()
        if layer.endswith("linear_attn")
        for field, value in vars(of_layer).items()
    }


def compare_each_refresh(llm):
    """The fields that differed from vLLM's, and those that a refresh had to change."""
    from vllm import SamplingParams
    from vllm.v1.worker.gpu.model_states.mamba_hybrid import MambaHybridModelState

    state = llm.collective_rpc(lambda worker: worker.model_runner.model_state)[0]
    wrong, changed = set(), set()

    def prepare_attn(*args, **kwargs):
        kept = state._metadata
        before = deltanet_values(kept)
        metadata = type(state).prepare_attn(state, *args, **kwargs)
        after = deltanet_values(metadata)
        if after and state._metadata is kept:
            built = MambaHybridModelState.prepare_attn(state, *args, **kwargs)
            assert built.keys() == metadata.keys()
            for key, value in deltanet_values(built).items():
                wrong.update([key[1]] * (after[key] != value))
                changed.update([key[1]] * (before[key] != value))
        return metadata

    state.prepare_attn = prepare_attn
    # More requests than fit a batch, which end in turn and cross the border of a cache block.
    block = llm.llm_engine.vllm_config.cache_config.mamba_block_size
    requests = unequal_prompts(*(block - gap for gap in (5, 9, 14, 20, 27)))
    llm.generate(
        [{"prompt_token_ids": request.prompt} for request in requests],
        [SamplingParams(max_tokens=n, ignore_eos=True) for n in (20, 35, 50, 65, 80)],
    )
    return wrong, changed


@pytest.mark.parametrize(
    ("draft", "varying"),
    [
        pytest.param(None, {"non_spec_state_indices_tensor"}, id="plain"),
        pytest.param(MTP, {"spec_state_indices_tensor", "num_accepted_tokens"}, id="mtp"),
    ],
)
def test_a_refresh_gives_what_vllm_builds(draft, varying, tmp_path):
    options = {"speculative_config": draft, "enable_prefix_caching": True}
    folder = goldens.write_case("release", tmp_path)
    run = run_engine(folder, unequal_prompts(5), probe=compare_each_refresh, **options)
    assert run.probed == (set(), varying)
