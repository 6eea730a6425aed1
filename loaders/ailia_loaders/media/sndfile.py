"""WAV, MP3, FLAC, Ogg and the older plain formats, through libsndfile."""

import io
from collections.abc import Iterator

import numpy as np
import soundfile

from ailia_loaders.media import mp3, tags

__all__ = ["BLOCK_VALUES", "Recording"]

BLOCK_VALUES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1  # what libsndfile reports for a FLAC or Ogg stream
_FLAC_LENGTH = slice(22, 26)  # the low 32 bits, in the first block
_MP3_PADDING_BYTES = 4096  # the last frames hold the encoder's padding, and may stay unread


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, and seeking garbles the next MP3 frames.
        return False


def _without_padding(data: bytes) -> bytes:
    """The MP3 decoder gives up after 1,024 bytes with no frame. Zeros may also end a frame."""
    data = tags.without_trailer(data)
    return data[: len(data.rstrip(b"\0")) + 1000]


def _read(stream: _Stream, size: int, missing: int) -> np.ndarray:
    return stream.read(min(size, missing) if missing > 0 else size, "float32", always_2d=True)


class Recording:
    """One file. libsndfile stops at the length that a file states, so that length is hidden."""

    def __init__(self, data: bytes, stream: soundfile.SoundFile) -> None:
        self._frames = 0 if stream.frames == _UNKNOWN_LENGTH else stream.frames
        if stream.format == "MP3":
            data = _without_padding(data)
            if reopened := mp3.with_open_length(data, stream.samplerate):
                data, self._frames = reopened, 0
        elif stream.format == "FLAC":
            data = data[: _FLAC_LENGTH.start] + bytes(4) + data[_FLAC_LENGTH.stop :]
        self._data = data
        self.stated_seconds = self._frames / stream.samplerate

    @classmethod
    def open(cls, data: bytes) -> "Recording | None":
        """None if libsndfile cannot read `data` whole."""
        try:
            with _Stream(io.BytesIO(data)) as stream:
                is_wrapped_mp3 = stream.subtype.startswith("MPEG") and stream.format != "MP3"
                return None if is_wrapped_mp3 else cls(data, stream)
        except soundfile.LibsndfileError:
            return None

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """The rate, and float32 `[frames, channels]`."""
        file, found = io.BytesIO(self._data), 0
        try:
            with _Stream(file) as stream:
                size = min(BLOCK_VALUES // stream.channels, 10 * stream.samplerate)
                # A read ends at the stated length, since tags after a FLAC are a decoding error.
                while len(block := _read(stream, size, self._frames - found)):
                    found += len(block)
                    yield stream.samplerate, block
                if stream.format == "MP3":
                    self._check_rest(file.tell())
        except soundfile.LibsndfileError as error:
            if not 0 < found == self._frames:
                raise ValueError(f"it is damaged or cut off ({error.error_string})") from error
        if found < self._frames:
            raise ValueError(f"it is cut off after {found:,} of its {self._frames:,} samples")

    def _check_rest(self, place: int) -> None:
        if len(self._data) - place > (_MP3_PADDING_BYTES if self._frames else 0):
            raise ValueError(f"it is damaged, or changes its rate or channels, at byte {place:,}")
