"""Metadata and tensors to a GGUF file. Knows no architecture and no checkpoint."""

import math
import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from ailia_kernels.formats.quantize import quantize
from ailia_kernels.formats.quantize_search import SCHEMES
from ailia_loaders.errors import BrokenFileError, FileAccessError, InvalidInputError
from ailia_loaders.termination import unwinding_on_termination

__all__ = ["Plan", "TensorSource", "check_output", "progress_bar", "replacing", "write_gguf"]


@dataclass(frozen=True)
class TensorSource:
    """A tensor that is read only when its turn comes, and never has to be whole in memory.

    `pieces()` yields it in order: either floats, in whole rows, which the writer quantizes, or
    uint8 bytes that are already packed in the type it is written as. With `packed_as`, they are
    rows of that type, which is then the one to write unless a user names another.
    `importance` [matrices, columns] weights the columns' errors, for each expert of a stack.
    """

    shape: tuple[int, ...]  # in PyTorch's order
    pieces: Callable[[], Iterable[torch.Tensor]]
    packed_as: GGMLQuantizationType | None = None
    importance: torch.Tensor | None = None

    @classmethod
    def of(cls, values: torch.Tensor) -> Self:
        return cls(tuple(values.shape), lambda: [values])

    @classmethod
    def packed(cls, data: torch.Tensor, shape: tuple[int, ...]) -> Self:
        return cls(shape, lambda: [data])

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "TensorSource":
        """The tensor after `change`, which is given all of it at once, in float32."""

        def pieces() -> Iterator[torch.Tensor]:
            whole = torch.cat([piece.reshape(-1) for piece in self.pieces()])
            yield change(whole.view(self.shape).float())

        return TensorSource(tuple(change(torch.empty(self.shape, device="meta")).shape), pieces)


class Plan(NamedTuple):
    """A file that is yet to be written: the arguments of `write_gguf` after its path."""

    metadata: dict[str, Any]
    tensors: dict[str, TensorSource]
    types: dict[str, GGMLQuantizationType]
    inputs: list[Path]

    def rounded(self) -> list[str]:
        """The tensors that will be quantized to a type for which their inputs matter."""
        return [
            name
            for name, tensor in self.tensors.items()
            if self.types[name] in SCHEMES and self.types[name] != tensor.packed_as
        ]


def write_gguf(
    path: str | os.PathLike[str],
    metadata: Mapping[str, Any],
    tensors: Mapping[str, TensorSource],
    types: Mapping[str, GGMLQuantizationType],
    inputs: Iterable[Path] = (),
) -> None:
    """Writes `path` whole or not at all, with progress on stderr. It may be none of `inputs`.

    Metadata values are Python scalars, strings and lists, stored in the types that llama.cpp
    usually wants (uint32, float32, lists of int32); a `gguf.GGUFValue` sets another.
    """
    path = Path(path)
    sizes = {name: _n_bytes(name, tensor.shape, types[name]) for name, tensor in tensors.items()}
    writer = gguf.GGUFWriter(None, metadata["general.architecture"])
    for key, value in metadata.items():
        # The writer sets the first itself, and always aligns to the default.
        if key not in ("general.architecture", "general.alignment") and value != []:
            typed = _typed(value)
            writer.add_key_value(key, typed.value, typed.type, typed.sub_type)
    for name, tensor in tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype("float32"), sizes[name], types[name])

    with replacing(path, inputs) as partial, closing(writer), progress_bar() as progress:
        writer.write_header_to_file(partial)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        (file,) = writer.fout or []  # write_tensor_data would want each tensor whole
        writer.write_padding(file, file.tell())
        task = progress.add_task(f"Writing {path.name}", total=sum(sizes.values()))
        for name, tensor in tensors.items():
            written = 0
            for piece in _packed_pieces(name, tensor, types[name]):
                count = file.write(piece.cpu().contiguous().numpy().data)
                written += count
                progress.advance(task, count)
            if written != sizes[name]:
                raise InvalidInputError(
                    f"tensor {name} gave {written} bytes, but {types[name].name} "
                    f"in shape {tensor.shape} takes {sizes[name]}"
                )
            writer.write_padding(file, written)
        file.flush()
        os.fsync(file.fileno())


def _packed_pieces(
    name: str, tensor: TensorSource, type: GGMLQuantizationType
) -> Iterator[torch.Tensor]:
    done = 0
    for piece in tensor.pieces():
        if tensor.packed_as not in (None, type):
            piece = torch.from_numpy(gguf.dequantize(piece.numpy(), tensor.packed_as))
        if piece.dtype == torch.uint8:
            yield piece
            continue
        rows = piece.reshape(-1, piece.shape[-1])
        while len(rows):
            count, importance = len(rows), None
            if tensor.importance is not None:  # a piece may end one expert and begin the next
                matrix, row = divmod(done, tensor.shape[-2])
                count, importance = min(count, tensor.shape[-2] - row), tensor.importance[matrix]
            try:
                yield quantize(rows[:count], type, importance)
            except ValueError as error:
                raise BrokenFileError(f"tensor {name} cannot be written: {error}") from error
            rows, done = rows[count:], done + count


def _n_bytes(name: str, shape: tuple[int, ...], type: GGMLQuantizationType) -> int:
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[type]
    if shape[-1] % block_size:
        raise InvalidInputError(
            f"tensor {name} has {shape[-1]} columns; {type.name} needs a multiple of {block_size}"
        )
    return math.prod(shape) // block_size * block_bytes


def _typed(value: Any) -> GGUFValue:
    if isinstance(value, GGUFValue):
        return value
    type = GGUFValueType.get_type(value)
    if type == GGUFValueType.INT32 and value >= 0:
        type = GGUFValueType.UINT32 if value < 2**32 else GGUFValueType.UINT64
    return GGUFValue(value, type)


def check_output(path: Path, inputs: Iterable[Path]) -> None:
    """Refuses a `path` that is one of `inputs`, or is there and is no file."""
    if path.exists():
        if not path.is_file():
            raise InvalidInputError(f"the output {path} is a folder or a device, not a file")
        if any(path.samefile(source) for source in inputs):
            raise InvalidInputError(f"the output {path} is one of the input files")


@contextmanager
def replacing(path: Path, inputs: Iterable[Path]) -> Iterator[Path]:
    """A path beside `path` that takes its place if the block succeeds, and is removed if not."""
    try:
        check_output(path, inputs)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{secrets.token_hex(8)}.partial")
        with unwinding_on_termination():
            try:
                yield partial
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except FileAccessError:
        raise  # an input could not be read, and the message says which
    except OSError as error:
        raise FileAccessError(f"cannot write {path}: {error.strerror or error}") from error


def progress_bar() -> Progress:
    """One on stderr, which leaves stdout alone."""
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    )
