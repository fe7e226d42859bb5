"""What a start does on a GPU that the plugin was not tuned on, which Hopper stands in for."""

import shutil
from unittest import mock

import pytest
import torch

from tests.quantization.fp4 import test_layers
from tests.support import HAS_GPU, oracle, paths, published
from tests.support import quantize as q
from tests.support.engine import run_engine
from tests.support.other_cards import always_faster, as_card
from tests.support.requests import assert_match
from tests.test_tuned_engines import REQUESTS, watch
from vllm_loop_plugin.kernels.runtime import program, self_check
from vllm_loop_plugin.quantization.backends import Backend

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.smoke,
    pytest.mark.skipif(HAS_GPU and torch.cuda.get_device_capability() != (9, 0), reason="Hopper"),
]
HOPPER_ONLY = {"fused attention decode", "16-bit linear kernels"}


@pytest.mark.engine
@pytest.mark.parametrize(
    ("layout", "path"), [("nvfp4_w4a16", "NVFP4 linear kernels"), ("awq", "AWQ kernels")]
)
def test_sensenova_runs_on_the_portable_kernels(layout, path, tmp_path):
    twin = oracle.sensenova(tmp_path, published.WRITERS[layout](tmp_path))
    worker = "tests.support.ada_worker.AdaWorker"
    run = run_engine(tmp_path, REQUESTS, probe=watch, worker_cls=worker)
    assert_match(run.answers, oracle.answer(twin, REQUESTS))
    on, off = paths.logged(run.log)
    assert on >= (paths.SENSENOVA | {path}) - HOPPER_ONLY
    assert off.keys() <= HOPPER_ONLY
    assert run.probed.kernels >= {"w4_few_tokens", "deltanet_decode", "route_few"}


def backends_and_log(folder, warnings):
    """The layers must be right whatever they run on."""
    dense = test_layers.write(folder, {"_proj": q.nvfp4("modelopt")}, q.modelopt_config())
    layer = test_layers.assert_loads(folder, dense).model.layers[0]
    return layer.mlp.down_proj.quant_method.backend, paths.logged(warnings.text).off


@pytest.mark.parametrize(
    ("right", "broken", "reason"),
    [
        ("UNSCALE = GROUP == 16 ? 128.0f", "UNSCALE = GROUP == 16 ? 64.0f", "from its reference"),
        ("constexpr float UNSCALE", "constexpr flaot UNSCALE", "does not work here"),
    ],
    ids=["wrong", "does-not-compile"],
)
def test_a_broken_kernel_is_left_out(right, broken, reason, tmp_path, monkeypatch, warnings):
    sources = shutil.copytree(program.PACKAGE / "kernels", tmp_path / "package/kernels")
    header = sources / "w4/decoders/fp4.cuh"
    header.write_text(header.read_text().replace(right, broken))
    monkeypatch.setattr(program, "PACKAGE", sources.parent)
    monkeypatch.setattr(program, "_loaded", {})
    with as_card("RTX 3090"), always_faster():
        backend, off = backends_and_log(tmp_path, warnings)
    assert backend is Backend.HUMMING
    assert reason in off["NVFP4 linear kernels"]


@pytest.mark.parametrize(("times", "kept"), [([1, 2], Backend.PLUGIN), ([2, 1], Backend.HUMMING)])
def test_the_faster_kernel_is_kept(times, kept, tmp_path, warnings):
    with as_card("RTX 3090"), mock.patch.object(self_check, "median_microseconds") as timer:
        timer.return_value = times
        backend, off = backends_and_log(tmp_path, warnings)
    assert backend is kept
    assert bool(off) == (kept is Backend.HUMMING)
