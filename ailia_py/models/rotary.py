"""Rotary position embedding."""

import torch
from torch import Tensor, nn

from ailia_kernels import Rotation
from ailia_py.errors import UnsupportedError

from .config import Hyperparameters
from .weights import Weights

__all__ = ["Rotary", "rotary_from"]


class Rotary(nn.Module):
    """Positions to the cosines and sines that turn queries and keys."""

    frequency_bits: Tensor

    def __init__(self, frequencies: Tensor, interleaved: bool = False) -> None:
        super().__init__()
        # Held as integers, which `.to(torch.bfloat16)` leaves alone: angles need float32.
        self.register_buffer("frequency_bits", frequencies.view(torch.int32), persistent=False)
        self.interleaved = interleaved

    def forward(self, positions: Tensor) -> Rotation:
        angles = positions.unsqueeze(-1) * self.frequency_bits.view(torch.float32)
        return Rotation(angles.cos(), angles.sin(), self.interleaved)


def rotary_from(
    keys: Hyperparameters,
    weights: Weights,
    head_size: int,
    *,
    local: bool = False,
    interleaved: bool = False,
) -> Rotary:
    """The rotary of a model's global layers, or of its sliding ones, which are never scaled."""
    suffix = "_swa" if local else ""
    size = keys.count(f"rope.dimension_count{suffix}", head_size)
    if size % 2 or size > head_size:
        raise keys.broken(f"rope.dimension_count{suffix}", f"{size}, for heads of {head_size}")
    base = keys.real(f"rope.freq_base{suffix}", 10000.0)
    frequencies = 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies = frequencies.to(weights.device)
    if local:
        return Rotary(frequencies, interleaved)
    if "rope_freqs.weight" in weights:
        frequencies /= weights.tensor("rope_freqs.weight", torch.float32, (size // 2,))
    scaling = keys.get("rope.scaling.type", "linear")
    if scaling == "linear":
        frequencies /= keys.real("rope.scaling.factor", 0.0) or 1
    elif scaling != "none":
        raise UnsupportedError(f"rotary scaling {scaling!r} is not supported; none and linear are")
    return Rotary(frequencies, interleaved)
