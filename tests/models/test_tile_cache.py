"""Whatever the start-up cache holds, a model has the weights of its file."""

import gc
import mmap
import os
import shutil

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from ailia_kernels import FORMATS, ops
from ailia_kernels.cpu.rows import is_tiling
from ailia_loaders import startup_cache
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import load_model
from ailia_py.models import tile_cache
from support.blocks import random_packed
from support.tiny import tiny_gemma4, tiny_llama

WORD_SIZES = (Type.Q4_K, Type.Q8_0, Type.MXFP4)  # fields of four, two and one bytes


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(startup_cache, "_folder", lambda: tmp_path / "startup")
    monkeypatch.setattr(startup_cache, "_LEFT_FREE", 0)
    monkeypatch.setattr(tile_cache, "MIN_BYTES", 1)
    monkeypatch.setattr(tile_cache, "_has_huge_pages", lambda: False)
    monkeypatch.delenv(startup_cache.LIMIT_VARIABLE, raising=False)
    return tmp_path / "startup"


@pytest.fixture
def path(tmp_path):
    return shutil.copy2(tiny_llama().gguf("Q8_0"), tmp_path / "own.gguf")


def weights_of(path):
    weights = {name: each.clone() for name, each in load_model(path, "cpu").state_dict().items()}
    gc.collect(1)  # Windows changes no file that is mapped
    return weights


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


@pytest.mark.parametrize(
    "type", [pytest.param(t, marks=() if t in WORD_SIZES else pytest.mark.slow) for t in FORMATS]
)
def test_a_change_of_any_byte_of_a_tile_is_seen(type):
    stored = random_packed(type, 32, 2 * FORMATS[type].block_size)
    tiled = ops.tile(stored)
    assert is_tiling(tiled, stored)
    octets = tiled.data.numpy().reshape(-1)
    for index in [*range(0, len(octets), 7), -1]:
        octets[index] ^= 1 << index % 8
        assert not is_tiling(tiled, stored), index
        octets[index] ^= 1 << index % 8


@pytest.mark.parametrize("tiny", [tiny_llama, tiny_gemma4])
def test_a_second_load_tiles_nothing_and_writes_nothing(folder, tiny, monkeypatch):
    path, ids, tile = tiny().gguf("Q8_0"), torch.arange(5, 25)[None], ops.tile
    first = load_model(path, "cpu")
    monkeypatch.setattr(ops, "tile", lambda w: tile(w) if w.shape[0] % 16 else pytest.fail("tiled"))
    monkeypatch.setattr(startup_cache.Entry, "write", lambda *_: pytest.fail("written"))
    second = load_model(path, "cpu")
    assert same(first.state_dict(), second.state_dict())
    assert torch.equal(first(ids), second(ids))


def test_a_small_model_is_not_kept(folder, path, monkeypatch):
    monkeypatch.setattr(tile_cache, "MIN_BYTES", path.stat().st_size)
    load_model(path, "cpu")
    assert not folder.exists()


def test_a_model_too_large_to_keep_evicts_nothing(folder, path, monkeypatch):
    monkeypatch.setattr(tile_cache, "HUGE_PAGE", 100)
    monkeypatch.setattr(tile_cache, "_has_huge_pages", lambda: True)
    monkeypatch.setenv(startup_cache.LIMIT_VARIABLE, "1e-6")
    other = startup_cache.Entry("tiles", b"another model")
    other.write([memoryview(bytes(900))])
    load_model(path, "cpu")
    assert [each.name for each in folder.glob("*.tiles")] == [other.name]


@pytest.mark.parametrize("are_small", [False, True])
def test_tiles_are_kept_only_on_pages_as_large_as_new_memory_has(
    folder, path, monkeypatch, are_small
):
    monkeypatch.setattr(tile_cache, "HUGE_PAGE", 1)
    monkeypatch.setattr(tile_cache, "_has_huge_pages", lambda: True)
    monkeypatch.setattr(tile_cache, "_has_small_pages", lambda _: are_small)
    load_model(path, "cpu")
    assert (startup_cache.size_used() < 100) == are_small
    monkeypatch.setattr(tile_cache, "_has_small_pages", lambda _: True)
    monkeypatch.setattr(
        tile_cache.TileCache, "_mapped", lambda self, _: self._map and pytest.fail()
    )
    monkeypatch.setattr(startup_cache.Entry, "write", lambda *_: pytest.fail("written again"))
    load_model(path, "cpu")


def test_small_pages_are_recognized(tmp_path):
    with (tmp_path / "file").open("w+b", buffering=0) as file:
        file.writelines([bytes(1 << 16)] * 80)  # small writes get small pages
        assert tile_cache._has_small_pages(mmap.mmap(file.fileno(), 0))


def test_an_edit_reaches_neither_the_cache_nor_another_model(folder, path):
    truth = weights_of(path)
    [entry] = folder.glob("*.tiles")
    stored, edited, other = entry.read_bytes(), load_model(path, "cpu"), load_model(path, "cpu")
    for parameter in edited.parameters():
        parameter.data.zero_()
    assert same(other.state_dict(), truth) and entry.read_bytes() == stored


def test_a_file_rewritten_with_its_size_and_time_is_not_served_stale(folder, path, monkeypatch):
    before, status = weights_of(path), path.stat()
    old = GGUFFile(path).tensors["blk.1.ffn_up.weight"].data.numpy().tobytes()
    gc.collect(1)
    with path.open("r+b") as file:
        file.seek(file.read().index(old) + len(old) - 1)
        file.write(bytes([old[-1] ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    after = weights_of(path)
    monkeypatch.setenv(startup_cache.LIMIT_VARIABLE, "0")
    assert same(after, weights_of(path)) and not same(after, before)


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-100],
        lambda b: b[::-1],
        lambda b: b[:999] + bytes([b[999] ^ 4]) + b[1000:],
    ],
)
def test_damage_is_noticed_and_repaired(folder, path, damage):
    truth = weights_of(path)
    [entry] = folder.glob("*.tiles")
    stored = entry.read_bytes()
    entry.write_bytes(damage(stored))
    assert same(weights_of(path), truth) and same(weights_of(path), truth)
    assert entry.read_bytes() == stored


def test_a_model_outlives_its_entry(folder, path):
    truth, model = weights_of(path), load_model(path, "cpu")
    startup_cache.Entry("tiles", os.fsencode(path.resolve())).write([memoryview(b"other")])
    shutil.rmtree(folder, ignore_errors=True)
    assert same(model.state_dict(), truth)
