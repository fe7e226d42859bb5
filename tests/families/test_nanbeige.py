"""Nanbeige4.2's config. test_goldens.py has its outputs."""

import pytest

from tests.support import family_goldens as goldens
from tests.support.configs import engine_config
from vllm_loop_plugin.loop.family import plan_of


def test_loss_weights_outrank_the_stored_number_of_loops(tmp_path):
    goldens.write_case("nanbeige", tmp_path, loop_loss_weights=[0.1, 0.2, 1])
    assert plan_of(engine_config(tmp_path).model_config.hf_config).visits == (0, 1, 2) * 4
    with pytest.raises(ValueError, match="num_loops is 2, but loop_loss_weights outranks it"):
        engine_config(tmp_path, hf_overrides={"num_loops": 2})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_loops": 0}, "num_loops is 0. Set it to an integer from 1 to 341"),
        ({"num_loop": 3}, "Did you mean 'num_loops'"),
        ({"skip_loop_final_norm": "false"}, "skip_loop_final_norm is 'false'"),
        ({"loop_share_kv": True}, "loop_share_kv is True. The plugin runs Nanbeige4.2 only with"),
        ({"emb_neighbor_num": 4}, "emb_neighbor_num is 4"),
        ({"num_physical_layers": 1}, "num_physical_layers is 1"),
    ],
)
def test_invalid_overrides(overrides, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        engine_config(goldens.write_case("nanbeige", tmp_path), hf_overrides=overrides)
