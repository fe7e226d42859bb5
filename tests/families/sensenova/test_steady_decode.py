"""DeltaNet's refreshed metadata against what vLLM builds for the same step."""

import pytest
import torch

from tests.support import goldens, oracle, paths
from tests.support.engine import answer, run_engine
from tests.support.requests import assert_match, unequal_prompts

pytestmark = [pytest.mark.engine, pytest.mark.gpu]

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


def decode_with_a_refresh_that_writes_nothing(llm):
    state = llm.collective_rpc(lambda worker: worker.model_runner.model_state)[0]
    state._refresh, state._refreshes_to_prove = lambda *_: None, 3
    return answer(llm, unequal_prompts(40, 9))[0]


def test_a_wrong_refresh_turns_the_path_off_before_a_step_uses_it(tmp_path):
    folder = goldens.write_case("release", tmp_path)
    run = run_engine(folder, unequal_prompts(5), probe=decode_with_a_refresh_that_writes_nothing)
    assert "does not give the metadata" in paths.logged(run.log).off["steady decode"]
    assert_match(run.probed, oracle.answer(oracle.sensenova(folder), unequal_prompts(40, 9)))
