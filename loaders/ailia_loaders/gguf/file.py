"""A GGUF file, or the parts of a split one, over a memory map."""

import math
import mmap
import os
import stat
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType

from ailia_loaders.errors import BrokenFileError, FileAccessError, UnsupportedError
from ailia_loaders.gguf.header import CUT_OFF, SPLIT_SUFFIX, TensorEntry, read_header
from ailia_loaders.gguf.mapping import MappedFile
from ailia_loaders.gguf.usage import Usage
from ailia_loaders.gguf.watch import FileWatch

__all__ = ["SPLIT_SUFFIX", "GGUFFile", "TensorInfo"]


@dataclass(frozen=True, eq=False)
class TensorInfo:
    """`shape` is in PyTorch's order. `data` is a flat uint8 view that keeps the map alive."""

    name: str
    shape: tuple[int, ...]
    type: GGMLQuantizationType
    n_bytes: int
    data: torch.Tensor = field(repr=False)

    def windowed(self) -> "TensorInfo":
        """This tensor, with `data` in a map of its own, whose memory is freed when it is dropped.

        If `data` has been used already, and so may have been written to, that is kept.
        """
        return self


class _InFile(TensorInfo):
    """Its `data` is mapped on first use. `dataclasses.replace` makes one that has it already."""

    _file: MappedFile
    _start: int

    @classmethod
    def at(cls, file: MappedFile, start: int, **fields: Any) -> TensorInfo:
        info = object.__new__(cls)
        vars(info).update(fields, _file=file, _start=start)
        return info

    def __getattr__(self, name: str) -> torch.Tensor:
        if name != "data":
            raise AttributeError(f"'TensorInfo' object has no attribute {name!r}")
        return vars(self).setdefault("data", self._file.view(self._start, self.n_bytes))

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return TensorInfo, (self.name, self.shape, self.type, self.n_bytes, self.data)

    def windowed(self) -> TensorInfo:
        if "data" in vars(self):
            return self
        data = self._file.window(self._start, self.n_bytes)
        return TensorInfo(self.name, self.shape, self.type, self.n_bytes, data)


class GGUFFile:
    """Metadata and tensors. The map is copy-on-write, so the file itself never changes.

    `metadata` maps keys to values, and `tensors` names to `TensorInfo`. Any part of a split file
    may be given; the attribute `path` is then the first part, and `paths` lists them all.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        parts = _open_parts(Path(path))
        self.path = parts[0].path
        self.paths = [part.path for part in parts]
        self.metadata, self.value_types = parts[0].metadata, parts[0].value_types
        self.tensors = {name: tensor for part in parts for name, tensor in part.tensors.items()}
        self._parts = parts
        listed = sum(len(part.tensors) for part in parts)
        expected = self.metadata.get("split.tensors.count", listed) if len(parts) > 1 else listed
        if not len(self.tensors) == listed == expected:
            raise BrokenFileError(
                f"{self.path}: its parts hold {len(self.tensors)} distinct tensors, not "
                f"{expected}; they may come from different models"
            )

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        """A map cannot be pickled, so the copy opens the file again."""
        return GGUFFile, (self.path.absolute(),)

    @cached_property
    def usage(self) -> Usage:
        """What has been read. A loader ends with `usage.check`, which refuses all else."""
        return Usage(self.path.name, self.metadata, [info.name for info in self.tensors.values()])

    @property
    def watches(self) -> list[FileWatch]:
        """For whoever keeps a tensor's `data` and drops this object."""
        return [part.file.watch for part in self._parts]

    def check_unchanged(self) -> None:
        """Raise if the file has been written to since it was opened."""
        for part in self._parts:
            part.file.watch.check()

    def get(self, key: str, default: Any = None) -> Any:
        """The metadata value of `key`, which now counts as used."""
        self.usage.keys.add(key)
        return self.metadata.get(key, default)

    def require(self, key: str) -> Any:
        """The metadata value of `key`. Without one, the file is broken."""
        if key not in self.metadata:
            raise BrokenFileError(f"{self.path}: the metadata key {key!r} is missing")
        return self.get(key)

    def release(self, name: str) -> None:
        """Give back the mapped pages of the tensor `name`. Reading it brings them back.

        This follows a read, so it raises if the file has changed meanwhile.
        """
        self.check_unchanged()
        for part in self._parts:
            if name in part.tensors:
                part.file.release(part.starts[name], part.tensors[name].n_bytes)


class _Part:
    """One file on disk."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.tensors: dict[str, TensorInfo] = {}
        self.starts: dict[str, int] = {}
        try:
            self.file, read_only = _map_file(path)
            with read_only:
                header = read_header(read_only)
            self.metadata, self.value_types = header.metadata, header.value_types
            alignment = self.metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
            if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
                raise BrokenFileError("general.alignment is not a power of two")
            data_start = header.n_bytes + -header.n_bytes % alignment
            for entry in header.tensors:
                self._add_tensor(entry, data_start, alignment)
            self._check_overlap()
        except (BrokenFileError, UnsupportedError) as error:
            raise type(error)(f"{path}: {error}") from None

    def _add_tensor(self, entry: TensorEntry, data_start: int, alignment: int) -> None:
        tensor = f"tensor {entry.name[:100]!r}"
        if entry.name in self.tensors:
            raise BrokenFileError(f"{tensor} appears twice")
        if entry.type_id not in GGML_QUANT_SIZES:
            raise UnsupportedError(f"{tensor} has the unknown quantization type {entry.type_id}")
        kind = GGMLQuantizationType(entry.type_id)
        block_size, block_bytes = GGML_QUANT_SIZES[kind]
        row_length = entry.shape[-1] if entry.shape else 1
        if max(entry.shape, default=0) >= 1 << 63:
            raise BrokenFileError(f"{tensor} has the impossible shape {entry.shape}")
        if row_length % block_size:
            raise BrokenFileError(
                f"{tensor} has rows of {row_length}, but {kind.name} has blocks of {block_size}"
            )
        if entry.offset % alignment:
            raise BrokenFileError(f"{tensor} does not start at a multiple of {alignment} bytes")
        start = data_start + entry.offset
        n_bytes = math.prod(entry.shape) // block_size * block_bytes
        if start + n_bytes > self.file.size:
            raise BrokenFileError(
                f"{tensor} ends at byte {start + n_bytes:,} of only {self.file.size:,}: {CUT_OFF}"
            )
        fields: dict[str, Any] = {"shape": entry.shape, "type": kind, "n_bytes": n_bytes}
        if not n_bytes:  # nothing can be mapped
            fields["data"] = torch.empty(0, dtype=torch.uint8)
        self.tensors[entry.name] = _InFile.at(self.file, start, name=entry.name, **fields)
        self.starts[entry.name] = start

    def _check_overlap(self) -> None:
        end = 0
        for tensor in sorted(self.tensors.values(), key=lambda t: (self.starts[t.name], t.n_bytes)):
            if self.starts[tensor.name] < end:
                raise BrokenFileError(f"tensor {tensor.name[:100]!r} overlaps the one before it")
            end = self.starts[tensor.name] + tensor.n_bytes

    def split_position(self) -> tuple[int, int]:
        """This part's number, from 1, and the number of parts."""
        index, count = self.metadata.get("split.no", 0), self.metadata.get("split.count", 1)
        # llama-gguf-split leaves a count of 0 in a file that it merged.
        if type(index) is not int or type(count) is not int or not 0 <= index < max(count, 1):
            raise BrokenFileError(f"{self.path}: split.no and split.count do not agree")
        return index + 1, max(count, 1)


def _map_file(path: Path) -> tuple[MappedFile, mmap.mmap]:
    """The file, and a read-only map of it for the header."""
    try:
        status = path.stat()
        if stat.S_ISDIR(status.st_mode):
            raise FileAccessError(f"{path}: this is a directory, not a GGUF file")
        if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
            raise FileAccessError(f"{path}: this is a pipe or a device, not a GGUF file")
        if status.st_size == 0:
            raise BrokenFileError(f"the file is empty: {CUT_OFF}")
        with path.open("rb") as file:
            if path.suffix.lower() == ".qnn" and file.read(4) != b"GGUF":
                raise UnsupportedError("QNN models need Qualcomm's runtime; use the model's GGUF")
            read_only = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            return MappedFile(path, file.fileno(), len(read_only)), read_only
    except FileAccessError:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot open {path}: {error.strerror}") from error
    except ValueError as error:  # a NUL or a lone surrogate in the name
        raise FileAccessError(f"cannot open {str(path)!r}: {error}") from error


def _open_parts(path: Path) -> list[_Part]:
    given = _Part(path)
    given_number, count = given.split_position()
    if count == 1:
        return [given]
    suffix = SPLIT_SUFFIX.search(path.name)
    if suffix is None or (int(suffix[1]), int(suffix[2])) != (given_number, count):
        raise BrokenFileError(
            f"{path}: this is part {given_number} of {count} of a split model, so its name must "
            f"end in -{given_number:05}-of-{count:05}.gguf for the other parts to be found"
        )
    parts = []
    for number in range(1, count + 1):
        name = f"{path.name[: suffix.start(1)]}{number:05}{path.name[suffix.end(1) :]}"
        part_path = path.with_name(name)
        if not part_path.exists():
            raise FileAccessError(f"{part_path}: part {number} of {count} of the model is missing")
        part = given if number == given_number else _Part(part_path)
        if part.split_position() != (number, count):
            raise BrokenFileError(f"{part_path}: this is not part {number} of {count}")
        parts.append(part)
    return parts
