"""Exclusion rules and FP4's packed layout, on drawn inputs."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import quantize as q
from vllm_loop_plugin.families.sensenova.kernels.int4_embedding.reference import int4_embedding
from vllm_loop_plugin.kernels.w4.fp4 import humming_layout, reference
from vllm_loop_plugin.quantization.fp4.producers.modelopt import matches

# Several are the start or the end of another.
WORDS = st.sampled_from(["layers", "3", "30", "13", "mlp", "gate", "gate_proj", "up_proj", "proj"])
NAMES = st.lists(WORDS, min_size=1, max_size=5)
SEEDS = st.integers(0, 2**16)


@given(NAMES, NAMES)
def test_a_name_excludes_only_whole_components(name, pattern):
    runs = [name[start : start + len(pattern)] for start in range(len(name))]
    assert matches(".".join(name), ".".join(pattern)) == (pattern in runs)


@given(NAMES, st.data())
def test_a_star_stands_for_any_part_of_a_name(name, data):
    text = ".".join(name)
    start = data.draw(st.integers(0, len(text)))
    end = data.draw(st.integers(start, len(text)))
    assert matches(text, f"{text[:start]}*{text[end:]}")
    assert not matches(text, f"{text[:start]}*x{text[end:]}")


@given(st.integers(1, 9), st.integers(1, 4), st.booleans(), SEEDS)
def test_fp4_decodes_to_what_was_packed(rows, blocks, is_mxfp4, seed):
    torch.manual_seed(seed)
    quantize = q.mxfp4 if is_mxfp4 else q.nvfp4("compressed", 2**-9)
    tensors, values = quantize(torch.randn(rows, 32 * blocks))
    factors = torch.full((rows,), 1.0 if is_mxfp4 else 2**-9)
    weight = reference.Fp4Weight(
        tensors["weight_packed"], tensors["weight_scale"].view(torch.uint8), factors
    )
    for form in (weight, humming_layout.with_plain_scales(weight, torch.float16)):
        decoded = reference.decode(form.codes, form.scales) * form.factors[:, None]
        assert torch.equal(decoded, values)


@given(st.integers(1, 9), st.integers(1, 10), SEEDS)
def test_an_int4_table_gives_the_rows_that_were_packed(rows, groups, seed):
    torch.manual_seed(seed)
    tensors, values = q.awq_embedding(torch.randn(rows, 128 * groups))
    ids = torch.randperm(rows)
    assert torch.equal(int4_embedding(ids, *tensors.values(), torch.float32), values[ids])
