"""Checkpoints that release 0.1.0 wrote. Every later release must open them: never rewrite them."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support import DEVICE, families, oracle
from tests.support import quantize as q
from tests.support import quantizer as tools
from tests.support.configs import load_model
from tests.support.nunchaku import FOLDER, distance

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

pytestmark = pytest.mark.parametrize("format", tools.FORMATS)


def write(format, folder):
    families.write_model("llama", folder / "model", **MODEL)
    rank = [] if format == "awq" else ["--rank", 8]
    tools.quantize(folder / "model", folder / "out", "--format", format, *rank)
    return folder / "out"


@torch.no_grad()
def test_a_stored_checkpoint_gives_its_stored_outputs(format):
    model = load_model(STORED / format, skip_tokenizer_init=True)
    expected = load_file(STORED / "outputs.safetensors")
    for name in LAYERS:
        layer = model.get_submodule(f"model.layers.0.{name}")
        x = expected["x"][:, : layer.input_size].contiguous().to(DEVICE)
        y = layer.quant_method.apply(layer, x, layer.bias)
        assert distance(y, expected[f"{format}.{name}"]) < 0.006, name


def test_quantize_still_writes_what_that_release_reads(format, tmp_path):
    def contents(folder):
        tensors = {name: (t.dtype, t.shape) for name, t in oracle.read_tensors(folder).items()}
        return q.read_config(folder)["quantization_config"], tensors

    assert contents(write(format, tmp_path)) == contents(STORED / format)
