import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

from ailia_loaders import startup_cache
from ailia_loaders.errors import InvalidInputError
from ailia_loaders.startup_cache import LIMIT_VARIABLE, Entry, cached_bytes, size_used
from ailia_loaders.tokenizer import Tokenizer, merging
from ailia_py.cli import execute


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("AILIA_PY_CACHE", str(tmp_path))
    monkeypatch.setenv(LIMIT_VARIABLE, "1e-6")  # 1,000 bytes
    monkeypatch.setattr(startup_cache, "_LEFT_FREE", 0)
    return tmp_path / "startup"


def put(key, size):
    Entry("test", key).write([memoryview(key * size)])


def held(*keys):
    return [key for key in keys if Entry("test", key).map() is not None]


def test_the_least_recently_used_goes_first_and_other_files_stay(folder):
    for age, key in enumerate([b"a", b"b", b"c"]):
        put(key, 300)
        os.utime(folder / Entry("test", key).name, (age, age))
    (folder / "notes.txt").write_bytes(bytes(5000))
    assert held(b"a")
    put(b"d", 300)
    put(b"e", 1001)
    assert held(b"a", b"b", b"c", b"d", b"e") == [b"a", b"c", b"d"]
    assert size_used() == 900 and (folder / "notes.txt").exists()


def test_parts_are_joined_across_pages(monkeypatch):
    monkeypatch.setattr(startup_cache, "HUGE_PAGE", 4)
    Entry("test", b"a").write([memoryview(part) for part in (b"abc", b"", b"defghijkl", b"m")])
    assert Entry("test", b"a").map()[:] == b"abcdefghijklm"


def test_room_is_left_on_the_disk(monkeypatch):
    monkeypatch.setattr(startup_cache, "_LEFT_FREE", 5000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=5500 - size_used()))
    put(b"a", 300)
    put(b"b", 501)
    assert held(b"a", b"b") == [b"a"]
    put(b"c", 400)
    assert held(b"a", b"c") == [b"c"]


def test_a_failed_write_leaves_nothing(folder, monkeypatch):
    def full(parts):
        yield b"half"
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(startup_cache, "_whole_pages", full)
    assert cached_bytes("test", b"a", lambda: b"made") == b"made"
    assert size_used() == 0


def test_a_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_bytes(b"a file")
    assert cached_bytes("test", b"a", lambda: b"made") == b"made"


def test_one_writes_at_a_time_and_clears_what_a_killed_one_left(folder):
    folder.mkdir()
    (folder / "partial").write_bytes(bytes(800))
    with FileLock(folder / "lock"):
        put(b"a", 10)
    assert size_used() == 800
    put(b"a", 10)
    assert size_used() == 10


def test_an_entry_that_cannot_be_replaced_yet_is_replaced_later(monkeypatch):
    def in_use(path, target=None, *, replace=Path.replace):
        if (target or path).suffix == ".test":
            raise PermissionError
        return replace(path, target) if target else os.remove(path)  # noqa: PTH107

    put(b"a", 10)
    with monkeypatch.context() as windows:
        windows.setattr(Path, "unlink", in_use)
        windows.setattr(Path, "replace", in_use)
        put(b"a", 20)
        assert len(Entry("test", b"a").map()) == 10
    assert len(Entry("test", b"a").map()) == size_used() == 20


def test_racing_writers_get_their_own_bytes_within_the_limit():
    keys = [bytes([index % 5]) for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        got = pool.map(lambda key: cached_bytes("test", key, lambda: key * 300), keys)
    assert list(got) == [key * 300 for key in keys]
    assert size_used() <= 1000


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:-1] + b"?", lambda b: bytes(len(b))]
)
def test_damaged_bytes_are_made_again(folder, damage):
    cached_bytes("test", b"a", lambda: b"first")
    [path] = folder.glob("*.test")
    assert cached_bytes("test", b"a", pytest.fail) == b"first"
    path.write_bytes(damage(path.read_bytes()))
    assert cached_bytes("test", b"a", lambda: b"second") == b"second"
    assert cached_bytes("test", b"a", pytest.fail) == b"second"


def test_a_limit_of_zero_turns_it_off(monkeypatch):
    put(b"a", 10)
    monkeypatch.setenv(LIMIT_VARIABLE, "0")
    put(b"b", 10)
    assert not held(b"a") and size_used() == 10


@pytest.mark.parametrize("text", ["much", "-1", "nan", "inf"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv(LIMIT_VARIABLE, text)
    with pytest.raises(InvalidInputError, match=LIMIT_VARIABLE):
        put(b"a", 10)


def test_list_shows_its_size(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    put(b"a", 300)
    assert execute(["list"]) == 0
    assert "The start-up cache takes 300 " in capsys.readouterr().err


def test_merges_are_found_by_their_content(folder, monkeypatch):
    def encode(tokens, merges):
        metadata = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens, "merges": merges}
        return Tokenizer({f"tokenizer.ggml.{k}": v for k, v in metadata.items()}).encode("abc")

    cases = [
        (["a", "b", "c", "ab", "bc"], ["a b", "b c"], [3, 2]),
        (["a", "b", "c", "ab", "bc"], ["b c", "a b"], [0, 4]),
        (["a", "b", "c", "bc", "ab"], ["a b", "b c"], [4, 2]),
    ]
    assert encode(*cases[0][:2]) == [3, 2] and not folder.exists()  # too small to keep
    monkeypatch.setattr(merging, "_CACHED_MERGES", 1)
    for _ in ("made", "read"):
        assert [encode(tokens, merges) for tokens, merges, _ in cases] == [c[2] for c in cases]
        monkeypatch.setattr(merging, "_index_merges", pytest.fail)
