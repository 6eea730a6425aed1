import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType
from hypothesis import given
from hypothesis import strategies as st

from ailia_loaders.convert import TensorSource, write_gguf
from ailia_loaders.errors import FileAccessError, InvalidInputError
from ailia_loaders.gguf.file import GGUFFile
from support.tiny import tiny_gemma4

METADATA = {"general.architecture": "test"}


@given(shapes=st.lists(st.lists(st.integers(1, 5), min_size=1, max_size=4), min_size=1, max_size=4))
def test_gguf_reads_back_any_shapes(shapes, tmp_path):
    values = {f"t{i}": torch.rand(shape) for i, shape in enumerate(shapes)}
    tensors = {name: TensorSource.of(tensor) for name, tensor in values.items()}
    write_gguf(tmp_path / "out.gguf", METADATA, tensors, dict.fromkeys(values, Type.F32))
    stored = {t.name: t.data.tolist() for t in gguf.GGUFReader(tmp_path / "out.gguf").tensors}
    assert stored == {name: tensor.tolist() for name, tensor in values.items()}


def test_metadata_gets_the_types_that_llama_cpp_wants(tmp_path):
    cases = {
        "count": (3, ["UINT32"]),
        "negative": (-3, ["INT32"]),
        "large": (2**40, ["UINT64"]),
        "flag": (True, ["BOOL"]),
        "scale": (0.5, ["FLOAT32"]),
        "widths": ([1, 2], ["ARRAY", "INT32"]),
        "chosen": (GGUFValue(3, GGUFValueType.UINT16), ["UINT16"]),
    }
    metadata = METADATA | {key: value for key, (value, _) in cases.items()}
    write_gguf(tmp_path / "out.gguf", metadata, {}, {})
    fields = gguf.GGUFReader(tmp_path / "out.gguf").fields
    for key, (_, types) in cases.items():
        assert [type.name for type in fields[key].types] == types


def test_packed_tensors_are_copied_unchanged(tmp_path):
    source = GGUFFile(tiny_gemma4().gguf("Q4_K_M"))
    tensors = {name: TensorSource.packed(t.data, t.shape) for name, t in source.tensors.items()}
    types = {name: tensor.type for name, tensor in source.tensors.items()}
    write_gguf(tmp_path / "copy.gguf", source.metadata, tensors, types, inputs=[source.path])
    copy = GGUFFile(tmp_path / "copy.gguf")
    assert copy.metadata == source.metadata
    assert all(torch.equal(t.data, copy.tensors[name].data) for name, t in source.tensors.items())


def test_an_interrupted_run_keeps_the_old_file_and_leaves_no_other(tmp_path):
    def pieces():
        yield torch.ones(1, 32)
        raise KeyboardInterrupt

    path = tmp_path / "out.gguf"
    path.write_bytes(b"earlier")
    with pytest.raises(KeyboardInterrupt):
        write_gguf(path, METADATA, {"t": TensorSource((2, 32), pieces)}, {"t": Type.Q8_0})
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"earlier"


def test_a_tensor_must_fill_its_type_and_shape(tmp_path):
    short = TensorSource.packed(torch.zeros(10, dtype=torch.uint8), (1, 32))
    with pytest.raises(InvalidInputError, match=r"gave 10 bytes.*takes 34"):
        write_gguf(tmp_path / "out.gguf", METADATA, {"t": short}, {"t": Type.Q8_0})
    with pytest.raises(InvalidInputError, match="32 columns"):
        write_gguf(tmp_path / "out.gguf", METADATA, {"t": short}, {"t": Type.Q4_K})
    assert not list(tmp_path.iterdir())


def test_an_unusable_output_is_named(tmp_path):
    with pytest.raises(InvalidInputError, match="is a folder"):
        write_gguf(tmp_path, METADATA, {}, {})
    (tmp_path / "file").touch()
    with pytest.raises(FileAccessError, match=r"cannot write .*out\.gguf"):
        write_gguf(tmp_path / "file" / "out.gguf", METADATA, {}, {})
