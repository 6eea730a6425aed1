"""Importance matrices, in llama.cpp's two formats: GGUF, and the older `.dat`."""

import math
import os
import re
import struct
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from ailia_kernels.formats.quantize_search import SCHEMES
from ailia_loaders.convert.file_types import EMBEDDINGS
from ailia_loaders.convert.writer import Plan, replacing
from ailia_loaders.errors import BrokenFileError, FileAccessError, InvalidInputError
from ailia_loaders.gguf.file import GGUFFile

__all__ = ["ImportanceMatrix", "SquaredInputs", "list_names", "read_imatrix"]

_SUMS, _COUNTS = ".in_sum2", ".counts"
_LONGEST_NAME = 4096
# Matrices that read one input, and that one file has stacked and another apart.
_SAME_INPUT = re.compile(r"attn_(q|k|v|qkv|qkv_gate)(?=\.)|ffn_(gate|up|gate_up)_exps(?=\.)")


class SquaredInputs(NamedTuple):
    """What one tensor was multiplied by. A stack of experts has a row for each."""

    sums: Tensor  # float32 [matrices, columns]: each column's input, squared and summed
    counts: Tensor  # float32 [matrices]: over how many tokens


@dataclass(frozen=True)
class ImportanceMatrix:
    """How large the inputs of each matrix's columns were, on some text.

    `entries` are by tensor name. `datasets` names the texts, of which `chunk_count` windows of
    `chunk_size` tokens were run; 0 is unknown. `path` is the file that it was read from.
    """

    entries: Mapping[str, SquaredInputs]
    datasets: tuple[str, ...] = ()
    chunk_count: int = 0
    chunk_size: int = 0
    path: Path | None = None

    def save(self, path: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> None:
        """Writes the GGUF form to `path`, whole or not at all. It may be none of `inputs`."""
        with (
            replacing(Path(path), inputs) as partial,
            closing(gguf.GGUFWriter(partial, "imatrix")) as writer,
        ):
            writer.add_type("imatrix")
            writer.add_array("imatrix.datasets", self.datasets or ("",))  # llama.cpp demands one
            writer.add_uint32("imatrix.chunk_count", self.chunk_count)
            writer.add_uint32("imatrix.chunk_size", self.chunk_size)
            for name, (sums, counts) in sorted(self.entries.items()):
                writer.add_tensor(name + _SUMS, sums.numpy())
                writer.add_tensor(name + _COUNTS, counts[:, None].numpy())
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()

    def importance(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """The mean squared inputs [matrices, columns] of the tensor `name`, which has this `shape`.

        An expert that no token reached gets ones.
        """
        sums, counts = self.entries[name]
        matrices, columns = math.prod(shape[:-2]), shape[-1]
        if sums.numel() != matrices * columns or len(counts) not in (1, matrices):
            raise InvalidInputError(
                f"{self._name} is for another model: it has {sums.numel():,} values for {name}, "
                f"which needs {matrices * columns:,}"
            )
        sums, counts = sums.view(matrices, columns), counts[:, None]
        return torch.where((counts > 0) & sums.any(1, keepdim=True), sums / counts, 1)

    def apply(self, plan: Plan) -> Plan:
        """`plan`, with an importance for each tensor that this has an entry for."""
        by_input = {_input(name): name for name in self.entries}
        served = {
            name: name if name in self.entries else by_input[_input(name)]
            for name in plan.tensors
            if _input(name) in by_input
        }
        read = set(map(_input, served))
        if strangers := [name for name in self.entries if _input(name) not in read]:
            problem = f"has entries for {list_names(strangers)}, which the model lacks"
            blocks = {_block(name) for name in plan.tensors}
            if len(strangers) == len(self.entries) or {*map(_block, strangers)} - blocks:
                raise InvalidInputError(f"{self._name} is for another model: it {problem}")
            warnings.warn(f"{self._name} {problem}", RuntimeWarning, 2)
        tensors = dict(plan.tensors)
        for name, entry in served.items():
            importance = self.importance(entry, tensors[name].shape)
            tensors[name] = replace(tensors[name], importance=importance)
        # llama-imatrix leaves the head out unless it is asked for, and a table has no inputs.
        expected = [name for name in plan.rounded() if name not in (*EMBEDDINGS, "output.weight")]
        if missing := [name for name in expected if name not in served]:
            problem = f"{self._name} has nothing for {list_names(missing)}"
            warnings.warn(f"{problem}; all columns count alike there", RuntimeWarning, 2)
        elif not served.keys() & plan.rounded():
            types = ", ".join(type.name for type in SCHEMES)
            problem = f"{self._name} has no effect: it serves only tensors that become {types}"
            warnings.warn(problem, RuntimeWarning, 2)
        inputs = [*plan.inputs, *filter(None, [self.path])]
        return plan._replace(metadata=self.noted_in(plan.metadata), tensors=tensors, inputs=inputs)

    def noted_in(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """A model's `metadata`, with the keys by which llama-quantize says that it used one."""
        prefix = "quantize.imatrix."
        notes = {
            "file": self.path and self.path.name,
            "dataset": self.datasets and self.datasets[0],
            "entries_count": len(self.entries),
            "chunks_count": self.chunk_count,
        }
        others = {key: value for key, value in metadata.items() if not key.startswith(prefix)}
        return others | {prefix + key: value for key, value in notes.items() if value}

    @property
    def _name(self) -> str:
        return self.path.name if self.path else "the importance matrix"


def read_imatrix(source: str | os.PathLike[str] | ImportanceMatrix) -> ImportanceMatrix:
    """The importance matrix in the file `source`, in either format, whatever its name."""
    if isinstance(source, ImportanceMatrix):
        return source
    path = Path(source)
    if path.exists() and not path.is_file():
        raise FileAccessError(f"{path} is a folder or a device, not an importance matrix")
    try:
        with path.open("rb") as file:
            matrix = _read_gguf(path) if file.read(4) == b"GGUF" else _read_dat(file, path)
    except FileAccessError:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from error
    for name, entry in matrix.entries.items():
        if not all(values.isfinite().all() and (values >= 0).all() for values in entry):
            raise BrokenFileError(f"{path}: {name:.100} has values that are negative or not finite")
    return matrix


def list_names(names: list[str]) -> str:
    """For a message: the first few, and how many follow."""
    shown = ", ".join(name[:100] for name in names[:3])
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3:,} more"


def _input(name: str) -> str:
    return _SAME_INPUT.sub(lambda match: "attn" if match[1] else "experts", name)


def _block(name: str) -> str | None:
    return name.split(".")[1] if name.startswith("blk.") else None


def _read_gguf(path: Path) -> ImportanceMatrix:
    file = GGUFFile(path)

    def floats(name: str) -> Tensor:
        tensor = file.tensors.get(name)
        if tensor is None or tensor.type != Type.F32 or not tensor.n_bytes:
            raise BrokenFileError(f"{path} lacks the F32 tensor {name:.100}")
        return tensor.data.view(torch.float32).clone()

    entries = {}
    for name in (name.rpartition(".")[0] for name in file.tensors if name.endswith(_SUMS)):
        sums, counts = floats(name + _SUMS), floats(name + _COUNTS)
        if len(sums) % len(counts):
            raise BrokenFileError(f"{path}: the sums and the counts of {name:.100} do not agree")
        entries[name] = SquaredInputs(sums.view(len(counts), -1), counts)
    if not entries:
        raise BrokenFileError(f"{path} is a GGUF file, but not an importance matrix")
    datasets = file.metadata.get("imatrix.datasets")
    datasets = tuple(map(str, datasets)) if isinstance(datasets, list) else ()
    chunks = (file.metadata.get(f"imatrix.chunk_{key}") for key in ("count", "size"))
    count, size = (each if type(each) is int and 0 < each < 2**32 else 0 for each in chunks)
    return ImportanceMatrix(entries, datasets, count, size, path)


def _read_dat(file: IO[bytes], path: Path) -> ImportanceMatrix:
    """An entry is a name, a count of windows, and the sum of their mean squares, experts in turn.

    After the entries, all but the oldest files have the count again and the text's name.
    """
    size = file.seek(0, os.SEEK_END)
    file.seek(0)

    def read(count: int, least: int = 1, most: int = size) -> bytes:
        if not least <= count <= min(most, size - file.tell()):
            raise BrokenFileError(
                f"{path} is cut off, or is not an importance matrix; `ailia-py imatrix` makes one"
            )
        return file.read(count)

    def integer() -> int:
        return struct.unpack("<i", read(4))[0]

    entries = {}
    for _ in range(max(integer(), 1)):
        name = read(integer(), most=_LONGEST_NAME).decode(errors="replace")
        windows = torch.tensor([float(max(integer(), 1))])
        sums = torch.frombuffer(bytearray(read(4 * integer())), dtype=torch.float32)
        entries[name] = SquaredInputs(sums[None], windows)
    if file.tell() == size:
        return ImportanceMatrix(entries, path=path)
    chunk_count = max(integer(), 0)
    dataset = read(integer(), 0, _LONGEST_NAME).decode(errors="replace")
    return ImportanceMatrix(entries, (dataset,), chunk_count, path=path)
