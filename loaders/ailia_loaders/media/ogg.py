"""Ogg's checksums and page numbers. libsndfile and FFmpeg step over a bad page in silence."""

import struct
import zlib

from ailia_loaders.media.tags import is_trailer

__all__ = ["MAGIC", "check_pages"]

MAGIC = b"OggS"
_PAGE = struct.Struct("<6xqIIIB")
_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def check_pages(data: bytes) -> None:
    """Raise ValueError if a page of the Ogg file `data` is damaged or missing."""
    place, expected = 0, dict[int, int]()
    while data.startswith(MAGIC, place):
        table = place + _PAGE.size
        header = data[place:table].ljust(_PAGE.size, b"\0")
        position, track, number, checksum, segments = _PAGE.unpack(header)
        end = table + segments + sum(data[table : table + segments])
        if end > len(data):
            raise ValueError("it is cut off within an Ogg page")
        if checksum != _checksum(data[place : place + 22] + bytes(4) + data[place + 26 : end]):
            raise ValueError(f"it is damaged in the Ogg page at byte {place:,}")
        if expected.get(track, number) != number:
            raise ValueError(f"it is damaged: an Ogg page is missing at byte {place:,}")
        # Counted from the first samples on, since a capture of a live stream skips to them.
        if position > 0 or track in expected:
            expected[track] = number + 1
        place = end
    if not is_trailer(data, place):
        raise ValueError(f"it is damaged: no Ogg page begins at byte {place:,}")


def _checksum(page: bytes) -> int:
    """zlib's CRC with the bits in the other order, and neither end inverted."""
    mirrored = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
    return int.from_bytes(mirrored.to_bytes(4, "little").translate(_REVERSED_BITS), "big")
