"""The search for the scales that give the least squared error, where columns differ in weight.

Every type here stores weight = scale * level - offset, with one scale and offset for a group of
16 or 32 weights. We round each group to several grids, refit the scale and offset of each by
weighted least squares, round those to what the file can hold, and keep the best.

Matrices are transposed, [groups, weights of a group, rows], so that every operation runs along
contiguous memory, and a weighted sum over a group is a matmul.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import NamedTuple

import torch
from gguf import GGML_QUANT_SIZES, quants
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from . import quantize_packing as packing
from .quantize_k import peak, reciprocal, to_half

__all__ = ["SCHEMES", "SPAN", "Rounded", "Scheme", "quantize_weighted"]

SPAN = 256  # columns that are handled together: one block of a K-quant, or eight small ones
_TILE = 1 << 17  # weights that are searched at a time, so that they stay in cache
_LARGEST_HALF = torch.finfo(torch.float16).max
_LEAST_WEIGHT = 1e-6  # beside a group's largest: float32 sums could not tell less from none
_RIDGE = 1e-4  # holds a refit to its grid where the weights that count share one level


class Rounded(NamedTuple):
    """A transposed matrix. Scales and offsets are values that the file can hold exactly."""

    levels: Tensor  # [columns, rows]
    grids: Tensor  # [1 or 2, groups, rows]: the scales, then the offsets
    units: Tensor  # [1 or 2, blocks, rows]: the float16 of which those are multiples


@dataclass(frozen=True)
class Scheme:
    """What a type can store, and the grids that are tried for it."""

    type: Type
    pack: Callable[..., Tensor]
    group_size: int
    levels: range | tuple[int, ...]
    # The least and most that a scale can be of its block's unit; None if it is a float16 itself.
    multiples: tuple[int, int] | None
    # With offsets: by how many steps a group's lowest and highest value pass the end levels.
    overshoots: tuple[float, ...] = ()
    # Without: the levels on which a group's value of largest magnitude may land.
    peaks: tuple[float, ...] = ()

    @property
    def block_size(self) -> int:
        return GGML_QUANT_SIZES[self.type][0]

    def round_(self, values: Tensor) -> Tensor:
        """Replaces contiguous `values` by the nearest levels."""
        lowest, highest = self.levels[0], self.levels[-1]
        if isinstance(self.levels, range):
            return values.round_().clamp_(lowest, highest)
        halves = values.clamp_(lowest, highest).sub_(lowest).mul_(2).int().view(-1)
        torch.index_select(_nearest(self.levels, values.device), 0, halves, out=values.view(-1))
        return values

    def units(self, x: Tensor) -> Tensor:
        """For the groups `x` of one block: units that reach its extremes, [1 or 2, 1, rows]."""
        if self.multiples is None:
            return x.new_zeros(2 if self.overshoots else 1, 1, x.shape[2])
        start, length = self._extent(x)
        if self.overshoots:
            reach = torch.stack([length / self.levels[-1], -start]).amax(1) / self.multiples[1]
        else:
            reach = peak(length, dim=0)[None] / (self.levels[0] * self.multiples[0])
        return to_half(reach).float()

    def search(self, x: Tensor, importance: Tensor, units: Tensor) -> Tensor:
        """The best grids [1 or 2, groups, 1, rows] for `x`, given `importance` [groups, size]."""
        weights = importance * reciprocal(importance.amax(1, keepdim=True))
        weights = weights.clamp_(min=_LEAST_WEIGHT)[:, None]
        weights /= weights.sum(2, keepdim=True)
        start, length = self._extent(x)
        normalized = (x - start).mul_(reciprocal(length))
        if self.overshoots:
            pairs = list(product(self.overshoots, repeat=2))
            tried = [(self.levels[-1] + below + above, -below) for below, above in pairs]
        else:
            tried = [(level, 0.0) for level in self.peaks]

        # Weighted means of level, level * x and level squared, for each grid.
        means = x.new_zeros(3, len(tried), *length.shape)
        levels, products = torch.empty_like(x), torch.empty_like(x)
        for (slope, shift), of_l, of_lx, of_ll in zip(tried, *means, strict=True):
            torch.mul(normalized, slope, out=levels)
            self.round_(levels.add_(shift) if shift else levels)
            if self.overshoots:
                torch.bmm(weights, levels, out=of_l)
            torch.bmm(weights, torch.mul(levels, x, out=products), out=of_lx)
            torch.bmm(weights, levels.mul_(levels), out=of_ll)

        of_l, of_lx, of_ll = means
        nominal = length * x.new_tensor([_RIDGE / slope for slope, _ in tried]).view(-1, 1, 1, 1)
        if not self.overshoots:
            scale = self._storable((of_lx + nominal).div_(of_ll + _RIDGE), units[0])
            return _best((scale * of_ll).sub_(of_lx, alpha=2).mul_(scale), scale)
        of_x = torch.bmm(weights, x)
        variance = of_ll.addcmul_(of_l, of_l, value=-1).clamp_(min=0)
        covariance = of_lx.addcmul_(of_l, of_x, value=-1)
        scale = (covariance + nominal).div_(variance + _RIDGE)
        if self.multiples is not None:  # no offset is negative, so such a fit goes through zero
            through_zero = covariance.addcmul(of_l, of_x) / variance.addcmul(of_l, of_l).add_(1e-30)
            scale = torch.maximum(scale, through_zero)
        scale = self._storable(scale, units[0])
        wanted = (scale * of_l).sub_(of_x)
        offset = self._storable(wanted.clone(), units[1])
        missed = wanted.sub_(offset)
        errors = (scale * variance).sub_(covariance, alpha=2).mul_(scale).addcmul_(missed, missed)
        return _best(errors, scale, offset)

    def in_steps(self, x: Tensor, grids: Tensor) -> Tensor:
        """Where `x` lies among the levels of its `grids`."""
        return (x + grids[1] if self.overshoots else x) * reciprocal(grids[0])

    def restore(self, levels: Tensor, grids: Tensor) -> Tensor:
        """The weights that `levels` stand for."""
        return (levels * grids[0]).sub_(grids[1]) if self.overshoots else levels * grids[0]

    def to_bytes(self, rounded: Rounded) -> Tensor:
        """The rows as the file has them: uint8 [rows, row bytes]."""
        levels, grids, units = rounded
        if isinstance(self.levels, range):
            codes = (levels - self.levels[0]).to(torch.uint8)
        else:
            codes = torch.bucketize(levels, levels.new_tensor(self.levels)).to(torch.uint8)
        fields = []
        for values, unit in zip(grids, grids if self.multiples is None else units, strict=True):
            unit = unit.T.reshape(-1, 1)
            multiples = (values.T.reshape(len(unit), -1) * reciprocal(unit)).round_()
            halves = unit.half().flatten().view(-1, 1)
            fields.append(packing.Scales(halves, multiples.to(torch.int8).contiguous()))
        blocks = codes.T.contiguous().view(-1, self.block_size)
        return self.pack(blocks, *fields).view(levels.shape[1], -1)

    def _extent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Where each group's grid starts, and how far it must reach from there."""
        if not self.overshoots:
            return x.new_zeros(()), peak(x, dim=1)[:, None]
        lowest = x.amin(1, keepdim=True)
        lowest = lowest if self.multiples is None else lowest.clamp_(max=0)
        return lowest, x.amax(1, keepdim=True) - lowest

    def _storable(self, values: Tensor, unit: Tensor) -> Tensor:
        if self.multiples is None:
            return values.clamp_(-_LARGEST_HALF, _LARGEST_HALF).half().float()
        return values.mul_(reciprocal(unit)).round_().clamp_(*self.multiples).mul_(unit)


def quantize_weighted(values: Tensor, type: Type, importance: Tensor) -> Tensor:
    """Packs `values` [rows, columns] with the least error, weighted by `importance` [columns]."""
    tiles = values.split(_TILE // min(SPAN, values.shape[1]))
    return torch.cat([_quantize_rows(SCHEMES[type], rows, importance) for rows in tiles])


def _quantize_rows(scheme: Scheme, rows: Tensor, importance: Tensor) -> Tensor:
    spans = []
    for span, weights in zip(rows.split(SPAN, 1), importance.split(SPAN), strict=True):
        x = span.float().T.contiguous().view(-1, scheme.group_size, len(rows))
        units = scheme.units(x)
        grids = scheme.search(x, weights.view(len(x), -1), units)
        levels = scheme.round_(scheme.in_steps(x, grids))
        spans.append(scheme.to_bytes(Rounded(levels.flatten(0, 1), grids[:, :, 0], units)))
    return torch.cat(spans, dim=1)


def _best(errors: Tensor, *candidates: Tensor) -> Tensor:
    winner = errors.min(0, keepdim=True).indices
    return torch.cat([values.gather(0, winner) for values in candidates])


@cache
def _nearest(levels: tuple[int, ...], device: torch.device) -> Tensor:
    """The level for each half step from the lowest. Between integers, no boundary is finer."""
    known = torch.tensor(levels, dtype=torch.float32, device=device)
    places = torch.arange(levels[0] + 0.25, levels[-1] + 0.5, 0.5, device=device)
    return known[(places[:, None] - known).abs().argmin(1)]


def _evenly(first: float, last: float, count: int) -> tuple[float, ...]:
    return tuple(first + (last - first) * index / (count - 1) for index in range(count))


_CODEBOOK = tuple(quants.IQ4_NL.kvalues)
_CODEBOOK_PEAKS = (*_evenly(-140, -104, 7), *_evenly(95, 125, 6))
_OVERSHOOTS = (-0.45, -0.1, 0.25, 0.6)

SCHEMES = {
    scheme.type: scheme
    for scheme in (
        Scheme(
            Type.Q4_0,
            packing.pack_q4,
            32,
            range(-8, 8),
            None,
            peaks=(*_evenly(-9.2, -6.5, 10), *_evenly(6.7, 7.6, 4)),
        ),
        Scheme(Type.Q5_0, packing.pack_q5, 32, range(-16, 16), None, peaks=_evenly(-17, -13.4, 13)),
        Scheme(Type.Q4_1, packing.pack_q4, 32, range(16), None, _OVERSHOOTS),
        Scheme(Type.Q5_1, packing.pack_q5, 32, range(32), None, _OVERSHOOTS),
        Scheme(Type.Q2_K, packing.pack_q2_k, 16, range(4), (0, 15), (-0.2, 0.15, 0.5, 1.0)),
        Scheme(
            Type.Q3_K,
            packing.pack_q3_k,
            16,
            range(-4, 4),
            (-32, 31),
            peaks=(*_evenly(-5.2, -2.8, 9), *_evenly(2.7, 3.9, 5)),
        ),
        Scheme(Type.Q4_K, packing.pack_q4_k, 32, range(16), (0, 63), _OVERSHOOTS),
        Scheme(Type.Q5_K, packing.pack_q5_k, 32, range(32), (0, 63), _OVERSHOOTS),
        Scheme(
            Type.Q6_K,
            packing.pack_q6_k,
            16,
            range(-32, 32),
            (-128, 127),
            peaks=_evenly(-32.4, -27.2, 14),
        ),
        Scheme(Type.IQ4_NL, packing.pack_q4, 32, _CODEBOOK, None, peaks=_CODEBOOK_PEAKS),
        Scheme(Type.IQ4_XS, packing.pack_iq4_xs, 32, _CODEBOOK, (-32, 31), peaks=_CODEBOOK_PEAKS),
    )
}
