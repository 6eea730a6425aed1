"""Radiance HDR, which Pillow lacks. A pixel is three mantissas and the exponent that they share."""

import re

import numpy as np
from PIL import Image

__all__ = ["MAGIC", "decode", "read_header"]

MAGIC = b"#?"
_MAX_HEADER = 1 << 16
_RESOLUTION = re.compile(rb"\n\r?\n([-+][XY]) +(\d{1,10}) +([-+][XY]) +(\d{1,10}) *\r?\n")
# The directions of the two axes, as the EXIF orientation that means the same.
_ORIENTATIONS = {
    b"-Y+X": 1,
    b"-Y-X": 2,
    b"+Y-X": 3,
    b"+Y+X": 4,
    b"+X-Y": 5,
    b"-X-Y": 6,
    b"-X+Y": 7,
    b"+X+Y": 8,
}
_GAMMA = 2.2
_RUN = 128  # a count above this repeats one byte, and any other copies that many


def read_header(data: bytes) -> tuple[int, int, int]:
    """Width and height as stored, and the EXIF orientation. Damage raises ValueError."""
    found = _resolution(data)
    return int(found[4]), int(found[2]), _ORIENTATIONS[found[1] + found[3]]


def decode(data: bytes) -> Image.Image:
    """The pixels as stored, gamma-encoded for display. Light above 1.0 becomes white."""
    width, height, _ = read_header(data)
    place, lines = _resolution(data).end(), []
    for _ in range(height):
        line, place = _read_line(data, place, width)
        lines.append(line)
    rgbe = np.stack(lines)
    return Image.fromarray(_display_values()[rgbe[..., 3:], rgbe[..., :3]])


def _display_values() -> np.ndarray:
    """8-bit values by `[exponent, mantissa]`."""
    light = np.arange(256) * 2.0 ** (np.arange(256)[:, None] - 136)
    return (light.clip(0, 1) ** (1 / _GAMMA) * 255).round().astype(np.uint8)


def _read_line(data: bytes, place: int, width: int) -> tuple[np.ndarray, int]:
    """The scanline at `place` as `[width, 4]`, and where it ends."""
    size = 4 * width
    if not (8 <= width < 1 << 15 and data.startswith(b"\2\2" + width.to_bytes(2), place)):
        if place + size > len(data):
            raise ValueError("the HDR data is cut off")
        return np.frombuffer(data, np.uint8, size, place).reshape(width, 4), place + size
    line, place = bytearray(), place + 4
    while len(line) < size:  # channel after channel
        if place >= len(data):
            raise ValueError("the HDR data is cut off")
        if (count := data[place]) > _RUN:
            line += data[place + 1 : place + 2] * (count - _RUN)
            place += 2
        elif count:
            line += data[place + 1 : place + 1 + count]
            place += 1 + count
        else:
            raise ValueError("an HDR run is empty")
    if len(line) > size:
        raise ValueError("an HDR run passes the end of its scanline")
    return np.frombuffer(line, np.uint8).reshape(4, width).T, place


def _resolution(data: bytes) -> re.Match[bytes]:
    found = _RESOLUTION.search(data, 0, _MAX_HEADER)
    if not found or found[1] + found[3] not in _ORIENTATIONS:
        raise ValueError("the HDR header gives no resolution")
    if b"FORMAT=32-bit_rle_xyze" in data[: found.start()]:
        raise ValueError("HDR files in XYZ colour are not supported, only in RGB")
    return found
