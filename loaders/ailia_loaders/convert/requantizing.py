"""A GGUF file to another with different types, and types chosen by a tensor's name."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValue, GGUFValueType

from ailia_kernels import Packed, reference
from ailia_kernels.formats.quantize import QUANTIZERS
from ailia_loaders.convert.file_types import FILE_TYPES, Shapes, check_type, choose_types
from ailia_loaders.convert.imatrix import ImportanceMatrix, read_imatrix
from ailia_loaders.convert.writer import Plan, TensorSource, write_gguf
from ailia_loaders.errors import InvalidInputError, UnsupportedError
from ailia_loaders.gguf.file import GGUFFile

__all__ = [
    "KEEP",
    "TensorTypes",
    "override_types",
    "plan_requantizing",
    "requantize",
    "stored_tensor",
    "typed_metadata",
]

TensorTypes = Mapping[str, str]  # from a regular expression for names to a type's name

KEEP = "COPY"  # in place of a file type: each tensor keeps its own
_COPIED_AT_ONCE = 32 << 20
_WRITABLE = {type.name: type for type in QUANTIZERS}


def requantize(
    source: str | os.PathLike[str] | GGUFFile,
    output: str | os.PathLike[str],
    type: str = "Q4_K_M",
    tensor_types: TensorTypes | None = None,
    imatrix: str | os.PathLike[str] | ImportanceMatrix | None = None,
) -> None:
    """Writes a GGUF's tensors in new types. One whose type does not change keeps its bytes.

    `source` is the GGUF. The other arguments are as for `convert`.
    """
    file = source if isinstance(source, GGUFFile) else GGUFFile(source)
    plan = plan_requantizing(file, type, tensor_types, weighted=imatrix is not None)
    write_gguf(output, *(plan if imatrix is None else read_imatrix(imatrix).apply(plan)))


def plan_requantizing(
    file: GGUFFile, type: str, tensor_types: TensorTypes | None, weighted: bool
) -> Plan:
    """What `requantize` writes. `weighted` is as for `choose_types`."""
    file.require("general.architecture")
    if empty := [name for name, t in file.tensors.items() if not t.shape or not t.n_bytes]:
        raise UnsupportedError(f"{file.path}: the tensor {empty[0]} has no rows to write")
    metadata = typed_metadata(file)
    shapes = {name: tensor.shape for name, tensor in file.tensors.items()}
    types = {name: tensor.type for name, tensor in file.tensors.items()}
    if type.upper() != KEEP:
        file_type = check_type(type)
        mix = choose_types(shapes, file_type, weighted)
        types |= {name: mix[name] for name in _matrices(shapes)}
        metadata["general.file_type"] = int(file_type.code)
    types |= override_types(shapes, tensor_types)
    metadata["general.quantization_version"] = gguf.GGML_QUANT_VERSION
    tensors = {name: stored_tensor(file, name, types[name]) for name in shapes}
    return Plan(metadata, tensors, types, list(file.paths))


def override_types(shapes: Shapes, tensor_types: TensorTypes | None) -> dict[str, Type]:
    """The type of each matrix in whose name a pattern is found. The first such pattern counts."""
    matrices, chosen = _matrices(shapes), dict[str, Type]()
    for pattern, type in (tensor_types or {}).items():
        if type.upper() not in _WRITABLE:
            raise InvalidInputError(
                f"{type!r} is not a type for a tensor; choose one of {', '.join(_WRITABLE)}"
            )
        try:
            matches = re.compile(pattern.lstrip("*")).search  # so that shell-style patterns work
        except re.error as error:
            raise InvalidInputError(f"'{pattern}' is not a regular expression: {error}") from None
        found = [name for name in matrices if matches(name) and name not in chosen]
        if not found:
            if any(map(matches, chosen)):
                cause = "only tensors that an earlier pattern took; put the narrower one first"
            elif any(map(matches, shapes)):
                cause = "only tensors that are never quantized, such as norms"
            else:
                cause = f"no tensor; their names are like {', '.join([*matrices, *shapes][:3])}"
            raise InvalidInputError(f"the pattern '{pattern}' matches {cause}")
        chosen |= dict.fromkeys(found, _WRITABLE[type.upper()])
    return chosen


def typed_metadata(file: GGUFFile) -> dict[str, Any]:
    """For `write_gguf`, in the file's own value types: llama.cpp refuses a key in another."""
    metadata = {
        key: GGUFValue(value, *map(GGUFValueType, file.value_types[key]))
        for key, value in file.metadata.items()
        if value != [] and not key.startswith("split.")
    }
    return metadata | {"general.architecture": file.require("general.architecture")}


def stored_tensor(file: GGUFFile, name: str, type: Type) -> TensorSource:
    """A file's tensor, to be written as `type`. Its pages are given back as they are read."""
    stored = file.tensors[name]
    readable = stored.type in reference.FLOAT_TYPES or hasattr(gguf.quants, stored.type.name)
    if type != stored.type and not readable:
        raise UnsupportedError(f"{name} has the type {stored.type.name}, which cannot be read")

    def pieces() -> Iterator[torch.Tensor]:
        if type == stored.type:
            parts = iter(stored.data.split(_COPIED_AT_ONCE))
        else:
            rows = math.prod(stored.shape[:-1])
            packed = Packed(stored.data.view(rows, -1), stored.type, (rows, stored.shape[-1]))
            parts = (reference.lookup(packed, ids) for ids in reference.row_slices(packed))
        for part in parts:
            yield part
            file.release(name)

    return TensorSource(stored.shape, pieces, type if type == stored.type else None)


def _matrices(shapes: Shapes) -> list[str]:
    """The tensors that a file type may change: not norms, biases or convolutions."""
    halved = choose_types(shapes, FILE_TYPES["F16"])
    return [name for name, type in halved.items() if type != Type.F32]
