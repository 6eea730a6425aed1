"""Softimage PIC, which no library reads.

A 104-byte header is followed by packet descriptions, each naming some channels and their
compression. Every scanline then holds one run of data for each packet in turn.
"""

import io
import struct

import numpy as np
from PIL import Image

__all__ = ["MAGIC", "decode", "read_size"]

MAGIC = b"\x53\x80\xf6\x34"
_HEADER = struct.Struct(">88x4sHH8x")
_CHANNEL_BITS = (0x80, 0x40, 0x20, 0x10)  # red, green, blue, alpha
_RAW, _RUNS, _MIXED = range(3)


def read_size(data: bytes) -> tuple[int, int]:
    """Width and height. Damage raises ValueError, here and in `decode`."""
    tag, width, height = _HEADER.unpack(_take(io.BytesIO(data), _HEADER.size))
    if tag != b"PICT":
        raise ValueError("the PIC header lacks its 'PICT' tag")
    return width, height


def decode(data: bytes) -> Image.Image:
    """The file `data` as an RGBA image."""
    width, height = read_size(data)
    stream = io.BytesIO(data)
    stream.seek(_HEADER.size)
    packets = _read_packets(stream)
    pixels = np.zeros((height, width, 4), np.uint8)
    for row in pixels:
        row[:, 3] = 255
        for compression, channels in packets:
            line = _read_line(stream, compression, width, len(channels))
            row[:, channels] = np.frombuffer(line, np.uint8).reshape(width, -1)
    return Image.fromarray(pixels)


def _read_packets(stream: io.BytesIO) -> list[tuple[int, list[int]]]:
    packets = []
    for _ in _CHANNEL_BITS:  # at most one packet for each channel
        more, depth, compression, mask = _take(stream, 4)
        channels = [index for index, bit in enumerate(_CHANNEL_BITS) if mask & bit]
        if depth != 8:
            raise ValueError(f"PIC channels of {depth} bits are not supported, only of 8")
        if compression not in (_RAW, _RUNS, _MIXED) or not channels:
            raise ValueError("a PIC packet has an unknown compression or no channel")
        packets.append((compression, channels))
        if not more:
            return packets
    raise ValueError("the PIC file has more packets than channels")


def _read_line(stream: io.BytesIO, compression: int, width: int, pixel_size: int) -> bytes:
    size = width * pixel_size
    if compression == _RAW:
        return _take(stream, size)
    line = bytearray()
    while len(line) < size:
        count = _take(stream, 1)[0]
        if compression == _MIXED:
            if count < 128:
                line += _take(stream, (count + 1) * pixel_size)
                continue
            count = int.from_bytes(_take(stream, 2), "big") if count == 128 else count - 127
        if count == 0:
            raise ValueError("a PIC run is empty")
        line += _take(stream, pixel_size) * count
    if len(line) > size:
        raise ValueError("a PIC run passes the end of its scanline")
    return bytes(line)


def _take(stream: io.BytesIO, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise ValueError("the PIC data is cut off")
    return data
