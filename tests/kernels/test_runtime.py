"""A GPU's capabilities, and compiling through the cache on disk."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from vllm_loop_plugin.kernels.runtime import disk_cache, nvrtc, program
from vllm_loop_plugin.kernels.runtime.card import Card
from vllm_loop_plugin.kernels.runtime.program import Program, defines

SOURCE = """#include "value.cuh"
extern "C" __global__ void store(int* to) { *to = VALUE + OFFSET; }"""
STORE = Program("store.cu", "store", Card(90), defines(offset=1), threads=32)


@pytest.mark.parametrize(
    ("card", "has"),
    [
        (Card(0), set()),
        (Card(75), set()),
        (Card(86), {"bf16"}),
        (Card(89), {"bf16", "fp8"}),
        (Card(90), {"bf16", "fp8", "pdl", "clusters", "wgmma"}),
        (Card(100), {"bf16", "fp8", "pdl", "clusters", "fp4"}),
        (Card(120), {"bf16", "fp8", "pdl", "fp4"}),
    ],
)
def test_capabilities(card, has):
    names = ("bf16", "fp8", "pdl", "clusters", "wgmma", "fp4")
    assert {name for name in names if card.has(name)} == has


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """The cache's folder, for a package of one kernel and one header."""
    (tmp_path / "store.cu").write_text(SOURCE)
    (tmp_path / "value.cuh").write_text("constexpr int VALUE = 1;")
    monkeypatch.setattr(program, "PACKAGE", tmp_path)
    monkeypatch.setattr(program, "_headers", program._headers.__wrapped__)
    monkeypatch.setattr(nvrtc, "compile_cubin", mock.Mock(wraps=nvrtc.compile_cubin))
    monkeypatch.setattr(disk_cache.envs, "VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "cache/vllm_loop_plugin/cubins"


def test_a_kernel_is_compiled_once(cache):
    assert STORE.compile() == STORE.compile()
    assert nvrtc.compile_cubin.call_count == len(list(cache.iterdir())) == 1


def test_whatever_changes_a_kernel_changes_its_entry(cache, tmp_path, monkeypatch):
    others = STORE._replace(defines=defines(offset=2)), STORE._replace(card=Card(80))
    cubins = {each.compile() for each in (STORE, *others)}
    (tmp_path / "value.cuh").write_text("constexpr int VALUE = 10;")
    cubins.add(STORE.compile())
    (tmp_path / "store.cu").write_text(SOURCE.replace("+", "-"))
    cubins.add(STORE.compile())
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
    STORE.compile()
    assert (len(cubins), nvrtc.compile_cubin.call_count) == (5, 6)


@pytest.mark.parametrize("damage", [lambda _: b"", lambda b: b[:-100], lambda b: b[:-1] + b"?"])
def test_a_damaged_entry_is_replaced(damage, cache):
    cubin = STORE.compile()
    (entry,) = cache.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert STORE.compile() == STORE.compile() == cubin
    assert nvrtc.compile_cubin.call_count == 2


def test_a_cache_that_cannot_be_written_only_warns(cache, tmp_path, warnings):
    (tmp_path / "cache").touch()  # unlike a folder's permissions, this stops root too
    assert STORE.compile()[:4] == b"\x7fELF"
    assert f"{cache} is not writable" in warnings.text


def test_many_writers_and_readers_at_once(cache):
    cubin = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        got = set(
            pool.map(lambda i: disk_cache.cached("cubins", "k", i // 8, lambda: cubin), range(32))
        )
    assert got == {cubin}
    assert [entry.read_bytes()[32:] for entry in cache.iterdir()] == [cubin] * 4


def test_a_compile_error_names_the_file_and_is_not_cached(cache):
    with pytest.raises(RuntimeError, match=r"store.cu\(2\).*OFFSET"):
        STORE._replace(defines=()).compile()
    assert not cache.exists()
