"""Which depths the front end admits, and the salts that it gives them. No engine starts."""

import os
import pickle
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.config import ModelConfig

import vllm_loop_plugin
from tests.support import families
from tests.support.configs import engine_config
from tests.support.processes import in_own_process
from vllm_loop_plugin.loop.depth.requests import salt_for_depth

THREE_PASSES = {"start": 1, "end": 4, "eval_count": 3}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    vllm_loop_plugin.register()
    folder = tmp_path_factory.mktemp("llama")
    families.write_model("llama", folder)
    return str(folder)


def admit(llama, plan, passes):
    config = ModelConfig(llama, hf_overrides={"loop_settings": plan})
    SamplingParams(extra_args={"loop_passes": passes}).verify(config, None, None, None)


@pytest.mark.parametrize("passes", [0, 4, True, 2.0, "2", [2], 2**62], ids=type)
def test_a_bad_depth_names_the_range(passes, llama):
    with pytest.raises(Exception, match=r"loop_passes is .* from 1 to 3"):
        admit(llama, THREE_PASSES, passes)


def test_slices_have_a_depth_only_if_they_repeat_one_range(llama):
    admit(llama, {"slices": [[0, 4], [2, 6]]}, 2)
    with pytest.raises(Exception, match="does not repeat one range"):
        admit(llama, {"slices": [[0, 2], [1, 4], [3, 6]]}, 2)


def salt_in_a_new_process(pickled_config):
    """As under Ray Serve, which builds the config in one process and the engine in another."""
    from vllm.plugins import load_general_plugins
    from vllm.v1.engine.input_processor import InputProcessor

    load_general_plugins()
    processor = InputProcessor(pickle.loads(pickled_config))
    prompt, params = {"type": "token", "prompt_token_ids": [1]}, {"loop_passes": 1}
    with mock.patch("vllm_loop_plugin.loop.depth.requests.why_no_depth", return_value=None):
        request = processor.process_inputs(
            "0", prompt, SamplingParams(extra_args=params), ("generate",)
        )
    return request.cache_salt


def test_a_config_from_another_process_keeps_depths_apart(llama):
    config = engine_config(llama, hf_overrides={"loop_settings": THREE_PASSES})
    salt, _ = in_own_process(salt_in_a_new_process, [pickle.dumps(config)], dict(os.environ))
    assert salt == salt_for_depth(None, 1, 3)


_PIECES = st.sampled_from(["loop_passes=", "1", "2", "12", ":", "a"])
_SALTS = st.none() | st.lists(_PIECES, min_size=1, max_size=5).map("".join)


@given(st.sets(st.tuples(_SALTS, st.sampled_from([1, 2, 12])), min_size=20))
def test_no_two_depths_or_callers_share_a_salt(requests):
    # Each caller also tries the salt that another one got.
    requests |= {(salt_for_depth(*each, 12), n) for each in requests for n in (1, 2, 12)}
    assert len({salt_for_depth(*each, 12) for each in requests}) == len(requests)
