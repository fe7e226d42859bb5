"""Installing the plugin changes no model that did not ask for it."""

import pytest
import torch

from tests.support import families
from tests.support import quantize as q
from tests.support.engine import run_engine
from tests.support.requests import unequal_prompts

pytestmark = [pytest.mark.engine, pytest.mark.full]


@pytest.mark.parametrize("is_quantized", [False, True])
def test_the_same_output_with_and_without_the_plugin(is_quantized, tmp_path):
    families.write_model("qwen3", tmp_path, num_hidden_layers=2)
    if is_quantized:
        config = q.compressed_config(q.compressed_group("int8"))
        q.quantize_folder(tmp_path, {"_proj": q.int8}, config)
    with_plugin, without = (
        run_engine(tmp_path, unequal_prompts(40, 7), environment={"VLLM_PLUGINS": plugins})
        for plugins in ("vllm_loop_plugin", "")
    )
    torch.testing.assert_close(with_plugin.answers, without.answers, rtol=0, atol=0)
