"""A GGUF file known from its first bytes, so that it can be refused before it is downloaded."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from ailia_loaders.errors import BrokenFileError, UnsupportedError
from ailia_loaders.gguf.file import GGUFFile, TensorInfo
from ailia_loaders.gguf.header import CUT_OFF, MAX_HEADER_BYTES, Header, TensorEntry, read_header

__all__ = ["WeightlessGGUF"]

_FIRST_READ = 256 << 10


class WeightlessGGUF(GGUFFile):
    """The file whose parts are `names`, with zeros for weights.

    `read(name, start, stop)` gives those bytes of a part, or fewer at its end.
    """

    def __init__(self, names: Sequence[str], read: Callable[[str, int, int], bytes]) -> None:
        headers = [_read_header(partial(read, name)) for name in names]
        self.paths = [Path(name) for name in names]
        self.path, self._parts = self.paths[0], []
        self.metadata, self.value_types = headers[0].metadata, headers[0].value_types
        self.tensors = {entry.name: _zeros(entry) for part in headers for entry in part.tensors}


def _read_header(read: Callable[[int, int], bytes]) -> Header:
    """A header does not state its length, so more is read until it is whole."""
    data: Any = b""
    size = _FIRST_READ
    while True:
        data += read(len(data), size)
        try:
            return read_header(data)
        except BrokenFileError as error:
            if CUT_OFF not in str(error) or len(data) < size or size >= MAX_HEADER_BYTES:
                raise
        size *= 2


def _zeros(entry: TensorEntry) -> TensorInfo:
    tensor = f"tensor {entry.name[:100]!r}"
    if entry.type_id not in GGML_QUANT_SIZES:
        raise UnsupportedError(f"{tensor} has the unknown quantization type {entry.type_id}")
    kind = GGMLQuantizationType(entry.type_id)
    block_size, block_bytes = GGML_QUANT_SIZES[kind]
    row_length = entry.shape[-1] if entry.shape else 1
    if row_length % block_size or math.prod(filter(None, entry.shape)) >= 1 << 48:
        raise BrokenFileError(f"{tensor} has the impossible shape {entry.shape}")
    n_bytes = math.prod(entry.shape) // block_size * block_bytes
    data = torch.zeros((), dtype=torch.uint8).expand(n_bytes)
    return TensorInfo(entry.name, entry.shape, kind, n_bytes, data)
