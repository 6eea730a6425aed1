"""Radiance HDR: the size from its header here, the pixels from imagecodecs."""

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


def read_header(data: bytes) -> tuple[int, int, int]:
    """Width and height as stored, and the EXIF orientation. Damage raises ValueError."""
    found = _resolution(data)
    return int(found[4]), int(found[2]), _ORIENTATIONS[found[1] + found[3]]


def decode(data: bytes) -> Image.Image:
    """The pixels as stored, gamma-encoded for display. Light above 1.0 becomes white."""
    import imagecodecs

    width, height, _ = read_header(data)
    # The library accepts only the plainest header, so it gets that one.
    header = b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n\n-Y %d +X %d\n" % (height, width)
    light = imagecodecs.rgbe_decode(header + data[_resolution(data).end() :])
    light.clip(0, 1, out=light)
    light **= 1 / _GAMMA
    light *= 255
    return Image.fromarray(light.round(out=light).astype(np.uint8))


def _resolution(data: bytes) -> re.Match[bytes]:
    found = _RESOLUTION.search(data, 0, _MAX_HEADER)
    if not found or found[1] + found[3] not in _ORIENTATIONS:
        raise ValueError("the HDR header gives no resolution")
    if b"FORMAT=32-bit_rle_xyze" in data[: found.start()]:
        raise ValueError("HDR files in XYZ colour are not supported, only in RGB")
    return found
