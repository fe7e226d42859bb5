"""A config that says `tie_word_embeddings`, over each set of tables that checkpoints store."""

import pytest
import torch

from tests.support import DEVICE, damage, oracle
from tests.support import quantize as q
from tests.support.configs import load_model
from tests.support.requests import BF16_LIMIT, distance
from vllm_loop_plugin.checkpoint.reader import Checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def assert_tables(model, embedding, head):
    ids, states = torch.arange(len(embedding)), torch.randn(4, head.shape[1]).bfloat16()
    assert model.model.embed_tokens.weight[ids].cpu().equal(embedding)
    logits = model.lm_head.quant_method.apply(model.lm_head, states.to(DEVICE)).cpu()
    assert distance(logits[:, ids], states.float() @ head.float().T) < BF16_LIMIT


@pytest.mark.parametrize(
    ("kind", "file_format"),
    [
        *((kind, "safetensors") for kind in damage.FLAGS),
        ("minicpm3", "bin"),
        ("minicpm3", "bin on the Hub"),
        ("loop_fp4", "bin on the Hub"),
    ],
)
def test_the_tensors_decide(kind, file_format, tmp_path, monkeypatch):
    if file_format.endswith("Hub"):  # which gives no names before the download
        monkeypatch.setattr(Checkpoint, "headers", lambda *_: {})
        file_format = "bin"
    rest = damage.write(kind, tmp_path, tie_word_embeddings=True)
    table = rest.pop(EMBEDDING)
    for stored in (
        {EMBEDDING: table, HEAD: table.flip(0)},
        {HEAD: table.flip(0), EMBEDDING: table},
        {EMBEDDING: table, HEAD: table.clone()},
        {EMBEDDING: table},
        {HEAD: table},
    ):
        damage.store(rest | stored, tmp_path, file_format)
        model, head = load_model(tmp_path, **damage.FLAGS[kind]), stored.get(HEAD, table)
        assert_tables(model, table, head)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == head.equal(table)

    model.model.embed_tokens.weight.data.zero_()
    model.load_weights([(HEAD, table)])  # as a reload of the last checkpoint does
    assert model.model.embed_tokens.weight[: len(table)].cpu().equal(table)
    model.load_weights([(EMBEDDING, 2 * table), (HEAD, table)])  # a trainer's update
    assert model.model.embed_tokens.weight[: len(table)].cpu().equal(2 * table)

    damage.store(rest, tmp_path, file_format)
    with pytest.raises(ValueError, match=f"lacks {EMBEDDING}"):
        load_model(tmp_path, **damage.FLAGS[kind])


@pytest.mark.parametrize("dialect", ["modelopt", "compressed"])
def test_a_quantized_head_is_the_head(dialect, tmp_path):
    tensors = damage.write("looped", tmp_path)
    config = q.modelopt_config(ignore=[])
    if dialect == "compressed":
        config = q.compressed_config(q.compressed_group("nvfp4", ["Linear", "lm_head"]), ignore=())
    dense = q.quantize_folder(tmp_path, {"_proj|lm_head": q.nvfp4(dialect)}, config)
    q.update_config(tmp_path, tie_word_embeddings=True)
    assert_tables(load_model(tmp_path, quantization="loop_fp4"), tensors[EMBEDDING], dense[HEAD])

    damage.store(oracle.read_tensors(tmp_path), tmp_path, "bin")
    assert_tables(load_model(tmp_path, quantization="loop_fp4"), tensors[EMBEDDING], dense[HEAD])


def test_a_head_of_another_size_is_named(tmp_path):
    tensors = damage.write("minicpm3", tmp_path)
    damage.store(tensors | {HEAD: tensors[EMBEDDING][:100].clone()}, tmp_path, "bin")
    with pytest.raises(ValueError, match=r"lm_head.weight has shape \[100, 320\].*\[320, 320\]"):
        load_model(tmp_path)
