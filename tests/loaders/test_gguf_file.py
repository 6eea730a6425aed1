import gc
import os
import struct

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType, GGUFValueType
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_loaders.errors import BrokenFileError, FileAccessError, UnsupportedError
from ailia_loaders.gguf.file import GGUFFile

VALUES = {
    **{GGUFValueType[f"UINT{bits}"]: st.integers(0, 2**bits - 1) for bits in (8, 16, 32, 64)},
    **{
        GGUFValueType[f"INT{bits}"]: st.integers(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
        for bits in (8, 16, 32, 64)
    },
    GGUFValueType.FLOAT32: st.floats(width=32, allow_nan=False),
    GGUFValueType.FLOAT64: st.floats(allow_nan=False),
    GGUFValueType.BOOL: st.booleans(),
    GGUFValueType.STRING: st.text(),
}
TYPED_VALUES = st.sampled_from(list(VALUES)).flatmap(
    lambda kind: st.tuples(st.just(kind), VALUES[kind] | st.lists(VALUES[kind], min_size=1))
)
TENSORS = st.tuples(
    st.sampled_from(list(gguf.GGML_QUANT_SIZES)),
    st.lists(st.integers(1, 3), min_size=1, max_size=4),
)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_sample(path, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_array("words", ["a", "わん", ""])
    writer.add_array("nested", [[1, 2], [3]])
    for index in range(3):
        writer.add_tensor(f"t{index}", np.full((2, 4), index, np.float32))
    finish(writer)
    return path


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def raw_file(path, keys=(), tensors=(), data=b"", version=3):
    """Writes what the gguf package would refuse to."""
    header = b"GGUF" + struct.pack("<IQQ", version, len(tensors), len(keys)) + b"".join(keys)
    for name, shape, kind, offset in tensors:
        header += string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
    path.write_bytes(header + bytes(-len(header) % 32) + data)
    return path


@pytest.fixture(scope="module")
def sample_bytes(tmp_path_factory):
    return write_sample(tmp_path_factory.mktemp("sample") / "a.gguf").read_bytes()


@given(st.lists(TYPED_VALUES, max_size=6), st.lists(TENSORS, max_size=4), st.sampled_from([8, 256]))
def test_reads_what_the_gguf_package_writes(tmp_path, values, tensors, alignment):
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(alignment)
    for index, (kind, value) in enumerate(values):
        types = (GGUFValueType.ARRAY, kind) if isinstance(value, list) else (kind,)
        writer.add_key_value(f"キー{index}", value, *types)
    expected = []
    for index, (kind, (*rows, blocks)) in enumerate(tensors):
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        data = np.random.default_rng(index).integers(0, 256, (*rows, blocks * block_bytes), "u1")
        writer.add_tensor(f"t{index}", data, raw_dtype=kind)
        expected.append((f"t{index}", (*rows, blocks * block_size), kind, data.tobytes()))
    finish(writer)

    file = GGUFFile(tmp_path / "a.gguf")
    for index, (_, value) in enumerate(values):
        assert repr(file.require(f"キー{index}")) == repr(value)
    assert expected == [
        (t.name, t.shape, t.type, t.data.numpy().tobytes()) for t in file.tensors.values()
    ]


def test_version_2_nested_arrays_and_an_unusual_path(tmp_path, sample_bytes):
    path = tmp_path / "私の model.GGUF"
    path.write_bytes(sample_bytes[:4] + struct.pack("<I", 2) + sample_bytes[8:])
    file = GGUFFile(str(path))
    assert file.metadata["nested"] == [[1, 2], [3]]
    with pytest.raises(BrokenFileError, match="'absent' is missing"):
        file.require("absent")


def test_every_truncation_is_named(tmp_path, sample_bytes):
    for length in range(len(sample_bytes)):
        (tmp_path / "a.gguf").write_bytes(sample_bytes[:length])
        with pytest.raises(BrokenFileError, match="cut off"):
            GGUFFile(tmp_path / "a.gguf")


@settings(max_examples=500)
@given(st.data())
def test_damage_gives_only_our_errors(tmp_path, sample_bytes, data):
    damaged = bytearray(sample_bytes)
    patches = st.binary(min_size=1, max_size=8) | st.sampled_from([b"\xff" * 8, b"\0", b"\x09"])
    for start, patch in data.draw(st.lists(st.tuples(st.integers(0, 340), patches), max_size=3)):
        damaged[start : start + len(patch)] = patch
    (tmp_path / "a.gguf").write_bytes(damaged)
    try:
        file = GGUFFile(tmp_path / "a.gguf")
    except (BrokenFileError, UnsupportedError) as error:
        assert "a.gguf" in str(error) and "\n" not in str(error)
    else:
        assert all(len(t.data) == t.n_bytes < len(damaged) for t in file.tensors.values())


@pytest.mark.parametrize(
    ("name", "content", "error", "cause"),
    [
        ("a.gguf", b"", BrokenFileError, "empty"),
        ("a.gguf", b"\xef\xbb\xbf\n<!DOCTYPE HTML><title>404", BrokenFileError, "HTML page"),
        ("a.gguf", b"version https://git-lfs.github.com/spec/v1\n", BrokenFileError, "Git LFS"),
        ("a.gguf", struct.pack("<Q", 2) + b"{}", BrokenFileError, "safetensors"),
        ("a.gguf", b"tjgg\3\0\0\0", BrokenFileError, "GGML"),
        ("a.gguf", bytes(4096), BrokenFileError, "zeros"),
        ("a.gguf", b"Entry not found", BrokenFileError, "Entry not found"),
        ("a.gguf", b"GGUF\1\0\0\0", UnsupportedError, "version 1"),
        ("a.QNN", b"\0\0\0\2", UnsupportedError, "QNN"),
    ],
)
def test_other_kinds_of_file_are_named(tmp_path, name, content, error, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(error, match=f"{name}: .*{cause}"):
        GGUFFile(tmp_path / name)


def test_big_endian_is_named(tmp_path):
    with pytest.raises(UnsupportedError, match="big-endian"):
        GGUFFile(write_sample(tmp_path / "a.gguf", endianess=gguf.GGUFEndian.BIG))


def test_paths_that_are_no_file(tmp_path):
    causes = {"": "a directory", "absent": "No such file|cannot find|not found", "a\0": "null"}
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "fifo")
        causes["fifo"] = "a pipe"
    for name, cause in causes.items():
        with pytest.raises(FileAccessError, match=cause):
            GGUFFile(tmp_path / name)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ([string("k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000], [], "nests"),
        ([string("k") + struct.pack("<IIQ", 9, 8, 2**60)], [], "'k' runs past"),
        ([string("k") + struct.pack("<II", 13, 0)], [], "unknown type 13"),
        ([string("k") + struct.pack("<II", 4, 0)] * 2, [], "twice"),
        ([string("general.alignment") + struct.pack("<II", 4, 0)], [], "power of two"),
        ([], [("t", [8], 0, 0), ("t", [8], 0, 32)], "twice"),
        ([], [("t", [16], 0, 0), ("u", [8], 0, 32)], "overlaps"),
        ([], [("t", [8], 0, 4)], "multiple of 32"),
        ([], [("t", [8], GGMLQuantizationType.Q4_K, 0)], "blocks of 256"),
        ([], [("t", [2**62, 2**62], 0, 0)], "ends at byte"),
        ([], [("t", [2**64 - 1, 0], 0, 0)], "impossible shape"),
        ([], [("t", [1] * 5, 0, 0)], "5 dimensions"),
    ],
)
def test_inconsistent_headers(tmp_path, keys, tensors, cause):
    with pytest.raises(BrokenFileError, match=cause):
        GGUFFile(raw_file(tmp_path / "a.gguf", keys, tensors, bytes(64)))


def test_a_huge_count_is_refused_even_if_it_fits_the_file(tmp_path):
    path = raw_file(tmp_path / "a.gguf", [string("k") + struct.pack("<IIQ", 9, 0, 10**8)])
    os.truncate(path, 2 * 10**8)
    with pytest.raises(BrokenFileError, match="limit"):
        GGUFFile(path)


def test_split_files_load_from_any_part_and_name_a_missing_one(tmp_path):
    write_sample(tmp_path / "m.gguf", split_max_tensors=1)
    parts = sorted(tmp_path.iterdir())
    for part in parts:
        file = GGUFFile(part)
        assert (file.path, file.metadata["words"]) == (parts[0], ["a", "わん", ""])
        assert [t.data.numpy().view("f4")[0] for t in file.tensors.values()] == [0, 1, 2]
    del file  # Windows renames no open file
    renamed = parts[1].rename(tmp_path / "renamed.gguf")
    with pytest.raises(FileAccessError, match=r"m-00002-of-00003\.gguf: part 2 of 3"):
        GGUFFile(parts[0])
    with pytest.raises(BrokenFileError, match="must end in -00002-of-00003"):
        GGUFFile(renamed)
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(BrokenFileError, match="not part 2 of 3"):
        GGUFFile(parts[0])


def test_tensors_outlive_the_file_object_and_never_write_to_disk(tmp_path):
    tensors = [("a", [5000], 0, 0), ("b", [5000], 0, 20000)]
    path = raw_file(tmp_path / "a.gguf", [], tensors, b"\7" * 40000)
    before = path.read_bytes()
    file = GGUFFile(path)
    a, b = file.tensors["a"].data, file.tensors["b"].data
    b.fill_(1)
    file.release("a")
    del file
    gc.collect()
    assert a.eq(7).all() and b.eq(1).all()
    assert path.read_bytes() == before


AWKWARD = (
    st.sampled_from([b"", b"\0", b"a\0", b"\1" + bytes(7), b"\xe2\x96", b"x" * 256]) | st.binary()
)


@given(st.dictionaries(st.integers(0, 2999), AWKWARD, max_size=5), st.integers(500, 3000))
def test_a_long_list_of_strings_reads_as_a_short_one(tmp_path, awkward, count):
    texts = [awkward.get(i, f"▁{i}😀".encode()[: i % 11 + 1]) for i in range(count)]
    array = struct.pack("<IIQ", GGUFValueType.ARRAY, GGUFValueType.STRING, count)
    array += b"".join(struct.pack("<Q", len(text)) + text for text in texts)
    keys = [string(key) + array for key in ("first", "second")]
    path = raw_file(tmp_path / f"{len([*tmp_path.iterdir()])}.gguf", keys)
    truth = [text.decode("utf-8", "replace") for text in texts]
    assert GGUFFile(path).metadata == {"first": truth, "second": truth}
    (cut := path.with_suffix(".cut")).write_bytes(path.read_bytes()[:-40])
    with pytest.raises(BrokenFileError, match="cut off"):
        GGUFFile(cut)
