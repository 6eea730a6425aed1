"""MP3 files that do not state their length.

The length stands in an optional first frame, tagged Xing or Info. Without it libsndfile guesses
from the first bit rate and stops reading there, which can drop most of a recording.
"""

import re

from ailia_loaders.media import tags

__all__ = ["first_frame", "with_open_length"]

_LAYER_3_FRAME = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]..", re.DOTALL)
_LENGTH_TAG = re.compile(rb"(?:Xing|Info)...(.)....(....)", re.DOTALL)
_HAS_FRAMES, _HAS_BYTES = 1, 2
_MAX_JUNK = 1 << 16  # bytes
_ENDLESS = 1 << 24  # frames: several days


def first_frame(data: bytes, place: int) -> int:
    """Where the frames begin, after any junk at `place`. If none do, `place`."""
    frame = _LAYER_3_FRAME.search(data, place, place + _MAX_JUNK)
    return frame.start() if frame else place


def with_open_length(data: bytes, rate: int) -> bytes | None:
    """The MP3 `data` behind a new first frame that claims days of audio at `rate` Hz.

    None if the length that it states is sound.
    """
    frame = _LAYER_3_FRAME.search(data, start := tags.after_id3(data), start + _MAX_JUNK)
    if frame is None or (frame.start() > start and any(data[start : frame.start()])):
        return data  # layer I or II, whose constant bit rate makes the guess long enough
    frames = memoryview(data)[frame.start() :]
    if tag := _LENGTH_TAG.search(frames, 0, 64):
        flags, stated_bytes = tag[1][0], int.from_bytes(tag[2], "big")
        # Files joined end to end state only the first one's length.
        is_joined = flags & _HAS_BYTES and not tags.is_trailer(data, frame.start() + stated_bytes)
        if flags & _HAS_FRAMES and not is_joined:
            return None
    return _length_frame(frame[0], rate) + frames


def _length_frame(header: bytes, rate: int) -> bytes:
    is_mpeg_1, is_mono = rate >= 32_000, header[3] >> 6 == 3
    # No checksum, no padding, and the ninth bit rate: 128 kbit/s in MPEG-1, otherwise 80.
    header = bytes([header[0], header[1] | 1, 0x90 | header[2] & 0x0C, header[3]])
    size = 144 * 128_000 // rate if is_mpeg_1 else 72 * 80_000 // rate
    side_information = (17 if is_mono else 32) if is_mpeg_1 else (9 if is_mono else 17)
    tag = b"Xing" + _HAS_FRAMES.to_bytes(4, "big") + _ENDLESS.to_bytes(4, "big")
    return (header + bytes(side_information) + tag).ljust(size, b"\0")
