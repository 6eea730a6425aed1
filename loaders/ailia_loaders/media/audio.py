"""Audio from files, buffers and arrays, as mono at 16 kHz in [-1, 1], piece by piece.

PyTorch is imported only to decode, so that a history can be checked without it.
"""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from fractions import Fraction
from functools import partial
from operator import itemgetter
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

import numpy as np

from ailia_loaders.errors import AiliaError, InvalidInputError, UnsupportedError
from ailia_loaders.media import arrays, containers, ogg, sndfile
from ailia_loaders.media.content import NEEDS_EXTRA, Content, Encoded, digest_of, read_content

if TYPE_CHECKING:
    import torch

    from ailia_loaders.media import ffmpeg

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

_FORMAT_NAMES = "WAV, MP3, FLAC, Ogg, M4A, WebM, AAC, AMR, AIFF or CAF"
_MAX_PEAK = 100.0  # float audio may overshoot 1.0, but this far it is on an integer scale
_ZERO_CROSSINGS = 16  # of the resampling filter, on each side

_Block = tuple[int, np.ndarray]  # the rate, and [frames, channels]


@dataclass(frozen=True)
class AudioMedia:
    """A recording that is held as it came, and decoded when needed."""

    kind: ClassVar[Literal["audio"]] = "audio"
    digest: str
    samples: int  # at 16 kHz
    _blocks: Callable[[], Iterator[torch.Tensor]] = field(repr=False, compare=False)
    path: Path | None = field(default=None, compare=False)  # if it was read from a file
    content: Content | None = field(default=None, repr=False, compare=False)  # if it came encoded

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


AudioSource = Encoded | tuple[Any, Any] | Mapping[str, Any] | AudioMedia


def open_audio(source: AudioSource) -> AudioMedia:
    """Open `source`: a path, a file's bytes or `(waveform, rate)`. The bytes decide the format.

    A waveform is an array or a tensor with one axis, or with two of which the shorter is the
    channels. `rate` is in Hz. The two may come in the other order, or as the `datasets`
    library gives them.
    """
    if isinstance(source, AudioMedia):
        return source
    if pair := arrays.waveform_and_rate(source):
        return _from_waveform(*pair)
    content = read_content("audio", cast(Encoded, source), MAX_BYTES)
    audio = _describe(content, digest_of("audio", content.data), partial(_read_blocks, content))
    return replace(audio, content=content)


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


def _describe(content: Content, digest: str, blocks: Callable[[], Iterable[_Block]]) -> AudioMedia:
    """Counts the samples by decoding them, since a header may state too few, too many or none."""
    lengths, seconds = [], 0.0
    for rate, run in itertools.groupby(blocks(), itemgetter(0)):
        if rate > MAX_RATE:
            raise InvalidInputError(f"{content.name} has {rate:,} Hz; the limit is {MAX_RATE:,}")
        frames = 0
        for _, block in run:
            frames += len(block)
            _check_duration(content, seconds + frames / rate)
        seconds += frames / rate
        lengths.append(max(1, round(frames * _resampling_ratio(rate))))
    if not lengths:
        raise content.undecodable("it holds no samples")
    signal = partial(_mono_16k, content, blocks, lengths)
    return AudioMedia(digest, sum(lengths), signal, content.path)


def _check_duration(content: Content, seconds: float) -> None:
    if seconds > MAX_SECONDS:
        raise InvalidInputError(f"{content.name} lasts more than the limit of {MAX_SECONDS:,} s")


def _read_blocks(content: Content) -> Iterator[_Block]:
    try:
        for data in containers.joined_files(content.data):
            recording = _open_recording(data)
            _check_duration(content, recording.stated_seconds)
            yield from recording.blocks()
    except AiliaError:
        raise
    except ValueError as error:
        raise content.undecodable(error) from error


def _open_recording(data: bytes) -> sndfile.Recording | ffmpeg.Recording:
    """libsndfile comes first, so that the extra changes nothing about what is read without it."""
    data = containers.with_true_size(data)
    if data.startswith(ogg.MAGIC):
        ogg.check_pages(data)
    if recording := sndfile.Recording.open(data):
        return recording
    try:
        from ailia_loaders.media import ffmpeg
    except ImportError as error:
        cause = "it is not valid WAV, MP3, FLAC, Vorbis or Opus data, and M4A, WebM and others"
        raise ValueError(f"{cause} {NEEDS_EXTRA}") from error
    if track := ffmpeg.Recording.open(data):
        return track
    if data.startswith(b"ftyp", 4):  # a recorder writes the index last
        raise ValueError("it begins as M4A or MP4 does, but is damaged or cut off")
    raise ValueError(f"it is not valid {_FORMAT_NAMES} data")


def _from_waveform(waveform: Any, rate: Any) -> AudioMedia:
    if not isinstance(rate, numbers.Real) or not 0 < float(rate) < math.inf or rate % 1:
        raise InvalidInputError("in (waveform, rate), the rate must be a positive whole number")
    content = Content("audio", b"")
    try:
        array = arrays.as_array(waveform)
    except ValueError as error:
        raise content.undecodable(f"the waveform is not an array ({error})") from error
    array = array[0] if array.ndim == 3 and len(array) == 1 else array  # a batch of one
    if array.ndim not in (1, 2):
        raise content.undecodable(f"a waveform has one or two axes, not shape {array.shape}")
    if array.size == 0:
        raise content.undecodable("it holds no samples")
    array = array.reshape(len(array), -1)
    if array.shape[0] < array.shape[1]:  # the shorter axis is the channels
        array = array.T
    if array.dtype.kind != "f" and (array.dtype.kind not in "iu" or array.itemsize > 4):
        raise content.undecodable(
            f"samples must be floats or 8- to 32-bit integers, not {array.dtype}"
        )
    signal = _to_unit_range(array).mean(axis=1, keepdims=True)
    hertz = int(float(rate))
    sections = math.ceil(len(signal) / min(sndfile.BLOCK_VALUES, 10 * hertz))
    digest = digest_of(f"waveform {hertz}", signal.tobytes())
    blocks = [(hertz, block) for block in np.array_split(signal, sections)]
    return _describe(content, digest, blocks.copy)


def _to_unit_range(samples: np.ndarray) -> np.ndarray:
    """Floats as float32, and integers scaled by their type's range."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    half = 2.0 ** (8 * samples.itemsize - 1)
    return samples.astype(np.float32) / half - (samples.dtype.kind == "u")


def _mono_16k(
    content: Content, blocks: Callable[[], Iterable[_Block]], lengths: list[int]
) -> Iterator[torch.Tensor]:
    """`lengths` has the samples to give for each run of blocks that share a rate."""
    import torch

    def mono(block: np.ndarray) -> torch.Tensor:
        block = _to_unit_range(block)
        peak = np.abs(block).max()
        if not peak <= _MAX_PEAK:  # also true for NaN
            raise content.undecodable(f"float samples belong in [-1, 1], but one is {peak:g}")
        return torch.from_numpy(block).mean(dim=1)

    runs = itertools.groupby(blocks(), itemgetter(0))
    for (rate, run), missing in zip(runs, lengths, strict=True):
        signal, ratio = (mono(block) for _, block in run), _resampling_ratio(rate)
        for block in signal if ratio == 1 else _resample(signal, ratio):
            yield block[:missing]
            missing = max(0, missing - len(block))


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
