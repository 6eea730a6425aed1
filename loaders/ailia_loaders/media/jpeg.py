"""JPEG files without their end marker. Given one, libjpeg would paint any missing part grey."""

import io
import re

from PIL import Image, JpegImagePlugin

__all__ = ["MAGIC", "decode_unterminated"]

MAGIC = b"\xff\xd8"
_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_START_OF_SCAN = b"\xda"
_COEFFICIENTS = 64
# Bits for a decoder that still wants some, also after whichever restart marker it waits for.
_FILLER = b"".join(b"\xa5\x5a" * 32 + bytes([0xFF, 0xD0 + n % 8]) for n in range(9))


def decode_unterminated(data: bytes) -> Image.Image:
    """The pixels of `data`, if they are all there: then no bits that follow can change them."""
    data = data.removesuffix(b"\xff")
    image, other = (
        JpegImagePlugin.JpegImageFile(io.BytesIO(data + ending + _END)) for ending in (b"", _FILLER)
    )
    has_all_scans = _finished_coefficients(data) >= _COEFFICIENTS * len(image.getbands())
    if not has_all_scans or image.tobytes() != other.tobytes():
        raise ValueError("the JPEG data is cut off")
    return image


def _finished_coefficients(data: bytes) -> int:
    """How many the scans give to their last bit: a progressive file can end between two."""
    count = place = 0
    while segment := _SEGMENT.search(data, place):
        place = segment.start(2) + max(2, int.from_bytes(segment[2]))
        if segment[1] == _START_OF_SCAN and place <= len(data):
            components, (first, last, bits) = data[segment.end()], data[place - 3 : place]
            count += 0 if bits & 0x0F else components * (last - first + 1)
    return count
