import struct
from dataclasses import replace

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given
from hypothesis import strategies as st

from ailia_kernels.formats.quantize import quantize
from ailia_loaders.convert import TensorSource, read_imatrix, requantize, write_gguf
from ailia_loaders.convert.imatrix import ImportanceMatrix, SquaredInputs
from ailia_loaders.convert.writer import Plan
from ailia_loaders.errors import BrokenFileError, FileAccessError, InvalidInputError
from ailia_loaders.gguf.file import GGUFFile

UP, EXPERTS = "blk.0.ffn_up.weight", "blk.0.ffn_down_exps.weight"
SHAPES = {UP: (8, 256), EXPERTS: (3, 5, 256)}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


MATRIX = ImportanceMatrix(
    {
        UP: SquaredInputs(noise(1, 256).exp(), torch.tensor([64.0])),
        EXPERTS: SquaredInputs(noise(3, 256).exp(), torch.tensor([8.0, 0.0, 32.0])),
    },
    ("wiki.txt",),
    2,
    32,
)


def as_dat(matrix, trailer=True):
    data = struct.pack("<i", len(matrix.entries))
    for name in matrix.entries:
        values = (2 * matrix.importance(name, SHAPES[name])).flatten().tolist()
        layout = f"<i{len(name)}sii{len(values)}f"
        data += struct.pack(layout, len(name), name.encode(), 2, len(values), *values)
    return data + struct.pack("<ii8s", 2, 8, b"wiki.txt") * trailer


@pytest.fixture
def model(tmp_path):
    tensors = {name: TensorSource.of(noise(*shape)) for name, shape in SHAPES.items()}
    path = tmp_path / "model.gguf"
    write_gguf(path, {"general.architecture": "llama"}, tensors, dict.fromkeys(SHAPES, Type.F32))
    return path


def test_the_file_has_llama_cpps_keys_and_tensors(tmp_path):
    MATRIX.save(tmp_path / "m.gguf")
    reader = gguf.GGUFReader(tmp_path / "m.gguf")
    keys = "general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"
    assert [reader.fields[key].contents() for key in keys] == ["imatrix", ["wiki.txt"], 2, 32]
    shapes = {tensor.name: tensor.shape.tolist() for tensor in reader.tensors}
    assert (shapes[f"{EXPERTS}.in_sum2"], shapes[f"{EXPERTS}.counts"]) == ([256, 3], [1, 3])


@pytest.mark.parametrize("form", ["gguf", "dat", "oldest dat"])
def test_every_form_gives_each_expert_its_own_importance(form, model, tmp_path):
    path = tmp_path / "imatrix"
    MATRIX.save(path) if form == "gguf" else path.write_bytes(as_dat(MATRIX, form == "dat"))
    requantize(model, tmp_path / "q.gguf", "Q3_K_S", imatrix=path)
    file, (sums, counts) = GGUFFile(tmp_path / "q.gguf"), MATRIX.entries[EXPERTS]
    weights = sums[0] / counts[0], torch.ones(256), sums[2] / counts[2]
    each = zip(noise(*SHAPES[EXPERTS]), weights, strict=True)
    expected = torch.cat([quantize(rows, Type.Q3_K, importance) for rows, importance in each])
    assert torch.equal(file.tensors[EXPERTS].data, expected.flatten())
    assert not torch.equal(expected[:5], quantize(noise(*SHAPES[EXPERTS])[0], Type.Q3_K))
    assert file.metadata["quantize.imatrix.entries_count"] == 2
    dataset = file.metadata.get("quantize.imatrix.dataset")
    assert dataset == (None if form == "oldest dat" else "wiki.txt")


@pytest.mark.parametrize(
    ("name", "columns", "cause"),
    [(UP, 512, "512 values for blk.0.ffn_up"), ("blk.1.ffn_up.weight", 256, "model lacks")],
)
def test_one_for_another_model_is_refused(name, columns, cause, model, tmp_path):
    entries = {**MATRIX.entries, name: SquaredInputs(torch.ones(1, columns), torch.ones(1))}
    with pytest.raises(InvalidInputError, match=f"for another model.*{cause}"):
        requantize(model, tmp_path / "q.gguf", imatrix=ImportanceMatrix(entries))
    assert not (tmp_path / "q.gguf").exists()


def test_stacked_and_separate_matrices_serve_each_other():
    apart, stacked = (
        {f"blk.0.{role}.weight": MATRIX.entries[name] for role, name in roles.items()}
        for roles in (
            {"attn_q": UP, "attn_v": UP, "ffn_gate_exps": EXPERTS, "ffn_up_exps": EXPERTS},
            {"attn_qkv": UP, "ffn_gate_up_exps": EXPERTS},
        )
    )
    for held, entries in ((apart, stacked), (stacked, apart)):
        tensors = {
            name: TensorSource.of(torch.zeros(len(held[name].sums), 2, 256)) for name in held
        }
        plan = ImportanceMatrix(entries).apply(
            Plan({}, tensors, dict.fromkeys(held, Type.Q3_K), [])
        )
        for name, (sums, counts) in held.items():
            assert torch.equal(plan.tensors[name].importance[0], sums[0] / counts[0])


def test_what_it_does_not_serve_is_told(model, tmp_path):
    partial = replace(MATRIX, entries={UP: MATRIX.entries[UP]})
    with pytest.warns(RuntimeWarning, match=f"nothing for {EXPERTS}"):
        requantize(model, tmp_path / "q.gguf", imatrix=partial)
    with pytest.warns(RuntimeWarning, match="has no effect"):
        requantize(model, tmp_path / "q.gguf", "Q8_0", imatrix=MATRIX)


def test_other_files_are_refused_by_cause(model, tmp_path):
    path = tmp_path / "imatrix"
    with pytest.raises(FileAccessError, match="cannot read"):
        read_imatrix(path)
    with pytest.raises(BrokenFileError, match="not an importance matrix"):
        read_imatrix(model)
    for content in (b"", b"The calibration text itself.\n" * 9, as_dat(MATRIX)[:2000]):
        path.write_bytes(content)
        with pytest.raises(BrokenFileError, match="cut off, or is not"):
            read_imatrix(path)
    for value in (-1, float("nan"), float("inf")):
        ImportanceMatrix(
            {UP: SquaredInputs(torch.full((1, 4), value).float(), torch.ones(1))}
        ).save(path)
        with pytest.raises(BrokenFileError, match="negative or not finite"):
            read_imatrix(path)
    MATRIX.save(path)
    with pytest.raises(InvalidInputError, match="one of the input files"):
        requantize(model, path, imatrix=path)


@given(place=st.integers(0, 40), byte=st.integers(0, 255), length=st.integers(0, 5000))
def test_a_damaged_dat_is_read_or_refused(place, byte, length, tmp_path):
    data = bytearray(as_dat(MATRIX))
    data[place] = byte
    (tmp_path / "m.dat").write_bytes(data[: 5000 - length])
    try:
        entries = read_imatrix(tmp_path / "m.dat").entries
    except BrokenFileError as error:
        assert "m.dat" in str(error)
    else:
        assert all((sums >= 0).all() and counts.all() for sums, counts in entries.values())
