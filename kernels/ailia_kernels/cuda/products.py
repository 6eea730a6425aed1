"""Products with packed or dense matrices, and the blocks that are fused around them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import reference, targets
from ..operands import TILE_ROWS, Activation, Norm, Packed, Weight
from .arrivals import counters
from .descriptions import grids_for
from .half_products import half_products
from .launch import aligned, blocks, last_dense, launch, norm_arguments, power_of_two, settings
from .product_kernel import product_kernel
from .rows import add_norm, normalize, rms_norm
from .unpack import SPAN

FEW_TOKENS = 4  # up to here, products are exact in float32

DENSE_TYPES = {dtype: type.name for type, dtype in reference.FLOAT_TYPES.items()}
_MATRICES_A_LAUNCH = 3
_MOST_UNEXPANDED = 16  # tokens; without bfloat16, fewer do not repay writing a matrix in float16
_MOST_SPLITS = 16
_MOST_NORMED = 32  # elements of a row that one thread can keep in its registers


class _Residual(NamedTuple):
    """The arguments of an `add_norm` that follows a product."""

    stream: Tensor
    norm: Norm | None
    scale: Tensor | None


def project(x: Tensor, weights: Sequence[Weight], norm: Norm | None = None) -> list[Tensor]:
    if _suits_cublas(x, weights):
        return [y.to(x.dtype) for y in _by_cublas(x, weights, norm)]
    starts = range(0, len(weights), _MATRICES_A_LAUNCH)
    return [y for at in starts for y in _multiply(x, weights[at : at + _MATRICES_A_LAUNCH], norm)]


def gated_project(
    x: Tensor, gate: Weight, up: Weight, activation: Activation, norm: Norm | None = None
) -> Tensor:
    if _suits_cublas(x, [gate, up]):
        gates, values = _by_cublas(x, [gate, up], norm)
        return reference.apply_gate(gates, values, activation).to(x.dtype)
    if isinstance(gate, Packed) != isinstance(up, Packed):  # they cannot share one loop
        return _multiply(x, [gate], norm, activation, factors=project(x, [up], norm)[0])[0]
    return _multiply(x, [gate, up], norm, activation)[0]


def gate_values(x: Tensor, gate: Weight, values: Tensor, activation: Activation) -> Tensor:
    if _suits_cublas(x, [gate]):
        return reference.apply_gate(project(x, [gate])[0], values, activation)
    return _multiply(x, [gate], None, activation, factors=last_dense(values))[0]


def capped_project(x: Tensor, weight: Weight, cap: float) -> Tensor:
    if _suits_cublas(x, [weight]):
        return reference.soft_cap(_by_cublas(x, [weight])[0].float(), cap)
    return _multiply(x, [weight], cap=float(cap) or None, dtype=torch.float32)[0]


def project_and_add(
    residual: Tensor,
    x: Tensor,
    weight: Weight,
    norm: Norm | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    alike = (residual.shape, residual.dtype) == ((len(x), weight.shape[0]), x.dtype)
    fuses = alike and (scale is None or scale.numel() == 1) and not _suits_cublas(x, [weight])
    if fuses and norm is not None:  # one program does the norm, which suits one short row
        threads = 32 * _settings(x, [weight])["num_warps"]
        fuses = len(x) == 1 and weight.shape[0] <= _MOST_NORMED * threads
    if not fuses:
        return add_norm(residual, project(x, [weight])[0], norm, scale)
    return _multiply(x, [weight], residual=_Residual(aligned(residual), norm, scale))[0]


def product_settings(
    kind: str, size: tuple[int, int, int], device: torch.device, few: bool, gated: bool
) -> dict[str, Any]:
    """For "packed" or "dense" matrices, and a `size` of tokens, rows and columns."""
    target, tokens = targets.of(device), power_of_two(size[0])
    if few or not target.has_bfloat16:
        fixed = {"METHOD": "matvec", "TOKENS": min(tokens, FEW_TOKENS), "num_stages": 1}
        if kind == "packed" and target.unpacks_ahead:  # longer steps would spill
            fixed |= {"ROWS": TILE_ROWS, "WORDS": 1 if gated or tokens > 1 else 2}
        return settings(f"{kind}_matvec", *size) | fixed
    chosen: dict[str, Any] = settings(f"{kind}_matmul", *size) | {"METHOD": "matmul", "WORDS": 0}
    chosen["TOKENS"] = min(chosen["TOKENS"], max(16, tokens))
    if gated and chosen["TOKENS"] >= 64 and not target.multiplies_from_shared:
        chosen["ROWS"] //= 2  # two whole tiles would spill
    if target.needs_small_tiles:
        chosen["num_stages"] = 1
    if target.rations_registers:
        chosen["maxnreg"] = 255
    if target.doubles_operands:
        chosen |= {"TOKENS": min(chosen["TOKENS"], 64), "ROWS": 32, "num_warps": 8}
    return chosen


def _settings(x: Tensor, weights: Sequence[Weight], gated: bool = False) -> dict[str, Any]:
    packed, target = [isinstance(weight, Packed) for weight in weights], targets.of(x.device)
    size = max(len(x), 1), sum(weight.shape[0] for weight in weights), x.shape[1]
    few = len(x) <= FEW_TOKENS
    if few and len(x) > 1 and all(packed) and target.has_ptx and target.has_bfloat16:
        fixed = {"METHOD": "exact_matmul", "TOKENS": FEW_TOKENS, "WORDS": 0, "num_stages": 1}
        return settings("exact_matmul", *size) | fixed | {"ROWS": 16 if gated else 32}
    return product_settings("packed" if any(packed) else "dense", size, x.device, few, gated)


def _is_plain(x: Tensor, weights: Sequence[Weight]) -> bool:
    return all(isinstance(weight, Tensor) and weight.dtype == x.dtype for weight in weights)


def _suits_cublas(x: Tensor, weights: Sequence[Weight]) -> bool:
    """It is best at many tokens by plain matrices, and keeps float32 weights exact."""
    if x.dtype not in DENSE_TYPES or (len(x) > FEW_TOKENS and _is_plain(x, weights)):
        return True
    return len(x) > _MOST_UNEXPANDED and not targets.of(x.device).has_bfloat16


def _by_cublas(x: Tensor, weights: Sequence[Weight], norm: Norm | None = None) -> list[Tensor]:
    x = rms_norm(x, norm)
    if x.dtype not in DENSE_TYPES or _is_plain(x, weights):
        return reference.project(x, weights)
    for weight in weights:
        _check(weight, x)
    return half_products(x, weights)


def _check(weight: Weight, x: Tensor) -> None:
    if weight.shape[1] != x.shape[1]:
        raise ValueError(f"cannot multiply {x.shape[1]} columns by a matrix {tuple(weight.shape)}")
    if isinstance(weight, Packed) and weight.tile_rows != TILE_ROWS:
        raise ValueError("products need a matrix in tiles; see ops.tile")


def _stored(weight: Weight, x: Tensor) -> tuple[Tensor, str]:
    """A matrix's bytes and the name of its type."""
    _check(weight, x)
    if isinstance(weight, Tensor):
        return aligned(weight.detach()).view(torch.uint8), DENSE_TYPES[weight.dtype]
    return weight.data, weight.type.name


def _splits(chosen: dict[str, Any], tiles: int, columns: int, device: torch.device) -> int:
    """Into how many shares to cut the columns, so that about `PROGRAMS` fill the card."""
    spans = chosen["num_warps"] if chosen["METHOD"] == "exact_matmul" else 1  # of each step
    if chosen["METHOD"] == "matvec":
        threads = targets.of(device).warp_size * chosen["num_warps"]
        spans = max(1, threads * chosen["WORDS"] // (2 * chosen["ROWS"]))
    steps = blocks(columns, spans * SPAN.value)
    wanted = min(blocks(chosen.pop("PROGRAMS", 1), max(tiles, 1)), _MOST_SPLITS)
    return blocks(steps, blocks(steps, wanted))


def _multiply(
    x: Tensor,
    weights: Sequence[Weight],
    norm: Norm | None = None,
    activation: Activation | None = None,
    *,
    factors: Tensor | None = None,
    cap: float | None = None,
    dtype: torch.dtype | None = None,
    residual: _Residual | None = None,
) -> list[Tensor]:
    """One product for each weight; with an activation, one in all."""
    (tokens, columns), dtype = x.shape, dtype or x.dtype
    rows = [weight.shape[0] for weight in (weights[:1] if activation else weights)]
    data, types = zip(*(_stored(weight, x) for weight in weights), strict=True)
    outputs = [x.new_empty(tokens, count, dtype=dtype) for count in rows]
    gated = len(weights) > len(rows)
    chosen = _settings(x, weights, gated)
    if chosen["METHOD"] == "matmul":
        x, norm = normalize(x, norm, torch.bfloat16), None

    stream, last_norm, scale = residual or (None, None, None)
    row_blocks = sum(blocks(count, chosen["ROWS"]) for count in rows)
    tiles = blocks(tokens, chosen["TOKENS"]) * row_blocks
    splits, partial, arrivals = _splits(chosen, tiles, columns, x.device), None, None
    if splits > 1 or last_norm is not None:
        terms = 1 + gated + (norm is not None)
        shape = terms, splits, tokens, row_blocks * chosen["ROWS"]
        partial, arrivals = x.new_empty(shape, dtype=torch.float32), counters(x.device, tiles)

    def three(items: Sequence[object], missing: object = None) -> list[object]:
        return [*items, missing, missing][:_MATRICES_A_LAUNCH]

    launch(
        product_kernel,
        (tiles, splits),
        outputs[0],
        *three(outputs)[1:],
        *three(data),
        *three(rows),
        aligned(x),
        tokens,
        columns,
        *norm_arguments(norm),
        factors,
        None if factors is None else factors.stride(0),
        cap,
        stream,
        *norm_arguments(last_norm),
        scale,
        partial,
        arrivals,
        grids_for(types, x.device),
        *three(types, types[0]),
        ACTIVATION=activation,
        WIDTH=0 if last_norm is None else power_of_two(rows[0]),
        **chosen,
    )
    return outputs
