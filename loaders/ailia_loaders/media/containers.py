"""What libsndfile and FFmpeg drop in silence: a second file, and samples past a stated size."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from ailia_loaders.media import mp3, tags

__all__ = ["joined_files", "with_true_size"]

# How files begin. Each is long enough not to occur in 2 GiB of audio by chance.
_PLAIN = (
    rb"R(?:IFF|IFX|F64)....WAVE",
    rb"riff\x2e\x91\xcf\x11",
    rb"FORM....AIF[FC]",
    rb"caff\0\x01\0\0",
    rb"\.snd\0\0......\0\0\0",
)
_CONTAINERS = (
    rb"OggS\0\x02\0{8}",
    rb"\0\0\0.ftyp",
    rb"\x1a\x45\xdf\xa3.{1,8}\x42[\x82\x86]",
    rb"#!AMR(?:-WB)?\n",
)
_FLAC = rb"fLaC[\0\x80]\0\0\x22"
_MP3_LENGTH = rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb].{2,4}\0{7,32}(?:Xing|Info)"


def _any_of(*patterns: bytes) -> re.Pattern[bytes]:
    return re.compile(b"|".join(patterns), re.DOTALL)


_ANY_FILE = _any_of(*_PLAIN, *_CONTAINERS, _FLAC, _MP3_LENGTH, tags.ID3V2)
# For each kind of file, what can only be the next file. Containers may hold FLAC or MP3.
_NEXT_FILE = {
    **{_any_of(each): _any_of(each) for each in _PLAIN},
    _any_of(*_CONTAINERS): _any_of(*_PLAIN, *_CONTAINERS, tags.ID3V2),
}
_LATER_OGG_PAGE = re.compile(rb"OggS\0[^\x02]")
_CHUNK_NAME = re.compile(rb"[A-Za-z_][ -~]{3}")
_SAMPLE_CHUNKS = (b"data", b"SSND")


@dataclass(frozen=True)
class _Chunks:
    first: int  # offset in the file
    byte_order: Literal["little", "big"]
    header_bytes: int = 8  # a name, and last the size
    size_bytes: int = 4
    alignment: int = 2
    counted_header: int = 0  # bytes of the header that the size includes

    def size_field(self, data: bytes, start: int) -> slice:
        if data.startswith(b"RF64") and data.startswith(b"data", start):
            return slice(28, 36)  # in the file's first chunk
        return slice(start + self.header_bytes - self.size_bytes, start + self.header_bytes)


_CHUNKS = {
    b"RIFF": _Chunks(12, "little"),
    b"RF64": _Chunks(12, "little"),
    b"RIFX": _Chunks(12, "big"),
    b"FORM": _Chunks(12, "big"),
    b"caff": _Chunks(8, "big", header_bytes=12, size_bytes=8, alignment=1),
    b"riff": _Chunks(40, "little", header_bytes=24, size_bytes=8, alignment=8, counted_header=24),
}


def joined_files(data: bytes) -> Iterator[bytes]:
    """Each of the files that `data` holds end to end, without its leading tags."""
    end = 0
    while not tags.is_trailer(data, start := tags.after_id3(data, end)):
        if start > end and data[start] != 0xFF and not _ANY_FILE.match(data, start):
            start = mp3.first_frame(data, start)  # some programs misstate the tag's size
        next_file = next((_NEXT_FILE[kind] for kind in _NEXT_FILE if kind.match(data, start)), None)
        body = start + 1
        if data.startswith(b"OggS", start):  # each track of one file has a first page
            page = _LATER_OGG_PAGE.search(data, start)
            body = page.start() if page else len(data)
        following = (next_file or _ANY_FILE).search(data, body)
        end = following.start() if following else len(data)
        yield data[start:end]


def with_true_size(data: bytes) -> bytes:
    """The file `data`, its samples counted up to its end if anything but metadata follows them.

    A program that streams a WAV writes the header first, with a size of 0 or of its first buffer.
    """
    if data.startswith(b".snd"):  # nothing follows the samples, and this size means "unknown"
        return data[:8] + b"\xff" * 4 + data[12:]
    if (chunks := _CHUNKS.get(data[:4])) is None:
        return data
    walk = _walk(data, chunks, chunks.first)
    start, end = next((span for name, *span in walk if name in _SAMPLE_CHUNKS), (0, len(data)))
    if end <= len(data) and _is_metadata(data, chunks, end):
        return data
    field = chunks.size_field(data, start)
    size = len(data) - start - chunks.header_bytes + chunks.counted_header
    written = size.to_bytes(field.stop - field.start, chunks.byte_order)
    return b"".join([data[: field.start], written, memoryview(data)[field.stop :]])


def _walk(data: bytes, chunks: _Chunks, start: int) -> Iterator[tuple[bytes, int, int]]:
    """The name, start and end of each chunk from `start` on, its padding included."""
    while start + chunks.header_bytes <= len(data) and _CHUNK_NAME.match(data, start):
        size = int.from_bytes(data[chunks.size_field(data, start)], chunks.byte_order)
        end = start + chunks.header_bytes + max(0, size - chunks.counted_header)
        if end < len(data) and not _CHUNK_NAME.match(data, end):  # some programs do not pad
            end += -size % chunks.alignment
        yield data[start : start + 4], start, end
        start = end


def _is_metadata(data: bytes, chunks: _Chunks, place: int) -> bool:
    """Whether `data` holds only whole chunks and tags from `place` on."""
    if _ANY_FILE.match(data, place) and not tags.is_trailer(data, place):
        raise ValueError("a file of another format is joined to it")
    for name, _, end in _walk(data, chunks, place):
        if name in _SAMPLE_CHUNKS:
            raise ValueError("it has a second chunk of samples")
        if end <= len(data):
            place = end
    if tags.is_trailer(data, place):
        return not data.startswith(b"\0\0", place)  # here, zeros are silence
    return data.startswith(b"LIST", place)  # the usual metadata, whose size may be wrong too
