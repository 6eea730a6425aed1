"""M4A, WebM and whatever else libsndfile lacks, through the FFmpeg in PyAV.

FFmpeg steps over damage and takes a cut for the end, so each container has its check.
"""

import io
from collections.abc import Iterator
from typing import Any

import av
import numpy as np

from ailia_loaders.media import tags

__all__ = ["Recording"]

# FFmpeg also knows playlists and scripts, which name other files and addresses.
_OPTIONS = {
    "format_whitelist": "wav,w64,aiff,caf,mp3,aac,amr,ogg,mov,matroska",
    "protocol_whitelist": "none",
}
# A tag that is not UTF-8 is no fault. From version 19 PyAV agrees, and has dropped the argument.
_LENIENT_TAGS: dict[str, Any] = {}
if int(av.__version__.partition(".")[0]) < 19:
    _LENIENT_TAGS["metadata_errors"] = "ignore"
_MAX_FRAME_BYTES = 4096  # of MP3 or AAC
_MAX_FRAMING_BYTES = 64  # between two packets of a sound file
_CLOCK_ROUNDING = 0.005  # seconds
_CODEC_DELAY = 0.07  # seconds, which a stated length may count


class Recording:
    """The audio track of one file that a player would choose."""

    def __init__(self, data: bytes, container: av.container.InputContainer) -> None:
        tracks = [track for track in container.streams.audio if track.codec_context]
        if not tracks:
            container.close()
            raise ValueError("it has no audio track in a known codec")
        self._data, self._container = data, container
        self._track = max(
            tracks, key=lambda each: av.stream.Disposition.default in each.disposition
        )
        self._format = container.format.name.split(",")[0]
        self.stated_seconds = self._stated_seconds()

    @classmethod
    def open(cls, data: bytes) -> "Recording | None":
        """None if `data` is in none of the allowed containers."""
        try:
            file = io.BytesIO(data)
            container = av.open(file, "r", container_options=_OPTIONS, **_LENIENT_TAGS)
        except (av.FFmpegError, OSError, OverflowError):
            return None
        return cls(data, container)

    def blocks(self) -> Iterator[tuple[int, np.ndarray]]:
        """The rate, and `[frames, channels]` in the codec's own type."""
        with self._container:
            options = {"err_detect": "crccheck+explode"}
            if self._track.codec_context.name == "alac":  # has no padding, yet CAF would trim it
                options["flags2"] = "+skip_manual"
            self._track.codec_context.options = options
            try:
                for frame in self._mp3_frames() if self._format == "mp3" else self._frames():
                    samples = frame.to_ndarray()
                    is_planar = frame.format.is_planar
                    samples = samples.T if is_planar else samples.reshape(frame.samples, -1)
                    yield frame.sample_rate, samples
            except (av.FFmpegError, OSError, OverflowError) as error:
                cause = getattr(error, "strerror", error)
                raise ValueError(f"it is damaged or cut off ({cause})") from error

    def _stated_seconds(self) -> float:
        """Only what the file says, or 0: for other formats FFmpeg guesses from the bit rate."""
        track = self._track
        if self._format in ("mov", "caf") and track.duration and track.time_base:
            return float(track.duration * track.time_base)
        if self._format == "matroska" and track.duration is None:
            return (self._container.duration or 0) / av.time_base
        return 0

    def _frames(self) -> Iterator[av.AudioFrame]:
        for packet in self._aac_packets() if self._format == "aac" else self._timed_packets():
            yield from self._track.decode(packet)
        yield from self._track.decode(None)

    def _packets(self) -> Iterator[av.Packet]:
        return (packet for packet in self._container.demux() if packet.size)

    def _timed_packets(self) -> Iterator[av.Packet]:
        """The track's packets, which must leave no gap and last as long as the file states."""
        is_matroska, place, has_skipped_bytes = self._format == "matroska", 0, False
        reached = longest = 0.0  # the time of the track, and of any track
        for packet in self._packets():
            unit = float(packet.time_base or 0)
            start = reached if packet.pts is None else packet.pts * unit
            end = start + (packet.duration or 0) * unit
            has_skipped_bytes |= place > 0 and (packet.pos or 0) - place > _MAX_FRAMING_BYTES
            place, longest = max(place, packet.pos or 0) + packet.size, max(longest, end)
            if packet.stream.index != self._track.index:
                continue
            # A pause skips time alone, and an index bytes alone.
            if is_matroska and has_skipped_bytes and start - reached > _CLOCK_ROUNDING:
                raise ValueError(f"it is damaged after {reached:.2f} s")
            reached, has_skipped_bytes = max(reached, end), False
            yield packet
        reached = longest if is_matroska else reached  # which states its longest track's length
        if reached < self.stated_seconds - _CODEC_DELAY:
            raise ValueError(
                f"it is cut off after {reached:.2f} of its {self.stated_seconds:.2f} s"
            )

    def _aac_packets(self) -> Iterator[av.Packet]:
        """Bare AAC has neither clock nor length, but nothing belongs between its packets."""
        data, place = self._data, 0
        for packet in self._packets():
            if data.startswith(b"TAG", place):
                place += tags.ID3V1_BYTES
            # A capture of a live stream begins and ends within a frame.
            slack = 0 if place else _MAX_FRAME_BYTES
            found = data.find(bytes(packet), place, place + slack + packet.size)
            if found < 0:
                raise ValueError(f"it is damaged at byte {place:,}")
            place = found + packet.size
            if place == len(data) and packet.is_corrupt:
                return
            yield packet
        if len(data) - place > _MAX_FRAMING_BYTES and not tags.is_trailer(data, place):
            raise ValueError(f"it is damaged at byte {place:,}")

    def _mp3_frames(self) -> Iterator[av.AudioFrame]:
        """A capture of a live stream, which begins and ends within a frame."""
        has_begun, lost = False, 0
        for packet in self._packets():
            try:
                frames = self._track.decode(packet)
            except av.InvalidDataError:
                if (lost := lost + packet.size) > _MAX_FRAME_BYTES:
                    raise
                continue
            if lost and has_begun:
                raise ValueError("it is damaged between two frames")
            has_begun, lost = True, 0
            yield from frames
