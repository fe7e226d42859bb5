"""The one reader of checkpoints, on folders and on a mock of the Hub."""

import json
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import save_file

from tests.support import hub
from vllm_loop_plugin.checkpoint import reader
from vllm_loop_plugin.checkpoint.reader import Checkpoint

TENSORS = {"a.weight": torch.ones(2, 3).bfloat16(), "a.scale": torch.ones(2, dtype=torch.uint8)}
HEAD = "mtp/model.safetensors"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "_tokens", {})
    (tmp_path / "model/mtp").mkdir(parents=True)
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    save_file(TENSORS, tmp_path / "model/model.safetensors")
    save_file({"mtp.fc.weight": torch.ones(2)}, tmp_path / "model" / HEAD)
    return tmp_path / "model"


def described(tensors):
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}


@pytest.mark.parametrize("revision", [None, hub.TAG, hub.COMMIT])
def test_the_hub_gives_what_a_folder_gives_without_a_download(revision, folder, tmp_path):
    with hub.mock_hub_in_process(folder, tmp_path / "cache"):
        for stored in (Checkpoint(str(folder)), Checkpoint(hub.NAME, revision)):
            assert stored.json("config.json") == {"model_type": "llama"}
            assert described(stored.headers(stored.weight_files())) == described(TENSORS)
            assert stored.mtp_head() == {"mtp.fc.weight": HEAD}
    assert not list((tmp_path / "cache").rglob("*.safetensors"))


def test_each_refusal_of_the_hub_has_its_own_message(folder, tmp_path):
    with hub.mock_hub_in_process(folder, tmp_path / "cache", token="right"):
        for stored, cause in [
            (Checkpoint(hub.NAME), "is gated.*HF_TOKEN"),
            (Checkpoint("example/lop"), "has no such model"),
            (Checkpoint("no/such/folder"), "is no folder"),
            (Checkpoint(hub.NAME, "v9"), "has no revision 'v9'"),
        ]:
            with pytest.raises(ValueError, match=cause):
                _ = stored.tensors
        config = SimpleNamespace(model=hub.NAME, revision=None, hf_token="right")
        assert Checkpoint.of(config).tensors.keys() == TENSORS.keys()
        assert Checkpoint(hub.NAME).tensors  # as a quantization config asks, which has no token
        constants.HF_HUB_OFFLINE = True  # The mock puts it back.
        with pytest.raises(ValueError, match="offline mode"):
            _ = Checkpoint(hub.NAME).files


def test_a_download_dir_follows_a_branch_that_moved(folder, tmp_path, monkeypatch):
    with hub.mock_hub_in_process(folder, tmp_path / "cache"):
        snapshot_download(hub.NAME, cache_dir=tmp_path / "own")
        monkeypatch.setattr(hub, "COMMIT", "d1" * 20)
        (folder / "config.json").write_text('{"model_type": "newer"}')
        stored = Checkpoint(hub.NAME, cache=str(tmp_path / "own"))
        assert stored.json("config.json") == {"model_type": "newer"}


def test_an_index_is_read_where_the_hub_lists_no_files(folder, tmp_path, monkeypatch, warnings):
    index = dict.fromkeys(TENSORS, "model.safetensors")
    (folder / reader.INDEX).write_text(json.dumps({"weight_map": index}))
    monkeypatch.setattr(hub, "LISTS_FILES", False)
    with hub.mock_hub_in_process(folder, tmp_path / "cache"):
        hf_hub_download(hub.NAME, "config.json")  # as vLLM has by then
        assert Checkpoint(hub.NAME).tensors == index
    assert "has no list of files" in warnings.text


def test_offline_the_cache_is_read(folder, tmp_path):
    with hub.mock_hub_in_process(folder, tmp_path / "cache"):
        online = Checkpoint(hub.NAME)
        for file in ("config.json", HEAD):
            online.path(file)
        constants.HF_HUB_OFFLINE = True  # The mock puts it back.
        offline = Checkpoint(hub.NAME)
        assert offline.mtp_head() == {"mtp.fc.weight": HEAD}
        with pytest.raises(ValueError, match=r"model\.safetensors cannot be read.*offline mode"):
            offline.headers(["model.safetensors"])


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a.safetensors", "b.safetensors", "pytorch_model.bin"], 2),
        (["consolidated.safetensors", "model.safetensors"], 1),
        (["pytorch_model.bin", "training_args.bin", reader.INDEX], 1),
        (["shard.safetensors", "other.safetensors", reader.INDEX], 1),
    ],
)
def test_the_weight_files_are_those_that_vllm_loads(files, expected, tmp_path):
    from vllm.config import LoadConfig
    from vllm.model_executor.model_loader import DefaultModelLoader

    for file in files:
        (tmp_path / file).write_text(json.dumps({"weight_map": {"a": "shard.safetensors"}}))
    loaded = DefaultModelLoader(LoadConfig())._prepare_weights(
        str(tmp_path), None, None, True, None
    )
    found = Checkpoint(str(tmp_path)).weight_files()
    assert found == files[:expected]
    assert [str(tmp_path / file) for file in found] == sorted(loaded[1])


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_in_a_folder_has_headers_too(is_zip, tmp_path):
    torch.save(TENSORS, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    headers = Checkpoint(str(tmp_path)).headers(["pytorch_model.bin"])
    assert described(headers) == described(TENSORS)
    assert all(header.is_meta for header in headers.values())
