"""The tags that programs put before or after any audio file: ID3, APE and Lyrics3."""

import re

__all__ = ["ID3V1_BYTES", "ID3V2", "after_id3", "is_trailer", "without_trailer"]

ID3V1_BYTES = 128
ID3V2 = rb"ID3[\x02-\x04]\0[\0\x10\x40\x80\xc0][\0-\x7f]{4}(?:[A-Z]{2}|\0\0)"

_TRAILER = re.compile(rb"\0*+(?:APETAGEX|LYRICSBEGIN|(?:TAG.{125})?(?:\r?\n)?\Z)", re.DOTALL)
_APE_FOOTER_BYTES = 32
_HAS_FOOTER = 0x10


def after_id3(data: bytes, place: int = 0) -> int:
    """The end of the ID3v2 tags at `place`, which is `place` if there are none."""
    while data.startswith(b"ID3", place) and len(header := data[place : place + 10]) == 10:
        size = sum(byte << 7 * digit for digit, byte in enumerate(reversed(header[6:])))
        place += size + (20 if header[5] & _HAS_FOOTER else 10)
    return place


def without_trailer(data: bytes) -> bytes:
    """`data` without the APE and ID3v1 tags at its end."""
    if data.startswith(b"TAG", -ID3V1_BYTES):
        data = data[:-ID3V1_BYTES]
    if data.startswith(b"APETAGEX", -_APE_FOOTER_BYTES):
        data = data[: -max(_APE_FOOTER_BYTES, int.from_bytes(data[-20:-16], "little"))]
        if data.startswith(b"APETAGEX", -_APE_FOOTER_BYTES):  # a header, which the size leaves out
            data = data[:-_APE_FOOTER_BYTES]
    return data


def is_trailer(data: bytes, place: int) -> bool:
    """Whether `data` ends at `place`, but for zeros, tags and a line end."""
    return bool(_TRAILER.match(data, after_id3(data, place)))
