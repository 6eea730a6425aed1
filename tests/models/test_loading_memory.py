"""Loading holds a tensor's pages only while it copies them, with no help from `madvise`."""

import mmap
import pickle
import weakref

import pytest
import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_py import load_model
from support.tiny import tiny_gemma4, tiny_llama


@pytest.fixture
def maps(monkeypatch):
    """`alive()` is the bytes of files that are mapped for tensors, and `most` its highest value."""

    class Counted(mmap.mmap):
        made, most = [], 0

        def __init__(self, descriptor, length, *_, access=None, **__):
            if access == mmap.ACCESS_COPY:
                self.made.append(weakref.ref(self))
                Counted.most = max(self.most, self.alive())

        @classmethod
        def alive(cls):
            return sum(len(found) for each in cls.made if (found := each()) is not None)

    monkeypatch.setattr(mmap, "mmap", Counted)
    return Counted


def test_one_tensor_is_mapped_at_a_time(maps):
    path = tiny_llama().gguf("Q8_0")
    largest = max(info.n_bytes for info in GGUFFile(path).tensors.values())
    maps.most = 0
    model = load_model(path, "cpu")
    assert largest <= maps.most <= largest + mmap.ALLOCATIONGRANULARITY < path.stat().st_size
    assert model.blk and maps.alive() == 0


def test_a_table_that_stays_in_the_file_keeps_only_its_own_map(maps):
    path = tiny_gemma4().gguf("Q8_0")
    table = GGUFFile(path).tensors["per_layer_token_embd.weight"].n_bytes
    model = load_model(path, "cpu")
    assert model.blk and table <= maps.alive() < table + mmap.ALLOCATIONGRANULARITY


def test_a_window_has_the_tensors_bytes_and_any_edit_of_them():
    path = tiny_llama().gguf("Q8_0")
    plain = GGUFFile(path).tensors
    for name, info in GGUFFile(path).tensors.items():
        assert torch.equal(info.windowed().data, plain[name].data)
    assert torch.equal(pickle.loads(pickle.dumps(info)).data, plain[name].data)
    info.data.fill_(3)
    assert info.windowed().data.eq(3).all()


@pytest.mark.slow
def test_the_peak_is_the_same_without_madvise(smollm_large):
    from loading import measure

    usual, without = measure(smollm_large, True), measure(smollm_large, False)
    assert without.loaded < 1.15 * usual.loaded
    assert without.loaded - without.imported < 1.25 * smollm_large.stat().st_size / 2**20
