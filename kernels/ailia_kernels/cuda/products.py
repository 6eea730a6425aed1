"""Products with packed or dense matrices, and the blocks that are fused around them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference
from ..operands import TILE_ROWS, Activation, Norm, Packed, Weight
from .descriptions import grids_for
from .launch import aligned, blocks, last_dense, launch, settings
from .product_kernel import product_kernel
from .rows import normalize, rms_norm

FEW_TOKENS = 4  # up to here, products are exact in float32

DENSE_TYPES = {dtype: type.name for type, dtype in reference.FLOAT_TYPES.items()}
_MATRICES_A_LAUNCH = 3


def project(x: Tensor, weights: Sequence[Weight], norm: Norm | None = None) -> list[Tensor]:
    if _suits_torch(x, weights):
        return reference.project(rms_norm(x, norm), weights)
    starts = range(0, len(weights), _MATRICES_A_LAUNCH)
    return [y for at in starts for y in _multiply(x, weights[at : at + _MATRICES_A_LAUNCH], norm)]


def gated_project(
    x: Tensor, gate: Weight, up: Weight, activation: Activation, norm: Norm | None = None
) -> Tensor:
    if _suits_torch(x, [gate, up]):
        return reference.gated_project(rms_norm(x, norm), gate, up, activation)
    if isinstance(gate, Packed) != isinstance(up, Packed):  # they cannot share one loop
        return _multiply(x, [gate], norm, activation, factors=project(x, [up], norm)[0])[0]
    return _multiply(x, [gate, up], norm, activation)[0]


def gate_values(x: Tensor, gate: Weight, values: Tensor, activation: Activation) -> Tensor:
    if _suits_torch(x, [gate]):
        return reference.gate_values(x, gate, values, activation)
    return _multiply(x, [gate], None, activation, factors=last_dense(values))[0]


def capped_project(x: Tensor, weight: Weight, cap: float) -> Tensor:
    if _suits_torch(x, [weight]):
        return reference.capped_project(x, weight, cap)
    return _multiply(x, [weight], cap=float(cap) or None, dtype=torch.float32)[0]


def _suits_torch(x: Tensor, weights: Sequence[Weight]) -> bool:
    """cuBLAS is best at many tokens by plain matrices, and keeps float32 weights exact."""
    plain = all(isinstance(weight, Tensor) and weight.dtype == x.dtype for weight in weights)
    return x.dtype not in DENSE_TYPES or (plain and len(x) > FEW_TOKENS)


def _stored(weight: Weight, x: Tensor) -> tuple[Tensor, str]:
    """A matrix's bytes and the name of its type."""
    if weight.shape[1] != x.shape[1]:
        raise ValueError(f"cannot multiply {x.shape[1]} columns by a matrix {tuple(weight.shape)}")
    if isinstance(weight, Tensor):
        return aligned(weight.detach()).view(torch.uint8), DENSE_TYPES[weight.dtype]
    if weight.tile_rows != TILE_ROWS:
        raise ValueError("products need a matrix in tiles; see ops.tile")
    return weight.data, weight.type.name


def _multiply(
    x: Tensor,
    weights: Sequence[Weight],
    norm: Norm | None = None,
    activation: Activation | None = None,
    *,
    factors: Tensor | None = None,
    cap: float | None = None,
    dtype: torch.dtype | None = None,
) -> list[Tensor]:
    """One product for each weight; with an activation, one in all."""
    (tokens, columns), dtype = x.shape, dtype or x.dtype
    rows = [weight.shape[0] for weight in (weights[:1] if activation else weights)]
    data, types = zip(*(_stored(weight, x) for weight in weights), strict=True)
    kind = "packed" if any(isinstance(weight, Packed) for weight in weights) else "dense"
    size = max(tokens, 1), sum(weight.shape[0] for weight in weights), columns
    if tokens > FEW_TOKENS:
        x, norm = normalize(x, norm, torch.bfloat16), None
        chosen = settings(f"{kind}_matmul", *size) | {"WORDS": 0}
    else:
        chosen = settings(f"{kind}_matvec", *size) | {"num_stages": 1}
        chosen["TOKENS"] = 1 if tokens == 1 else FEW_TOKENS
    splits = chosen.pop("SPLITS", 1)
    if activation or cap or len(rows) > 1:  # what follows a product needs its whole sum
        splits = 1
    outputs = [
        x.new_empty(splits, tokens, count, dtype=dtype if splits == 1 else torch.float32)
        for count in rows
    ]

    def three(items: Sequence[object], missing: object = None) -> list[object]:
        return [*items, missing, missing][:_MATRICES_A_LAUNCH]

    row_blocks = sum(blocks(count, chosen["ROWS"]) for count in rows)
    launch(
        product_kernel,
        (blocks(tokens, chosen["TOKENS"]) * row_blocks, splits),
        outputs[0],
        *three(outputs)[1:],
        *three(data),
        *three(rows),
        aligned(x),
        tokens,
        columns,
        None if norm is None or norm.weight is None else aligned(norm.weight),
        None if norm is None else float(norm.eps),
        factors,
        None if factors is None else factors.stride(0),
        cap,
        grids_for(types, x.device),
        *three(types, types[0]),
        ACTIVATION=activation,
        **chosen,
    )
    return [y[0] if splits == 1 else y.sum(0).to(dtype) for y in outputs]
