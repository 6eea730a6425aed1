"""A file that is written to while it is open gives an error, not other answers or SIGBUS."""

import copy
import os
import shutil

import pytest
import torch

from ailia_py import Engine, load_model, load_projector
from ailia_py.errors import BrokenFileError
from support.tiny import tiny_gemma4, tiny_llama

IDS = torch.arange(5, 25)[None]
CHANGED = "overwritten or truncated while it was open.*renaming"


def own_copy(source, folder):
    return shutil.copy2(source, folder / "own.gguf")  # with the older time of its source


def truncate(path):
    os.truncate(path, 1000)


def overwrite(path):
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))


@pytest.mark.parametrize("change", [truncate, overwrite])
def test_a_mapped_table_is_not_read_after_a_change(change, tmp_path):
    model = load_model(path := own_copy(tiny_gemma4().gguf("Q8_0"), tmp_path), "cpu")
    before, kept, engine = model(IDS), copy.deepcopy(model), Engine(model, threads=1)
    reply = engine.submit(engine.chat.raw_prompt("Hi"), max_tokens=50, stop_ids=())
    tokens = engine.stream(reply)
    for _ in range(3):  # from here on, steps are replayed
        next(tokens)
    change(path)
    for use in (
        lambda: list(tokens),
        lambda: model(IDS),
        model.state_dict,
        lambda: copy.deepcopy(model),
    ):
        with pytest.raises(BrokenFileError, match=CHANGED):
            use()
    assert torch.equal(kept(IDS), before)


@pytest.mark.parametrize("change", [truncate, overwrite])
def test_a_tower_is_not_loaded_after_a_change(change, tmp_path):
    projector = load_projector(path := own_copy(tiny_gemma4().mmproj(), tmp_path), "cpu")
    change(path)
    with pytest.raises(BrokenFileError, match=CHANGED):
        projector.load_towers()


def test_a_file_may_be_replaced_by_renaming(tmp_path):
    model = load_model(path := own_copy(tiny_gemma4().gguf("Q8_0"), tmp_path), "cpu")
    before = model(IDS)
    (tmp_path / "new").write_bytes(b"another model")
    (tmp_path / "new").replace(path)
    assert torch.equal(model(IDS), before)


def test_a_model_that_maps_nothing_outlives_its_file(tmp_path):
    model = load_model(path := own_copy(tiny_llama().gguf("Q8_0"), tmp_path), "cpu")
    before = model(IDS)
    truncate(path)
    assert torch.equal(model(IDS), before)


def test_a_download_that_stopped_in_a_file_of_full_size_is_reported(tmp_path):
    data = tiny_llama().gguf().read_bytes()
    (path := tmp_path / "half.gguf").write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.warns(RuntimeWarning, match="all zero.*cut off"):
        load_model(path, "cpu")
