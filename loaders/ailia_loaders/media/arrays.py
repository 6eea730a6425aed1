"""Pictures and sounds as Python libraries hold them: NumPy arrays, tensors and their wrappers."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ailia_loaders.errors import InvalidInputError

__all__ = ["RATE_KEYS", "as_array", "image_of", "is_array", "pixel_grid", "waveform_and_rate"]

RATE_KEYS = ("sampling_rate", "sample_rate")

_WAVEFORM_KEYS = ("array", "raw", "waveform")  # of datasets, transformers' pipelines and pyannote
_CHANNELS = (1, 2, 3, 4)  # grey or RGB, each with or without alpha
_OVERSHOOT = 0.1  # of the range, as bicubic resizing or added noise leaves; it is clipped
_DARKEST = 16  # floats on the scale of 255 reach this; standardized ones stay far below


def is_array(value: object) -> bool:
    """Whether it is a NumPy array or a tensor. Does not import PyTorch."""
    torch = sys.modules.get("torch")
    return isinstance(value, np.ndarray if torch is None else np.ndarray | torch.Tensor)


def as_array(value: Any) -> np.ndarray:
    """A tensor of any device and type, or whatever NumPy reads."""
    if is_array(value) and not isinstance(value, np.ndarray):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # NumPy has no bfloat16
    return np.asarray(value)


def pixel_grid(source: Any) -> np.ndarray:
    """[height, width, channels], from channels first, last or absent, and a batch of one."""
    array = as_array(source)
    shape = list(array.shape)
    if array.ndim == 4 and len(array) != 1:
        raise InvalidInputError(
            f"an array shaped {shape} is a batch or a video; give each image a part of its own"
        )
    array = array[0] if array.ndim == 4 else array
    if array.ndim == 2:
        return array[..., None]
    first, last = (array.ndim == 3 and array.shape[axis] in _CHANNELS for axis in (0, -1))
    if first and last:
        raise InvalidInputError(
            f"an image shaped {shape} could have its channels first or last; pass a PIL image"
        )
    if not (first or last):
        raise InvalidInputError(
            "an image is [height, width], or has 1 to 4 channels before or after those, "
            f"but this array is shaped {shape}"
        )
    return array if last else array.transpose(1, 2, 0)


def image_of(grid: np.ndarray) -> Image.Image:
    """A `pixel_grid` as the image that a PNG of it would hold."""
    if grid.dtype.kind == "u" and grid.itemsize == 2:
        pixels = _from_16_bits(grid)
    elif grid.dtype == np.uint8:
        pixels = grid
    else:
        white = _white_of(grid)
        pixels = (grid.astype(np.float32) * (255 / white)).round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def _from_16_bits(grid: np.ndarray) -> np.ndarray:
    if 0 < (peak := grid.max()) <= 255:
        raise InvalidInputError(
            f"uint16 pixels reach only {peak}, so they may be 8-bit ones; convert them to uint8"
        )
    # Pillow keeps 16 bits for grey alone, and reads the high bytes of other files.
    return grid.astype(np.uint16) if grid.shape[-1] == 1 else (grid >> 8).astype(np.uint8)


def _white_of(grid: np.ndarray) -> int:
    """The value of white, in a type that does not say."""
    if grid.dtype.kind == "b":
        return 1
    if grid.dtype.kind not in "iuf":
        raise InvalidInputError(f"pixels must be integers or floats, not {grid.dtype}")
    low, high = float(grid.min()), float(grid.max())
    if not np.isfinite([low, high]).all():
        raise InvalidInputError("the image has pixels that are NaN or infinite")
    if grid.dtype.kind != "f":
        if low >= 0 and high <= 255 and high != 1:
            return 255
        cause = "may be a mask, or nearly black" if (low, high) in ((0, 1), (1, 1)) else "overflow"
        raise InvalidInputError(
            f"{grid.dtype} pixels from {low:g} to {high:g} {cause} as 8-bit ones; "
            "pass uint8, or floats from 0 to 1"
        )
    white = 255 if high >= _DARKEST else 1
    if -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white:
        return white
    advice = "undo their normalization" if low < 0 else "scale them"
    raise InvalidInputError(
        f"float pixels run from 0 to 1 or to 255, but these from {low:.3g} to {high:.3g}; {advice}"
    )


def waveform_and_rate(source: Any) -> tuple[Any, Any] | None:
    """From a pair in either order, a dictionary or torchcodec's objects. None for anything else."""
    if hasattr(source, "get_all_samples"):  # an AudioDecoder, as a column of `datasets` gives
        source = source.get_all_samples()
    if hasattr(source, "sample_rate") and is_array(getattr(source, "data", None)):
        return source.data, source.sample_rate
    if isinstance(source, Mapping):
        waveforms, rates = (
            [source[key] for key in keys if source.get(key) is not None]
            for keys in (_WAVEFORM_KEYS, RATE_KEYS)
        )
        if len(waveforms) != 1 or len(rates) != 1:
            raise InvalidInputError(
                f"a dictionary of audio has 'array' and 'sampling_rate', not {list(source)!r:.100}"
            )
        return waveforms[0], rates[0]
    if isinstance(source, tuple | list) and len(source) == 2:
        first, second = source
        # SciPy and Gradio put the rate first.
        return (second, first) if isinstance(first, numbers.Real) else (first, second)
    if is_array(source) or isinstance(source, list):
        raise InvalidInputError("a waveform needs its sample rate: pass (waveform, rate)")
    return None
