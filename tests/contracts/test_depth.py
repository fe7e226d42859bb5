"""Which engines take a depth or the loop's own draft, with a GPU's defaults."""

import pytest

from tests.contracts.models import loaded
from vllm_loop_plugin.loop.depth.control import BOUNDARY_OP
from vllm_loop_plugin.loop.depth.support import why_no_depth

ONE_RANGE = {"hf_overrides": {"loop_settings": {"slices": [[0, 4], [1, 6]]}}}
TWO_REPLICAS = {"data_parallel_size": 2, "distributed_executor_backend": "uni"}
DRAFT = {"speculative_config": {"method": "loop"}}


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *((name, {}) for name in ("sensenova", "ouro", "nanbeige", "huginn")),
        *((f"looped-{name}", ONE_RANGE) for name in ("llama", "qwen3", "qwen3_moe", "minicpm3")),
        ("sensenova", {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}),
    ],
)
def test_depth_is_on_by_default(name, flags, config_of):
    config = config_of(name, max_num_seqs=4, **flags)
    assert why_no_depth(config) is None
    with loaded(config) as model:
        assert model.pass_control.is_on
    assert BOUNDARY_OP in config.compilation_config.splitting_ops


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("looped-qwen3", {}, "one range"),
        ("looped-qwen3_moe", ONE_RANGE | TWO_REPLICAS, "share its experts"),
        ("sensenova", {"use_replayssm": True}, "replayssm"),
        ("ouro", {"compilation_config": {"mode": 1}}, "compiler|V2"),
        ("ouro", {"compilation_config": {"use_inductor_graph_partition": True}}, "compiler"),
        ("ouro", {"load_format": "tensorizer"}, "tensorizer"),
        ("ouro", {"runner": "pooling"}, "does not generate"),
    ],
)
def test_an_engine_that_cannot_honour_a_depth_says_why(name, flags, reason, config_of):
    assert any(part in why_no_depth(config_of(name, **flags)) for part in reason.split("|"))


@pytest.mark.parametrize("name", ["ouro", "nanbeige", "huginn"])
def test_the_drafts_defaults(name, config_of):
    config = config_of(name, **DRAFT)
    speculation = config.speculative_config
    assert (config.num_speculative_tokens, speculation.draft_sample_method) == (4, "probabilistic")
    assert speculation.speculator_options == {"draft_passes": 1}
    assert config.scheduler_config.async_scheduling
    assert config.compilation_config.cudagraph_mode.has_full_cudagraphs()


@pytest.mark.parametrize(
    ("name", "keys", "flags", "message"),
    [
        ("sensenova", {}, {}, 'its MTP head, with "method": "mtp"'),
        ("stock-qwen3", {}, {}, "does not repeat any layer"),
        ("ouro", {}, {"hf_overrides": {"total_ut_steps": 1}}, "does not repeat any layer"),
        ("looped-qwen3", {}, {}, "does not repeat one range"),
        ("looped-nemotron_h", {}, ONE_RANGE, "recurrent layers"),
        ("ouro", {"draft_passes": 4}, {}, "draft_passes is 4.* from 1 to 3"),
        ("ouro", {"draft_passes": 0}, {}, "draft_passes is 0.* from 1 to 3"),
        ("ouro", {"draft_passes": "2"}, {}, "draft_passes is '2'"),
        ("ouro", {"draft_pases": 2}, {}, "draft_pases"),
        ("ouro", {"model": "other"}, {}, '"model" does not work'),
        ("ouro", {"kv_cache_dtype": "fp8"}, {}, '"kv_cache_dtype" does not work'),
        ("ouro", {}, {"enable_lora": True}, "--enable-lora does not work"),
        ("looped-qwen3", {}, ONE_RANGE | {"pipeline_parallel_size": 2}, "(?i)pipeline"),
    ],
)
def test_a_draft_that_cannot_run_is_refused(name, keys, flags, message, config_of):
    with pytest.raises(ValueError, match=message):
        config_of(name, speculative_config=DRAFT["speculative_config"] | keys, **flags)
