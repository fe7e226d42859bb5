"""A sweep's engine, with a GPU's defaults."""

import pytest
from vllm.config import CompilationMode, CUDAGraphMode

from tests.contracts.models import loaded
from vllm_loop_plugin.tools.sweep.repeats import Repeat
from vllm_loop_plugin.tools.sweep.settings import EngineSettings
from vllm_loop_plugin.tools.sweep.worker import Scorer


@pytest.mark.parametrize("name", ["looped-llama", "looped-qwen3_5", "looped-gemma3", "nvfp4-llama"])
def test_whole_prompts_run_uncompiled_through_each_layer_once(name, folder_of):
    settings = EngineSettings(str(folder_of(name)), ["--max-num-seqs", "4"])
    config = settings.engine_args(4096).create_engine_config()
    compilation = config.compilation_config
    assert (compilation.mode, compilation.cudagraph_mode) == (
        CompilationMode.NONE,
        CUDAGraphMode.NONE,
    )
    assert not config.cache_config.enable_prefix_caching
    assert config.scheduler_config.max_num_batched_tokens >= 4096
    with loaded(config) as model:
        assert model.plan.visits == tuple(range(settings.num_layers))
        Scorer(model, config.model_config).check([Repeat(0, settings.num_layers, 2, 0.5)])
