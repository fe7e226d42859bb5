"""Finding, loading and refusing drafts. No engine."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.model_loader import get_model

from tests.support import families, goldens, published
from tests.support import quantize as q
from tests.support.configs import engine_config, single_rank

MTP = {"method": "mtp", "num_speculative_tokens": 2}
FEATURES = [1, 5, 9, 10, "final_postnorm"]


def load_head(folder):
    config = engine_config(folder, speculative_config=MTP)
    with single_rank(config):
        draft = config.speculative_config.draft_model_config
        return get_model(vllm_config=config, model_config=draft)


@pytest.mark.parametrize("layout", [*goldens.CASES[:2], *published.WRITERS])
def test_the_head_is_found_and_quantized_as_on_disk(layout, tmp_path, fp8_left_as_loaded):
    if layout in goldens.CASES:
        tensors = load_file(goldens.write_case(layout, tmp_path) / "mtp.safetensors")
    else:
        tensors = published.WRITERS[layout](tmp_path)
    head = load_head(tmp_path)

    fp8 = {"fp8_per_tensor": 5, "fp8_blocks": 4}.get(layout, 0)
    linears = [module for module in head.modules() if isinstance(module, LinearBase)]
    is_dense = [type(m.quant_method).__name__ == "UnquantizedLinearMethod" for m in linears]
    assert (len(is_dense), sum(is_dense)) == (5, 5 - fp8)
    assert torch.equal(head.model.norm.weight.cpu().float(), tensors["mtp.norm.weight"].float())
    assert not any("embed_tokens" in name or "lm_head" in name for name in head.state_dict())


def test_the_folders_head_wins_over_one_borrowed_from_another_checkpoint(tmp_path):
    own = published.awq(tmp_path / "awq")["mtp.norm.weight"]
    shutil.copy(
        goldens.write_case("preview", tmp_path / "other") / "mtp.safetensors", tmp_path / "awq"
    )
    assert torch.equal(load_head(tmp_path / "awq").model.norm.weight.cpu(), own)


def test_mtp_without_a_head(tmp_path):
    (goldens.write_case("release", tmp_path) / "mtp.safetensors").unlink()
    with pytest.raises(ValueError, match=r"has no mtp\.\* tensors.*Remove the flag"):
        engine_config(tmp_path, speculative_config=MTP)


@pytest.mark.parametrize(
    ("name", "shape", "problem"),
    [
        ("mtp.layers.0.self_attn.k_proj.weight", None, "lacks"),
        ("mtp.pre_fc_norm_hidden.weight", None, "lacks"),
        ("mtp.fc.weight", (256, 256), r"needs \[256, 512\]"),
        ("mtp.layers.1.input_layernorm.weight", (256,), "unexpected"),
    ],
)
def test_a_head_that_does_not_fit(name, shape, problem, tmp_path):
    path = goldens.write_case("release", tmp_path) / "mtp.safetensors"
    tensors = {key: t.clone() for key, t in load_file(path).items() if key != name}
    save_file(tensors | ({name: torch.ones(shape)} if shape else {}), path)
    with pytest.raises(ValueError, match=problem) as raised:
        load_head(tmp_path)
    assert name in str(raised.value)


def dflash_config(folder, features, **changes):
    goldens.write_case("release", folder)
    draft = published.dflash2(folder / "draft", features, **changes)
    speculation = {"method": "dflash", "model": draft, "num_speculative_tokens": 5}
    return engine_config(folder, speculative_config=speculation)


@pytest.fixture
def gpu_runner(monkeypatch):
    """DFlash2 needs vLLM's newer model runner, which the CPU engine lacks."""
    from vllm.config import VllmConfig

    if hasattr(VllmConfig, "use_v2_model_runner"):  # 0.36 has no other
        monkeypatch.setattr(VllmConfig, "use_v2_model_runner", True)
        monkeypatch.setattr(VllmConfig, "_validate_v2_model_runner", lambda _: None)


@pytest.mark.parametrize(
    ("changes", "taps"),
    [
        ({}, [2, 6, 10, 11, 13]),
        ({"target_feature_sources": None}, [2, 6, 10, 11]),
        (
            {"target_feature_sources": None, "loop_teacher": {"feature_sources": FEATURES}},
            [2, 6, 10, 11, 13],
        ),
    ],
)
def test_dflash_features_count_visits(changes, taps, tmp_path, gpu_runner):
    draft = dflash_config(tmp_path, FEATURES, **changes).speculative_config.draft_model_config
    assert draft.hf_config.eagle_aux_hidden_state_layer_ids == taps


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ([1, 4], "visit 4 is several streams wide"),
        ([1, 6, "final_postnorm"], "visit 6 is several streams wide"),
        ([1, 12], "visits from 0 to 11"),
        ([5, 1], "rising order"),
        (["final_postnorm", 1], "may end in"),
        (["final_postnorm"], "must list visits"),
    ],
)
def test_dflash_features_that_are_refused(features, message, tmp_path, gpu_runner):
    with pytest.raises(ValueError, match=f"target_feature_sources is .*{message}"):
        dflash_config(tmp_path, features)


def test_untested_drafts_are_refused(tmp_path):
    looped, plain = tmp_path / "looped", tmp_path / "plain"
    for folder in (looped, plain):
        families.write_model("llama", folder)
    q.update_config(looped, loop_settings={"start": 1, "end": 3, "eval_count": 2})
    for target, draft in [(looped, plain), (plain, looped)]:
        speculation = {"method": "draft_model", "model": str(draft), "num_speculative_tokens": 2}
        with pytest.raises(ValueError, match=r"not been tested.*Remove the flag.*ngram"):
            engine_config(target, speculative_config=speculation)
