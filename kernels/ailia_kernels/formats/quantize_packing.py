"""The bytes of each type that is quantized by a search, from its levels and scales."""

from typing import NamedTuple

import torch
from torch import Tensor

__all__ = [
    "Scales",
    "pack_iq4_xs",
    "pack_q2_k",
    "pack_q3_k",
    "pack_q4",
    "pack_q4_k",
    "pack_q5",
    "pack_q5_k",
    "pack_q6_k",
]


class Scales(NamedTuple):
    """The scales, or the offsets, of each block's groups: `unit` times `multiples`."""

    unit: Tensor  # float16 [blocks, 1]
    multiples: Tensor  # int8 or uint8 [blocks, groups]


# Each function takes uint8 codes [blocks, block size] that count from the type's lowest level.


def pack_q4(codes: Tensor, scales: Scales, offsets: Scales | None = None) -> Tensor:
    """Q4_0 and IQ4_NL, or with offsets Q4_1."""
    nibbles = _interleave((codes & 15).view(-1, 1, 2, 16), bits=4)
    return torch.cat([*_small_header(scales, offsets), nibbles], dim=1)


def pack_q5(codes: Tensor, scales: Scales, offsets: Scales | None = None) -> Tensor:
    """Q5_0, or with offsets Q5_1."""
    high = _interleave((codes >> 4).view(-1, 4, 8, 1), bits=1)
    low = _interleave((codes & 15).view(-1, 1, 2, 16), bits=4)
    return torch.cat([*_small_header(scales, offsets), high, low], dim=1)


def pack_q2_k(codes: Tensor, scales: Scales, offsets: Scales) -> Tensor:
    both = _bytes(scales.multiples) | _bytes(offsets.multiples) << 4
    pairs = _interleave(codes.view(-1, 2, 4, 32), bits=2)
    return torch.cat([both, pairs, _bytes(scales.unit), _bytes(offsets.unit)], dim=1)


def pack_q3_k(codes: Tensor, scales: Scales) -> Tensor:
    sixes = _bytes(scales.multiples + 32)
    fields = [
        _interleave((codes >> 2).view(-1, 1, 8, 32), bits=1),
        _interleave((codes & 3).view(-1, 2, 4, 32), bits=2),
        _interleave((sixes & 15).view(-1, 1, 2, 8), bits=4),
        _interleave((sixes >> 4).view(-1, 1, 4, 4), bits=2),
        _bytes(scales.unit),
    ]
    return torch.cat(fields, dim=1)


def pack_q4_k(codes: Tensor, scales: Scales, offsets: Scales) -> Tensor:
    nibbles = _interleave(codes.view(-1, 4, 2, 32), bits=4)
    return torch.cat([*_k_header(scales, offsets), nibbles], dim=1)


def pack_q5_k(codes: Tensor, scales: Scales, offsets: Scales) -> Tensor:
    high = _interleave((codes >> 4).view(-1, 1, 8, 32), bits=1)
    low = _interleave((codes & 15).view(-1, 4, 2, 32), bits=4)
    return torch.cat([*_k_header(scales, offsets), high, low], dim=1)


def pack_q6_k(codes: Tensor, scales: Scales) -> Tensor:
    low = _interleave((codes & 15).view(-1, 2, 2, 64), bits=4)
    high = _interleave((codes >> 4).view(-1, 2, 4, 32), bits=2)
    return torch.cat([low, high, _bytes(scales.multiples), _bytes(scales.unit)], dim=1)


def pack_iq4_xs(codes: Tensor, scales: Scales) -> Tensor:
    sixes = _bytes(scales.multiples + 32)
    fields = [
        _bytes(scales.unit),
        _interleave((sixes >> 4).view(-1, 2, 4, 1), bits=2),
        _interleave((sixes & 15).view(-1, 4, 2, 1), bits=4),
        _interleave(codes.view(-1, 8, 2, 16), bits=4),
    ]
    return torch.cat(fields, dim=1)


def _small_header(scales: Scales, offsets: Scales | None) -> list[Tensor]:
    """These types add their offset, where the K-quants subtract it."""
    return [_bytes(scales.unit), *([] if offsets is None else [_bytes(-offsets.unit)])]


def _k_header(scales: Scales, offsets: Scales) -> list[Tensor]:
    """Groups 0-3 have a byte each; groups 4-7 get a nibble, and two spare bits of those bytes."""
    first, second = _bytes(scales.multiples), _bytes(offsets.multiples)
    return [
        _bytes(scales.unit),
        _bytes(offsets.unit),
        first[:, :4] | first[:, 4:] >> 4 << 6,
        second[:, :4] | second[:, 4:] >> 4 << 6,
        first[:, 4:] & 15 | second[:, 4:] << 4,
    ]


def _bytes(values: Tensor) -> Tensor:
    return values.view(torch.uint8)


def _interleave(fields: Tensor, bits: int) -> Tensor:
    """[blocks, runs, fields of a byte, bytes of a run] to [blocks, bytes], first field lowest."""
    packed = fields[:, :, 0].clone()
    for index in range(1, fields.shape[2]):
        packed |= fields[:, :, index] << index * bits
    return packed.flatten(1)
