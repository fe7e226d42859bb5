"""Which depths the front end admits, and the salts that it gives them. No engine starts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm import SamplingParams
from vllm.config import ModelConfig

import vllm_loop_plugin
from tests.support import families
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


_PIECES = st.sampled_from(["loop_passes=", "1", "2", "12", ":", "a"])
_SALTS = st.none() | st.lists(_PIECES, min_size=1, max_size=5).map("".join)


@given(st.sets(st.tuples(_SALTS, st.sampled_from([1, 2, 12])), min_size=20))
def test_no_two_depths_or_callers_share_a_salt(requests):
    # Each caller also tries the salt that another one got.
    requests |= {(salt_for_depth(*each, 12), n) for each in requests for n in (1, 2, 12)}
    assert len({salt_for_depth(*each, 12) for each in requests}) == len(requests)
