"""Checkpoints as trainers leave them: under other prefixes, or without their vision tower."""

import re
import shlex

import pytest
import torch

from tests.support import families, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.configs import load_model
from tests.support.engine import run_engine
from tests.support.requests import assert_match, unequal_prompts

full = pytest.mark.full

_THIN = {"num_hidden_layers": 2, "intermediate_size": 64}
_LAYERS = {
    "qwen3_5": ["linear_attention", "full_attention"],
    "gemma3": ["sliding_attention", "full_attention"],
}


def write(family, folder):
    if family == "llama":
        return families.write_model(family, folder, **_THIN, tie_word_embeddings=True)
    text = families.MODELS[family][1]["text_config"] | _THIN | {"layer_types": _LAYERS[family]}
    return families.write_model(family, folder, text_config=text)


def rename(folder, pattern, replacement):
    """A replacement of None removes the tensors."""
    tensors = {
        re.sub(pattern, replacement or "", name): tensor.clone()
        for name, tensor in oracle.read_tensors(folder).items()
        if replacement is not None or not re.search(pattern, name)
    }
    assert tensors.keys() != oracle.read_tensors(folder).keys()
    q.replace_tensors(folder, tensors)


def serving_flags(folder, out):
    """Quantizes, and returns the flags of the command that is printed."""
    return shlex.split(tools.quantize(folder, out, "--format", "awq").splitlines()[-1])[5:]


@pytest.mark.parametrize(
    ("family", "pattern", "replacement"),
    [
        ("qwen3_5", r"^model\.", "model.language_model.language_model."),
        pytest.param("gemma3", r"^vision_tower\.vision_model", "model.vision_tower", marks=full),
        pytest.param("llama", "^", "base_model.model.", marks=full),
        ("llama", r"model\.embed_tokens", "lm_head"),
    ],
)
def test_tensors_are_written_under_the_names_that_vllm_loads(
    family, pattern, replacement, tmp_path
):
    folder, out = tmp_path / "model", tmp_path / "out"
    write(family, folder)
    published = {name: tensor.clone() for name, tensor in oracle.read_tensors(folder).items()}
    rename(folder, pattern, replacement)
    assert serving_flags(folder, out) == []
    twin = tools.twin_tensors(published, out)
    for name in (name for name in published if not re.search(r"model\.layers.*proj", name)):
        assert torch.equal(twin[name], published[name])
    assert load_model(out)


@pytest.mark.parametrize(
    ("family", "pattern"),
    [("qwen3_5", "visual.merger.linear_fc2.bias"), ("gemma3", "multi_modal_projector")],
)
def test_part_of_a_tower_is_refused(family, pattern, tmp_path):
    write(family, tmp_path / "model")
    rename(tmp_path / "model", pattern, None)
    result = tools.invoke(tmp_path / "model", tmp_path / "out")
    assert re.search(rf"The checkpoint lacks \S*{pattern}", result.stderr)
    assert "Calibrating" not in result.stderr


@pytest.mark.parametrize(
    ("lost", "is_served"),
    [
        ("tower", False),
        pytest.param("tower", True, marks=[pytest.mark.engine, full]),
        pytest.param("processor", True, marks=[pytest.mark.engine, full]),
    ],
)
def test_a_model_that_cannot_see_is_served_for_text(lost, is_served, tmp_path):
    folder, out = tmp_path / "model", tmp_path / "out"
    model = write("qwen3_5", folder)
    if lost == "tower":
        rename(folder, "visual", None)
    for file in folder.glob("*processor_config.json") if lost == "processor" else ():
        file.unlink()
    assert serving_flags(folder, out) == ["--language-model-only"]
    if is_served:
        twin = tools.with_tensors(model, tools.twin_tensors(oracle.read_tensors(folder), out))
        requests = unequal_prompts(20)
        run = run_engine(out, requests, language_model_only=True)
        assert_match(run.answers, oracle.answer(twin, requests))
