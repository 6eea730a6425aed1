"""Audio from files, buffers and arrays, as mono at 16 kHz in [-1, 1], piece by piece.

PyTorch is imported only to decode, so that a history can be checked without it.
"""

from __future__ import annotations

import io
import itertools
import math
import numbers
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np
import soundfile

from ailia_loaders.errors import InvalidInputError, UnsupportedError
from ailia_loaders.media import mp3
from ailia_loaders.media.content import Content, Encoded, digest_of, read_content

if TYPE_CHECKING:
    import torch

__all__ = [
    "MAX_BYTES",
    "MAX_SECONDS",
    "SAMPLE_RATE",
    "AudioMedia",
    "AudioSource",
    "import_torchaudio",
    "open_audio",
]

SAMPLE_RATE = 16_000
MAX_SECONDS = 2 * 3600  # Gemma 4's whole context of 131,072 positions holds 87 minutes
MAX_BYTES = 2 << 30
MAX_RATE = 1_000_000

_BLOCK_VALUES = 1 << 18
_UNKNOWN_LENGTH = 2**63 - 1  # what libsndfile reports for a FLAC or Ogg stream
_MAX_PEAK = 100.0  # float audio may overshoot 1.0, but this far it is on an integer scale
_ZERO_CROSSINGS = 16  # of the resampling filter, on each side


@dataclass(frozen=True)
class AudioMedia:
    """A recording that is not yet decoded."""

    kind: ClassVar[Literal["audio"]] = "audio"
    digest: str
    samples: int  # at 16 kHz
    _blocks: Callable[[], Iterator[torch.Tensor]] = field(repr=False, compare=False)

    @property
    def seconds(self) -> float:
        return self.samples / SAMPLE_RATE

    def pieces(self, size: int) -> Iterator[torch.Tensor]:
        """The signal in pieces of `size` samples and a shorter last one, decoded as needed."""
        import torch

        blocks = self._blocks()
        pending = torch.zeros(0, dtype=torch.float32, device="cpu")
        for start in range(0, self.samples, size):
            wanted = min(size, self.samples - start)
            parts = [pending]
            missing = wanted - len(pending)
            while missing > 0:
                parts.append(next(blocks))
                missing -= len(parts[-1])
            joined = torch.cat(parts)
            pending = joined[wanted:]
            yield joined[:wanted].clamp(-1, 1)

    def decode(self) -> torch.Tensor:
        """The whole signal, float32 `[samples]`."""
        return next(self.pieces(self.samples))


AudioSource = Encoded | tuple[Any, int] | AudioMedia


def open_audio(source: AudioSource) -> AudioMedia:
    """Open `source`: a path, a file's bytes or `(waveform, rate)`. The bytes decide the format.

    A waveform is an array or a tensor with one axis, or with two of which the shorter is the
    channels. `rate` is in Hz.
    """
    if isinstance(source, AudioMedia):
        return source
    if isinstance(source, tuple | list) and len(source) == 2:
        return _from_waveform(*source)
    if isinstance(source, np.ndarray) or _is_tensor(source):
        raise InvalidInputError("a waveform needs its sample rate: pass (waveform, rate)")
    content = read_content("audio", source, MAX_BYTES)
    digest = digest_of("audio", content.data)
    with _open_stream(content) as stream:
        frames, rate, is_mp3 = stream.frames, stream.samplerate, stream.format == "MP3"
    if is_mp3 and (reopened := mp3.with_open_length(content.data, rate)):
        content, frames = replace(content, data=reopened), _UNKNOWN_LENGTH
    if frames == _UNKNOWN_LENGTH:
        frames = _count_frames(content, rate)
    return _describe(content, digest, frames, rate, partial(_read_exactly, content, frames))


def import_torchaudio() -> ModuleType:
    """Imported only for audio, because it does not load beside every build of torch."""
    import torch

    try:
        import torchaudio
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(
            f"audio needs torchaudio, which does not import beside torch {torch.__version__} "
            f"({error}). Install both from one index: a '+cpu' torch needs a '+cpu' torchaudio"
        ) from error
    return torchaudio


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _describe(
    content: Content,
    digest: str,
    frames: int,
    rate: int,
    blocks: Callable[[], Iterable[np.ndarray]],
) -> AudioMedia:
    if frames == 0:
        raise content.undecodable("it holds no samples")
    if rate > MAX_RATE:
        raise InvalidInputError(f"{content.name} has {rate:,} Hz; the limit is {MAX_RATE:,}")
    if frames > MAX_SECONDS * rate:
        raise InvalidInputError(f"{content.name} lasts more than the limit of {MAX_SECONDS:,} s")
    ratio = _resampling_ratio(rate)
    samples = max(1, round(frames * ratio))
    return AudioMedia(digest, samples, partial(_mono_16k, content, blocks, ratio))


class _Stream(soundfile.SoundFile):
    def seekable(self) -> bool:
        # Otherwise soundfile seeks after every read, and seeking garbles the next MP3 frames.
        return False


def _open_stream(content: Content) -> _Stream:
    try:
        return _Stream(io.BytesIO(content.data))
    except soundfile.LibsndfileError as error:
        cause = f"it is not valid WAV, MP3, FLAC or Ogg data ({error.error_string})"
        raise content.undecodable(cause) from error


def _read_blocks(content: Content) -> Iterator[np.ndarray]:
    """Float32 `[frames, channels]`, up to the end of the data."""
    with _open_stream(content) as stream:
        size = min(_BLOCK_VALUES // stream.channels, 10 * stream.samplerate)
        try:
            while len(block := stream.read(size, "float32", always_2d=True)):
                yield block
        except soundfile.LibsndfileError as error:
            raise content.undecodable(f"it is damaged ({error.error_string})") from error


def _read_exactly(content: Content, frames: int) -> Iterator[np.ndarray]:
    found = 0
    for block in _read_blocks(content):
        found += len(block)
        yield block
    if found < frames:
        raise content.undecodable(f"it is cut off after {found:,} of its {frames:,} samples")


def _count_frames(content: Content, rate: int) -> int:
    """For a stream that was written before its length was known."""
    frames = 0
    for block in _read_blocks(content):
        frames += len(block)
        if frames > MAX_SECONDS * rate:
            break
    return frames


def _from_waveform(waveform: Any, rate: Any) -> AudioMedia:
    if not isinstance(rate, numbers.Real) or not 0 < float(rate) < math.inf or rate % 1:
        raise InvalidInputError("in (waveform, rate), the rate must be a positive whole number")
    if _is_tensor(waveform):
        waveform = waveform.detach().cpu()
        waveform = waveform.float() if waveform.is_floating_point() else waveform
    content = Content("audio", b"")
    try:
        array = np.asarray(waveform)
    except ValueError as error:
        raise content.undecodable(f"the waveform is not an array ({error})") from error
    if array.ndim not in (1, 2):
        raise content.undecodable(f"a waveform has one or two axes, not shape {array.shape}")
    if array.size == 0:
        raise content.undecodable("it holds no samples")
    array = array.reshape(len(array), -1)
    if array.shape[0] < array.shape[1]:  # the shorter axis is the channels
        array = array.T
    signal = _to_unit_range(content, array).mean(axis=1, keepdims=True)
    hertz = int(float(rate))
    sections = math.ceil(len(signal) / min(_BLOCK_VALUES, 10 * hertz))
    digest = digest_of(f"waveform {hertz}", signal.tobytes())
    return _describe(content, digest, len(signal), hertz, partial(np.array_split, signal, sections))


def _to_unit_range(content: Content, array: np.ndarray) -> np.ndarray:
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind in "iu" and array.itemsize <= 4:
        half = 2.0 ** (8 * array.itemsize - 1)
        return array.astype(np.float32) / half - (array.dtype.kind == "u")
    raise content.undecodable(f"samples must be floats or 8- to 32-bit integers, not {array.dtype}")


def _mono_16k(
    content: Content, blocks: Callable[[], Iterable[np.ndarray]], ratio: Fraction
) -> Iterator[torch.Tensor]:
    import torch

    def mono(block: np.ndarray) -> torch.Tensor:
        peak = np.abs(block).max()
        if not peak <= _MAX_PEAK:  # also true for NaN
            raise content.undecodable(f"float samples belong in [-1, 1], but one is {peak:g}")
        return torch.from_numpy(block).mean(dim=1)

    signal = map(mono, blocks())
    return signal if ratio == 1 else _resample(signal, ratio)


def _resampling_ratio(rate: int) -> Fraction:
    """Exact for every standard rate, and within 0.05% for any other.

    The filter's size is the product of the two terms: gigabytes for 16,000 / 44,101.
    """
    if rate >= SAMPLE_RATE:
        return Fraction(SAMPLE_RATE, rate).limit_denominator(2000)
    return 1 / Fraction(rate, SAMPLE_RATE).limit_denominator(2000 if rate > 100 else SAMPLE_RATE)


def _resample(blocks: Iterable[torch.Tensor], ratio: Fraction) -> Iterator[torch.Tensor]:
    """Gives what resampling the whole signal would, and then a few samples more."""
    import torch

    step = ratio.denominator  # input samples in one period of the filter
    resample = (
        import_torchaudio()
        .transforms.Resample(step, ratio.numerator, lowpass_filter_width=_ZERO_CROSSINGS)
        .cpu()
    )
    margin = step * math.ceil(resample.width / step)
    pending = torch.zeros(margin, dtype=torch.float32, device="cpu")
    for block in itertools.chain(blocks, [pending.new_zeros(margin + step)]):
        pending = torch.cat([pending, block])
        ready = (len(pending) - 2 * margin) // step * step
        if ready > 0:
            output = resample(pending[: ready + 2 * margin])
            yield output[int(margin * ratio) : int((margin + ready) * ratio)]
            pending = pending[ready:]
