"""Parses the header of one GGUF file, trusting none of its counts and lengths."""

import mmap
import re
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import GGUFValueType

from ailia_loaders.errors import BrokenFileError, UnsupportedError

__all__ = ["CUT_OFF", "SPLIT_SUFFIX", "Header", "TensorEntry", "read_header"]

CUT_OFF = "the download was cut off, or the file is damaged"
SPLIT_SUFFIX = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf\Z", re.IGNORECASE)

# A damaged count can still fit inside a file of many gigabytes, so there are limits as well.
# The largest real header, Gemma 4's, has 16 MB and 1.3 million values.
MAX_HEADER_BYTES = 256 << 20
MAX_VALUES = 8 << 20
MAX_ENTRIES = 1 << 18
MAX_NESTING = 8
MAX_DIMENSIONS = 4

_RUN = 512  # strings; fewer are read sooner one by one

_SCALAR_FORMATS: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class TensorEntry:
    """A row of the tensor table, as written. `offset` counts from the start of the data."""

    name: str
    shape: tuple[int, ...]
    type_id: int
    offset: int


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    n_bytes: int
    value_types: dict[str, tuple[int, ...]]  # of each key: its type and, in an array, its items'


def read_header(data: mmap.mmap) -> Header:
    """Parse the metadata and the tensor table at the start of `data`, a whole mapped file.

    Errors do not name the file: the caller puts its path in front.
    """
    if data[:4] != b"GGUF":
        raise BrokenFileError(_describe_other_format(data[:512]))
    reader = _Reader(data, position=4)
    _check_version(reader.scalar("I"))
    n_tensors, n_keys = reader.scalar("Q"), reader.scalar("Q")
    reader.expect(n_tensors * 24 + n_keys * 13)  # the smallest possible entries
    if max(n_tensors, n_keys) > MAX_ENTRIES:
        raise BrokenFileError(f"the header is damaged: it lists over {MAX_ENTRIES} keys or tensors")

    metadata: dict[str, Any] = {}
    value_types = {}
    for _ in range(n_keys):
        reader.subject = "a metadata key"
        key = reader.string()
        reader.subject = f"the value of {key[:100]!r}"
        if key in metadata:
            raise BrokenFileError(f"the metadata key {key[:100]!r} appears twice")
        start = reader.position
        metadata[key] = reader.values(reader.scalar("I"), count=1, depth=0)[0]
        is_array = isinstance(metadata[key], list)
        value_types[key] = struct.unpack_from("<II" if is_array else "<I", data, start)

    reader.subject = "the tensor table"
    tensors = [reader.tensor_entry() for _ in range(n_tensors)]
    return Header(metadata, tensors, reader.position, value_types)


def _check_version(version: int) -> None:
    if version in (2, 3):
        return
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise UnsupportedError("this GGUF file is big-endian; only little-endian is supported")
    if 0 < version < 100:
        raise UnsupportedError(f"GGUF version {version} is not supported, only 2 and 3")
    raise BrokenFileError(f"the header is damaged: it gives the GGUF version as {version}")


def _describe_other_format(start: bytes) -> str:
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if b"GGUF".startswith(start):
        return f"it has only {len(start)} bytes: {CUT_OFF}"
    if text.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the model; fetch the model with `git lfs pull`"
    if text.startswith(b"<") and b"html" in text:
        return "this is an HTML page, not a GGUF file; the download saved a web or error page"
    if start[8:9] == b"{" and start[4:8] == bytes(4):
        return "this is a safetensors file, not a GGUF file; convert its folder first"
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return "this is a GGML file, the format before GGUF; get a GGUF of the model"
    if not any(start):
        return f"it begins with zeros where a GGUF header should be: {CUT_OFF}"
    return f"this is not a GGUF file: it begins with {start[:24]!r}"


class _Reader:
    def __init__(self, data: mmap.mmap, position: int) -> None:
        self.data = data
        self.position = position
        self.end = min(len(data), MAX_HEADER_BYTES)
        self.values_left = MAX_VALUES
        self.subject = "the header"

    def expect(self, n_bytes: int) -> None:
        if self.position + n_bytes > len(self.data):
            raise BrokenFileError(
                f"{self.subject} runs past the file's {len(self.data):,} bytes: {CUT_OFF}"
            )
        if self.position + n_bytes > self.end:
            raise self.damaged(f"takes the header past its limit of {MAX_HEADER_BYTES >> 20} MiB")

    def damaged(self, fault: str) -> BrokenFileError:
        return BrokenFileError(f"the header is damaged: {self.subject} {fault}")

    def scalars(self, code: str, count: int) -> list[Any]:
        n_bytes = count * struct.calcsize(f"<{code}")
        self.expect(n_bytes)
        values = struct.unpack_from(f"<{count}{code}", self.data, self.position)
        self.position += n_bytes
        return list(values)

    def scalar(self, code: str) -> int:
        return self.scalars(code, 1)[0]

    def strings(self, count: int) -> list[str]:
        strings: list[str] = []
        while (left := count - len(strings)) >= _RUN:
            strings += (run := self._short_strings(min(left, 16 * _RUN)))
            if len(run) < _RUN:
                strings += self._any_strings(min(left - len(run), 4 * _RUN))
        strings += self._any_strings(count - len(strings))
        return strings

    def _short_strings(self, most: int) -> list[str]:
        """The next strings, for as long as they have from 1 to 255 bytes and no NUL.

        A vocabulary is most of a header, and this reads it without a step of Python for each.
        """
        window = bytearray(self.data[self.position : min(self.position + 16 * most, self.end)])
        if len(window) < 8:
            return []
        octets = np.frombuffer(window, np.uint8)
        # Whatever looks like a small length is one, as long as each leads to the next.
        starts = np.flatnonzero(np.ndarray(len(window) - 7, "<u8", window, strides=1) < 256)
        if not len(starts) or starts[0]:
            return []
        starts = starts[: most + 1]
        lengths = octets[starts]
        count = int(np.append((starts + 8 + lengths)[:-1] == starts[1:], False).argmin())
        end = int(starts[count])
        kept = octets[:end] != 0
        if not lengths[:count].all() or np.count_nonzero(kept) != end - 7 * count:
            return []
        octets[starts] = 0
        self.position += end
        return str(octets[:end].compress(kept).data, "utf-8", "replace").split("\0")[1:]

    def _any_strings(self, count: int) -> list[str]:
        data, position, end = self.data, self.position, self.end
        read_length = struct.Struct("<Q").unpack_from
        strings: list[str] = []
        try:
            for _ in range(count):
                start = position + 8
                position = start + read_length(data, position)[0]
                if position > end:
                    break
                strings.append(data[start:position].decode("utf-8", "replace"))
        except struct.error:
            position += 8
        self.expect(position - self.position)
        self.position = position
        return strings

    def string(self) -> str:
        return self._any_strings(1)[0]

    def values(self, value_type: int, count: int, depth: int) -> list[Any]:
        self.expect(count)
        self.values_left -= count
        if self.values_left < 0:
            raise self.damaged(f"takes the header past its limit of {MAX_VALUES:,} values")
        if value_type in _SCALAR_FORMATS:
            return self.scalars(_SCALAR_FORMATS[value_type], count)
        if value_type == GGUFValueType.STRING:
            return self.strings(count)
        if value_type != GGUFValueType.ARRAY:
            raise self.damaged(f"has the unknown type {value_type}")
        if depth == MAX_NESTING:
            raise self.damaged(f"nests arrays more than {MAX_NESTING} deep")
        return [self.values(self.scalar("I"), self.scalar("Q"), depth + 1) for _ in range(count)]

    def tensor_entry(self) -> TensorEntry:
        name = self.string()
        n_dimensions = self.scalar("I")
        if n_dimensions > MAX_DIMENSIONS:
            raise self.damaged(f"gives {name[:100]!r} {n_dimensions} dimensions")
        shape = tuple(reversed(self.scalars("Q", n_dimensions)))
        return TensorEntry(name, shape, type_id=self.scalar("I"), offset=self.scalar("Q"))
