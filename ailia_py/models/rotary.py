"""Rotary position embedding."""

import math

import torch
from torch import Tensor, nn

from ailia_kernels import Rotation
from ailia_py.errors import UnsupportedError

from .config import Hyperparameters
from .renamed import keeps_old_keywords
from .weights import Weights

__all__ = ["Rotary", "rotary_from"]


class Rotary(nn.Module):
    """Positions to the cosines and sines that turn queries and keys."""

    frequency_bits: Tensor

    def __init__(self, frequencies: Tensor, interleaved: bool = False, gain: float = 1.0) -> None:
        super().__init__()
        # Held as integers, which `.to(torch.bfloat16)` leaves alone: angles need float32.
        self.register_buffer("frequency_bits", frequencies.view(torch.int32), persistent=False)
        self.interleaved, self.gain = interleaved, gain

    def forward(self, positions: Tensor) -> Rotation:
        angles = positions.unsqueeze(-1) * self.frequency_bits.view(torch.float32)
        cos, sin = angles.cos(), angles.sin()
        if self.gain != 1:  # long-context scalings sharpen attention
            cos, sin = cos * self.gain, sin * self.gain
        return Rotation(cos, sin, self.interleaved)


@keeps_old_keywords
def rotary_from(
    hparams: Hyperparameters,
    weights: Weights,
    head_size: int,
    *,
    local: bool = False,
    interleaved: bool = False,
    divisors: str = "rope_freqs",
) -> Rotary:
    """The rotary of a model's global layers, or of its sliding ones, which are never scaled.

    `divisors` names the tensor that slows each frequency, if the file has it.
    """
    suffix = "_swa" if local else ""
    size = hparams.count(f"rope.dimension_count{suffix}", head_size)
    if size % 2 or size > head_size:
        raise hparams.broken(f"rope.dimension_count{suffix}", f"{size}, for heads of {head_size}")
    base = hparams.real(f"rope.freq_base{suffix}", 10000.0)
    frequencies = 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies = frequencies.to(weights.device)
    if local:
        return Rotary(frequencies, interleaved)
    if f"{divisors}.weight" in weights:
        frequencies /= weights.tensor(f"{divisors}.weight", torch.float32, (size // 2,))
    scaling = hparams.get("rope.scaling.type", "linear")
    factor = hparams.real("rope.scaling.factor", 0.0) or 1
    gain = hparams.real("rope.scaling.attn_factor", 1.0)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        ramp = _yarn_ramp(hparams, size, base).to(frequencies)
        frequencies = frequencies.lerp(frequencies / factor, ramp)
        gain *= 1 + 0.1 * math.log(max(factor, 1))
    elif scaling not in ("none", "longrope"):
        raise UnsupportedError(
            f"rotary scaling {scaling!r:.60} is not supported; none, linear, yarn and longrope are"
        )
    return Rotary(frequencies, interleaved, gain)


def _yarn_ramp(hparams: Hyperparameters, size: int, base: float) -> Tensor:
    """From 0 for pairs that turn 32 times in the trained context to 1 for those that turn once."""
    if base <= 1:
        raise hparams.broken("rope.freq_base", f"{base}, and YaRN needs more than 1")
    context = hparams.count("rope.scaling.original_context_length", hparams.count("context_length"))
    fast, slow = (size / 2 * math.log(context / (turns * math.tau), base) for turns in (32, 1))
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
    return ((torch.arange(size // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
