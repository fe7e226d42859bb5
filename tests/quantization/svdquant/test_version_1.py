"""Checkpoints that release 0.1.0 wrote. Every later release must open them: never rewrite them."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import DEVICE, HAS_GPU, families, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.configs import load_model
from tests.support.engine import run_engine
from tests.support.nunchaku import FOLDER, distance
from tests.support.requests import BF16_LIMIT, FP32_LIMIT, LogProbs, Request, assert_match

STORED = FOLDER / "version-1"
MODEL = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 72,  # so AWQ lists `down_proj` as dense
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "attention_bias": True,
    "tie_word_embeddings": True,
}
LAYERS = ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj")

REQUEST = Request([17, 250, 3, 99, 141, 64], steps=3)
SVDQUANT = tools.FORMATS[:2]


def write(format, folder):
    families.write_model("llama", folder / "model", **MODEL)
    tools.quantize(folder / "model", folder / "out", "--format", format, "--rank", 8)
    return folder / "out"


@pytest.mark.parametrize("format", tools.FORMATS)
@torch.no_grad()
def test_a_stored_checkpoint_gives_its_stored_outputs(format):
    model = load_model(STORED / format, skip_tokenizer_init=True)
    expected = load_file(STORED / "outputs.safetensors")
    for name in LAYERS:
        layer = model.get_submodule(f"model.layers.0.{name}")
        x = expected["x"][:, : layer.input_size].contiguous().to(DEVICE)
        y = layer.quant_method.apply(layer, x, layer.bias)
        assert distance(y, expected[f"{format}.{name}"]) < 0.006, name


@pytest.mark.engine
@pytest.mark.parametrize(
    "format", ["awq", *(pytest.param(name, marks=pytest.mark.full) for name in SVDQUANT)]
)
def test_a_stored_checkpoint_gives_the_log_probabilities_that_it_gave(format):
    stored = load_file(STORED / "log_probs.safetensors")
    expected = LogProbs(stored[f"{format}.prefill"], stored[f"{format}.decode"])
    exact, limit = ({}, BF16_LIMIT) if HAS_GPU else ({"dtype": "float32"}, FP32_LIMIT)
    run = run_engine(STORED / format, [REQUEST], skip_tokenizer_init=True, **exact)
    assert_match(run.answers, [expected], limit)


def test_adapters_are_refused_where_the_smoothing_was_folded_into_the_norms():
    args = {"skip_tokenizer_init": True, "enable_lora": True}
    with pytest.raises(ValueError, match=r"--enable-lora is set, but .* AWQ of format version 1"):
        load_model(STORED / "awq", **args)
    assert load_model(STORED / "svdquant-int4", **args)


@pytest.mark.parametrize("format", SVDQUANT)
def test_quantize_still_writes_what_that_release_reads(format, tmp_path):
    def contents(folder):
        tensors = {name: (t.dtype, t.shape) for name, t in oracle.read_tensors(folder).items()}
        return q.read_config(folder)["quantization_config"], tensors

    assert contents(write(format, tmp_path)) == contents(STORED / format)
