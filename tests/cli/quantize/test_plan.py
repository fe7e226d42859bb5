"""`vllm-loop quantize` with a loop plan."""

from tests.cli.quantize.support import UP
from tests.support import families, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.tools.export.support import export
from vllm_loop_plugin.tools.inspect.report import inspect_model


def test_a_plan_is_calibrated_on_and_stored(model, out, tmp_path):
    plan = {"slices": [[0, 2], [0, 2, 0.5]]}
    tools.quantize(model, tmp_path / "unlooped", "--format", "nvfp4")
    summary = tools.quantize(model, out, "--format", "nvfp4", "--plan", "0:2,0:2@0.5")
    assert summary.strip().endswith(f"vllm serve {out}")
    assert q.read_config(out)["loop_settings"] == plan
    assert "loop_settings" not in q.read_config(model)
    q.update_config(model, loop_settings=plan)
    tools.quantize(model, tmp_path / "looped", "--format", "nvfp4")
    given, looped, unlooped = (
        oracle.read_tensors(folder)[f"{UP}.weight_packed"]
        for folder in (out, tmp_path / "looped", tmp_path / "unlooped")
    )
    assert (given.equal(looped), given.equal(unlooped)) == (True, False)


def test_a_plan_stays_guarded_as_in_an_export(model, out, tmp_path):
    export(model, tmp_path / "export", {"slices": [[0, 2], [0, 2]]})
    tools.quantize(tmp_path / "export", out, "--format", "nvfp4")
    tools.quantize(model, tmp_path / "given", "--format", "nvfp4", "--plan", "0:2,0:2")
    q.update_config(model, loop_settings={"slices": [[0, 2], [0, 2]]})
    tools.quantize(model, tmp_path / "by-hand", "--format", "nvfp4")
    for folder in (out, tmp_path / "given", tmp_path / "by-hand"):
        config = q.read_config(folder)
        assert (config["model_type"], "quantization_config" in config) == ("vllm-loop-plugin", True)
        report = inspect_model(str(folder), {})
        assert (report.visits, report.problems) == (4, [])


def test_a_wrong_plan(refused, tmp_path):
    refused("is not START:END", "--plan", "0-1")
    refused("end <= 2", "--plan", "0:3")
    families.write_model("qwen3_5_text", tmp_path / "hybrid")
    refused("visits no full_attention layer", "--plan", "0:2", source=tmp_path / "hybrid")
