"""The quantizer's own forward pass of Ouro, Nanbeige4.2, Huginn and the retrofits."""

import pytest
from safetensors.torch import load_file

from tests.support import family_goldens as goldens
from tests.support.requests import distance
from tests.tools.quantize.test_models import layer_by_layer

VARIANTS = [(name, each) for name in goldens.CASES for each in goldens.read_case(name)["variants"]]


@pytest.mark.parametrize(("name", "variant"), VARIANTS)
def test_a_layer_at_a_time_gives_the_publishers_output(name, variant, tmp_path):
    goldens.write_case(name, tmp_path, **goldens.read_case(name)["variants"][variant])
    stored = load_file(goldens.FOLDER / f"{name}.safetensors")
    got = layer_by_layer(tmp_path, stored["tokens"][None].long())
    assert distance(got, stored[variant]) < goldens.FP32_LIMIT
