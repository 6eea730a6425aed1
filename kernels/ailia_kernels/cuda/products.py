"""Products with packed or dense matrices, and the blocks that are fused around them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import reference
from ..operands import TILE_ROWS, Activation, Norm, Packed, Weight
from .launch import aligned, blocks, last_dense, launch, settings
from .product_kernel import product_kernel
from .rows import normalize, rms_norm

FEW_TOKENS = 16  # up to here, products are exact in float32

_DENSE_TYPES = {dtype: type.name for type, dtype in reference.FLOAT_TYPES.items()}
_MATRICES_A_LAUNCH = 3


def project(x: Tensor, weights: Sequence[Weight], norm: Norm | None = None) -> list[Tensor]:
    if _suits_torch(x, weights):
        return reference.project(rms_norm(x, norm), weights)
    outputs = [x.new_empty(len(x), weight.shape[0]) for weight in weights]
    for start in range(0, len(weights), _MATRICES_A_LAUNCH):
        together = slice(start, start + _MATRICES_A_LAUNCH)
        _multiply(outputs[together], x, weights[together], norm)
    return outputs


def gated_project(
    x: Tensor, gate: Weight, up: Weight, activation: Activation, norm: Norm | None = None
) -> Tensor:
    if _suits_torch(x, [gate, up]):
        return reference.gated_project(rms_norm(x, norm), gate, up, activation)
    output = x.new_empty(len(x), gate.shape[0])
    _multiply([output], x, [gate, up], norm, activation=activation)
    return output


def gate_values(x: Tensor, gate: Weight, values: Tensor, activation: Activation) -> Tensor:
    if _suits_torch(x, [gate]):
        return reference.gate_values(x, gate, values, activation)
    output = x.new_empty(len(x), gate.shape[0])
    _multiply([output], x, [gate], factors=last_dense(values), activation=activation)
    return output


def capped_project(x: Tensor, weight: Weight, cap: float) -> Tensor:
    if _suits_torch(x, [weight]):
        return reference.capped_project(x, weight, cap)
    output = x.new_empty(len(x), weight.shape[0], dtype=torch.float32)
    _multiply([output], x, [weight], cap=float(cap) or None)
    return output


def _suits_torch(x: Tensor, weights: Sequence[Weight]) -> bool:
    """cuBLAS is best at many tokens by plain matrices, and keeps float32 weights exact."""
    plain = all(isinstance(weight, Tensor) and weight.dtype == x.dtype for weight in weights)
    return x.dtype not in _DENSE_TYPES or (plain and len(x) > FEW_TOKENS)


def _stored(weight: Weight, x: Tensor) -> tuple[Tensor, str]:
    """A matrix's bytes and the name of its type."""
    if weight.shape[1] != x.shape[1]:
        raise ValueError(f"cannot multiply {x.shape[1]} columns by a matrix {tuple(weight.shape)}")
    if isinstance(weight, Tensor):
        return aligned(weight.detach()).view(torch.uint8), _DENSE_TYPES[weight.dtype]
    if weight.tile_rows != TILE_ROWS:
        raise ValueError("products need a matrix in tiles; see ops.tile")
    return weight.data, weight.type.name


def _multiply(
    outputs: Sequence[Tensor],
    x: Tensor,
    weights: Sequence[Weight],
    norm: Norm | None = None,
    *,
    activation: Activation | None = None,
    factors: Tensor | None = None,
    cap: float | None = None,
) -> None:
    tokens, columns = x.shape
    rows = [output.shape[1] for output in outputs]
    data, types = zip(*(_stored(weight, x) for weight in weights), strict=True)
    many = tokens > FEW_TOKENS
    if many:
        x, norm = normalize(x, norm, torch.bfloat16), None
        chosen = settings("many", sum(rows), columns) | {"STEP": 64}
    else:
        packed = any(isinstance(weight, Packed) for weight in weights)
        chosen = settings("packed_few" if packed else "dense_few", sum(rows), columns)
        step = max(1, chosen["num_warps"] * 32 * 4 // chosen["ROWS"])  # four rows to a thread
        chosen = chosen | {"TOKENS": 1 if tokens == 1 else 4, "STEP": step, "num_stages": 1}
        # Given no limit, the assembler sometimes spills registers to fit one more program in.
        chosen["maxnreg"] = 128 if tokens == 1 or chosen["num_warps"] > 8 else 255

    def three(items: Sequence[object], missing: object = None) -> list[object]:
        return [*items, missing, missing][:_MATRICES_A_LAUNCH]

    row_blocks = sum(blocks(count, chosen["ROWS"]) for count in rows)
    launch(
        product_kernel,
        (blocks(tokens, chosen["TOKENS"]) * row_blocks,),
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
        *three(types, types[0]),
        ACTIVATION=activation,
        MANY=many,
        PTX=x.is_cuda,  # Triton's interpreter, on the CPU, cannot run inline PTX
        **chosen,
    )
