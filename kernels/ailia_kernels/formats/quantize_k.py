"""Quick quantizers for Q4_K, Q5_K and Q6_K, where all weights matter alike.

A block of 256 weights is cut into groups. Each group has a small integer scale (and, in Q4_K and
Q5_K, an offset) that multiplies one float16 of the block. We try several grids for each group,
refit each by least squares and keep the best; then we round the scales, and the weights to them.

Groups are laid out as columns, [weights of a group, groups], so that every operation, the sums
included, runs along contiguous memory.
"""

import torch
from torch import Tensor

from .quantize_packing import Scales, pack_q4_k, pack_q5_k, pack_q6_k

__all__ = ["peak", "quantize_q4_k", "quantize_q5_k", "quantize_q6_k", "reciprocal", "to_half"]

_TINY = 1e-30
_SMALLEST_HALF = 2.0**-24

# Grids for Q4_K and Q5_K: by how many steps a group's (lowest, highest) value overshoots the ends.
_OVERSHOOTS = ((0.0, 0.0), (0.4, 0.4), (0.4, -0.2), (-0.2, 0.4), (-0.3, -0.3), (0.2, 0.2))
# Grids for Q6_K: the level, negated, on which a group's largest magnitude lands.
_PEAK_LEVELS = (32.3, 32.0, 31.7, 31.3, 31.0, 30.7, 30.0, 29.0)


def quantize_q4_k(blocks: Tensor) -> Tensor:
    """float32 `blocks` [n, 256] as Q4_K, uint8 [n, 144]."""
    return pack_q4_k(*_fit_with_offsets(blocks, top=15))


def quantize_q5_k(blocks: Tensor) -> Tensor:
    """float32 `blocks` [n, 256] as Q5_K, uint8 [n, 176]."""
    return pack_q5_k(*_fit_with_offsets(blocks, top=31))


def quantize_q6_k(blocks: Tensor) -> Tensor:
    """float32 `blocks` [n, 256] as Q6_K, uint8 [n, 210]."""
    x = blocks.view(-1, 16).T.contiguous()
    scale = _search_scale(x).view(-1, 16)
    unit = to_half(peak(scale, dim=1)[:, None] / -128)
    multiple = (scale * reciprocal(unit.float())).round_().clamp_(-128, 127)
    levels = (x * reciprocal(multiple * unit.float()).view(-1)).round_().clamp_(-32, 31).add_(32)
    return pack_q6_k(levels.to(torch.uint8).T.contiguous(), Scales(unit, multiple.to(torch.int8)))


def _search_scale(x: Tensor) -> Tensor:
    """For each column, a scale such that x ≈ scale · level, with levels in -32..31."""
    normalized = x * reciprocal(-peak(x, dim=0))
    levels, product = torch.empty_like(x), torch.empty_like(x)
    scales, gains = [], []
    for peak_level in _PEAK_LEVELS:
        torch.mul(normalized, peak_level, out=levels).round_().clamp_(-32, 31)
        correlation = torch.mul(levels, x, out=product).sum(0)
        scales.append(correlation / levels.square_().sum(0).clamp_(min=1))
        gains.append(scales[-1] * correlation)  # the squared error is Σx² less this
    return _best(gains, scales)[0]


def _fit_with_offsets(blocks: Tensor, top: int) -> tuple[Tensor, Scales, Scales]:
    """Each block's levels in 0..top, its scales and its offsets: x ≈ scale · level - offset."""
    x = blocks.view(-1, 32).T.contiguous()
    scale, offset = _search_scale_and_offset(x, top)
    scale_unit, scales = _to_six_bits(scale)
    offset_unit, offsets = _to_six_bits(offset)
    scale, offset = (scales * scale_unit.float()).view(-1), (offsets * offset_unit.float()).view(-1)
    levels = (x + offset).mul_(reciprocal(scale)).round_().clamp_(0, top)
    codes = levels.to(torch.uint8).T.contiguous()
    return codes, Scales(scale_unit, scales), Scales(offset_unit, offsets)


def _search_scale_and_offset(x: Tensor, top: int) -> tuple[Tensor, ...]:
    lowest = x.amin(0).clamp_(max=0)  # the format has no negative offsets
    normalized = (x - lowest).mul_(reciprocal(x.amax(0) - lowest))
    size, sum_x = len(x), x.sum(0)
    levels, product = torch.empty_like(x), torch.empty_like(x)
    scales, offsets, gains = [], [], []
    for below, above in _OVERSHOOTS:
        torch.mul(normalized, top + below + above, out=levels).sub_(below).round_().clamp_(0, top)
        sum_l = levels.sum(0)
        sum_lx = torch.mul(levels, x, out=product).sum(0)
        sum_ll = levels.square_().sum(0)
        # Sums of small integers are exact, so a determinant under 1 is 0: all levels are equal.
        determinant = size * sum_ll - sum_l * sum_l
        slope = (size * sum_lx - sum_l * sum_x) / determinant.clamp(min=1) * determinant.sign()
        offset = ((slope * sum_l - sum_x) / size).clamp_(min=0)
        scale = ((sum_lx + offset * sum_l) / sum_ll.clamp_(min=1)).clamp_(min=0)
        scales.append(scale)
        offsets.append(offset)
        gains.append(scale * sum_lx - offset * sum_x)  # the squared error is Σx² less this
    return _best(gains, scales, offsets)


def _best(gains: list[Tensor], *candidates: list[Tensor]) -> tuple[Tensor, ...]:
    """From each list of candidates, column by column, the one with the highest gain."""
    winner = torch.stack(gains).max(0, keepdim=True).indices
    return tuple(torch.stack(values).gather(0, winner)[0] for values in candidates)


def _to_six_bits(values: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's eight values as one float16 unit and eight multiples of it."""
    values = values.view(-1, 8)
    unit = to_half(values.amax(1, keepdim=True) / 63)
    return unit, (values * reciprocal(unit.float())).round_().clamp_(0, 63).to(torch.uint8)


def to_half(unit: Tensor) -> Tensor:
    """Rounds subnormal units away from zero: they are coarse, and too small a unit clips scales."""
    outward = (unit.abs() / _SMALLEST_HALF).ceil_().mul_(_SMALLEST_HALF).copysign(unit)
    return outward.half()


def peak(values: Tensor, dim: int) -> Tensor:
    """The value of largest magnitude, with its sign."""
    lowest, highest = values.amin(dim), values.amax(dim)
    return torch.where(highest > -lowest, highest, lowest)


def reciprocal(values: Tensor) -> Tensor:
    """1 / `values`, or 0 where they are too small to divide by."""
    return torch.where(values.abs() > _TINY, 1 / values, 0)
