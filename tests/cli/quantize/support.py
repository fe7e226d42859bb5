"""What the tests of `vllm-loop quantize` share."""

import sys

from tests.support import oracle
from tests.support import quantize as q

PROGRAM = [sys.executable, "-c", "from vllm_loop_plugin.cli import app; app()", "quantize"]
SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 64, "head_dim": 16}
UP = "model.layers.1.mlp.up_proj"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def change_tensor(model, name, change):
    tensors = {name: tensor.clone() for name, tensor in oracle.read_tensors(model).items()}
    q.replace_tensors(model, tensors | {name: change(tensors[name])})
