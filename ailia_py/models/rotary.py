"""Rotary position embedding."""

import math

import torch
from torch import Tensor, nn

from ailia_kernels import Rotation
from ailia_py.errors import UnsupportedError

from .config import Hyperparameters
from .renamed import keeps_old_keywords
from .weights import Weights

__all__ = ["Rotary", "rotary_from", "yarn_gain"]

_LARGEST_HEAD = 1 << 16


class Rotary(nn.Module):
    """Positions to the cosines and sines that turn queries and keys."""

    frequency_bits: Tensor

    def __init__(self, frequencies: Tensor, interleaved: bool = False, gain: float = 1.0) -> None:
        super().__init__()
        # Held as integers, which `.to(torch.bfloat16)` leaves alone: angles need float32.
        self.register_buffer("frequency_bits", frequencies.view(torch.int32), persistent=False)
        self.interleaved, self.gain = interleaved, gain

    def forward(self, positions: Tensor) -> Rotation:
        angles = self.per_pair(positions) * self.frequency_bits.view(torch.float32)
        cos, sin = angles.cos(), angles.sin()
        if self.gain != 1:  # long-context scalings sharpen attention
            cos, sin = cos * self.gain, sin * self.gain
        return Rotation(cos, sin, self.interleaved)

    def per_pair(self, positions: Tensor) -> Tensor:
        """The position that each pair turns by, [..., pairs], or [..., 1] if they share one."""
        return positions.unsqueeze(-1)

    def still(self) -> "Rotary":
        """One of this size that turns nothing, for layers without positions (NoPE)."""
        return Rotary(torch.zeros_like(self.frequency_bits, dtype=torch.float32), self.interleaved)


@keeps_old_keywords
def rotary_from(
    hparams: Hyperparameters,
    weights: Weights,
    head_size: int,
    *,
    local: bool = False,
    interleaved: bool = False,
    divisors: str = "rope_freqs",
    rounds_ramp: bool = True,
) -> Rotary:
    """The rotary of a model's global layers, or of its sliding ones, which are never scaled.

    `divisors` names the tensor that slows each frequency, if the file has it. With `rounds_ramp`,
    YaRN's ramp starts and ends at whole pairs.
    """
    suffix = "_swa" if local else ""
    if head_size > _LARGEST_HEAD:  # no tensor bounds it where no layer has this rotary
        raise hparams.broken(f"attention.key_length{suffix}", f"{head_size}, too large for a head")
    size = hparams.count(f"rope.dimension_count{suffix}", head_size)
    if size % 2 or size > head_size:
        raise hparams.broken(f"rope.dimension_count{suffix}", f"{size}, for heads of {head_size}")
    if (base := hparams.real(f"rope.freq_base{suffix}", 10000.0)) < 1:
        raise hparams.broken(f"rope.freq_base{suffix}", f"{base}, not 1 or more")
    frequencies = 1 / base ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    frequencies = frequencies.to(weights.device)
    if local:
        return Rotary(frequencies, interleaved)
    if f"{divisors}.weight" in weights:
        frequencies /= weights.tensor(f"{divisors}.weight", torch.float32, (size // 2,))
    scaling = hparams.get("rope.scaling.type", "linear")
    factor = hparams.real("rope.scaling.factor", 0.0) or 1
    gain = hparams.real("rope.scaling.attn_factor", 1.0, most=100)
    if scaling == "linear":
        frequencies /= factor
    elif scaling == "yarn":
        ramp = _yarn_ramp(hparams, size, base, rounds_ramp).to(frequencies)
        frequencies = frequencies.lerp(frequencies / factor, ramp)
        gain *= _stated_yarn_gain(hparams, factor)
    elif scaling not in ("none", "longrope"):
        raise UnsupportedError(
            f"rotary scaling {scaling!r:.60} is not supported; none, linear, yarn and longrope are"
        )
    return Rotary(frequencies, interleaved, gain)


def yarn_gain(factor: float, multiplier: float = 1.0) -> float:
    """What YaRN multiplies queries and keys by, for a context that is `factor` times longer."""
    return 1 + 0.1 * multiplier * math.log(max(factor, 1))


def _stated_yarn_gain(hparams: Hyperparameters, factor: float) -> float:
    """One key stands for transformers' whole gain, and for vLLM's multiplier of the usual one.

    So only values that can mean just one thing are taken.
    """
    key, usual = "rope.scaling.yarn_attn_factor", yarn_gain(factor)
    stated = hparams.real(key, 1.0)
    for value, gain in ((1, usual), (usual, usual), (1 / usual, 1)):
        if math.isclose(stated, value, rel_tol=1e-4):
            return gain
    raise UnsupportedError(
        f"{hparams.file.path.name}: {hparams.architecture}.{key} is {stated:.6g}, which may "
        f"replace YaRN's gain of {usual:.6g} or multiply it"
    )


def _yarn_ramp(hparams: Hyperparameters, size: int, base: float, rounded: bool) -> Tensor:
    """From 0 for pairs that turn `beta_fast` times in the trained context, to 1 at `beta_slow`."""
    if base <= 1:
        raise hparams.broken("rope.freq_base", f"{base}, and YaRN needs more than 1")
    context = hparams.count("rope.scaling.original_context_length", hparams.count("context_length"))

    def pair(key: str, default: float) -> float:
        if not 1e-6 < (turns := hparams.real(f"rope.scaling.{key}", default)) < 1e6:
            raise hparams.broken(f"rope.scaling.{key}", f"{turns}, not a number of turns")
        return size / 2 * math.log(context / (turns * math.tau), base)

    fast, slow = pair("yarn_beta_fast", 32.0), pair("yarn_beta_slow", 1.0)
    if rounded:
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, size - 1)
    return ((torch.arange(size // 2) - first) / max(last - first, 1e-3)).clamp(0, 1)
