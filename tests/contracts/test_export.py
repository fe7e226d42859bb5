"""Exports on the official wheel, and on the transformers that comes with it."""

import os

import pytest
from vllm.engine.arg_utils import EngineArgs

from tests.contracts.models import loaded
from tests.support import ROOT
from tests.support.processes import in_own_process
from tests.tools.export import support


@pytest.fixture
def run():
    """The tools run on vLLM's CPU platform, and this process pretends to have a GPU."""
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu"}
    return lambda function, *args: in_own_process(function, args, environment)


def test_the_stored_sample_loads_with_its_plan():
    config = EngineArgs(str(ROOT / "tests/data/export/version-1")).create_engine_config()
    with loaded(config) as model:
        assert model.plan.short_form == "0:2,0:2@0.5,1:2"


def test_nothing_opens_an_export_without_the_plugin(run, tmp_path):
    run(support.assert_refused_without_the_plugin, tmp_path)


def test_expanded_exports_match_their_plans(run, tmp_path):
    run(support.assert_exact_for, ["llama", "gemma3", "mixtral", "qwen3_5_moe_text"], tmp_path)
