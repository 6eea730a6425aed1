"""Operations on whole rows: table look-up, the norm with its residual, and gating."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import reference
from ..formats import FORMATS
from ..operands import Activation, Norm, Packed
from .descriptions import grids_for
from .functions import gate
from .graph import forbid_capture
from .launch import aligned, blocks, launch, norm_arguments, power_of_two
from .overlap import await_inputs, prefetch
from .unpack import SPAN, read_span

_NORM_ELEMENTS = 1024  # a program takes several rows where they are shorter than this
_GATED_ELEMENTS = 512


@triton.jit(do_not_specialize=["ids", "rows"])
def lookup_kernel(
    out, data, ids, rows, columns, grids,
    TYPE: tl.constexpr, N: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [ids, spans]."""
    await_inputs(OVERLAP)
    index, span = tl.program_id(0).to(tl.int64), tl.program_id(1)
    wanted = tl.load(ids + index + tl.arange(0, 1))
    row = tl.minimum(tl.maximum(wanted, 0), rows - 1)
    weights = read_span(data, grids, row // N, row % N, span, columns, TYPE, N, PTX, True)
    # Raising would need the host to wait, and a stray read would end the process's use of the GPU.
    weights = tl.where((row == wanted)[:, None], weights, float("nan"))
    column = span * SPAN + tl.arange(0, SPAN)[None, :]
    tl.store(out + index * columns + column, weights, column < columns)


def lookup(table: Packed, ids: Tensor) -> Tensor:
    """An id outside a packed table gives a row of NaNs."""
    if table.type not in FORMATS:
        if table.type not in reference.FLOAT_TYPES:
            forbid_capture()
        return reference.lookup(table, ids)
    rows, columns = table.shape
    output = table.data.new_empty(len(ids), columns, dtype=torch.float32)
    grid = (len(ids), blocks(columns, SPAN.value))
    arguments = table.data, ids.to(output.device).contiguous(), rows, columns
    launch(
        lookup_kernel,
        grid,
        output,
        *arguments,
        grids_for([table.type.name], output.device),
        table.type.name,
        table.tile_rows,
        num_warps=1,
    )
    return output


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    out, x, gain, eps, residual, scale, rows, width,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if gain is not None:
        prefetch(gain, 0, width, OVERLAP)
    await_inputs(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = row * width + column, (row < rows) & (column < width)
    y = tl.load(x + at, inside, 0).to(tl.float32)
    store_normed(out, y, gain, eps, residual, scale, at, column, inside, width)


@triton.jit
def store_normed(out, y, gain, eps, residual, scale, at, column, inside, width):
    """(residual + norm(y)) * scale, at `at`. With a norm, `y` is whole rows."""
    # Every load starts before the sum, whose barrier none could pass.
    gains = 1.0 if gain is None else tl.load(gain + column, column < width, 0).to(tl.float32)
    base = 0.0 if residual is None else tl.load(residual + at, inside, 0).to(tl.float32)
    factor = 1.0 if scale is None else tl.load(scale).to(tl.float32)
    if eps is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1, keep_dims=True) / width + eps)
    tl.store(out + at, (base + y * gains) * factor, inside)


def normalize(
    x: Tensor,
    norm: Norm | None,
    dtype: torch.dtype,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """(residual + norm(x)) * scale, as `dtype`."""
    if norm is None and residual is None and x.dtype == dtype:
        return x
    output, width = x.new_empty(x.shape, dtype=dtype), x.shape[-1]
    rows, padded = x.numel() // width, power_of_two(width)
    together = max(1, _NORM_ELEMENTS // padded)
    launch(
        norm_kernel,
        (blocks(rows, together),),
        output,
        aligned(x),
        *norm_arguments(norm),
        None if residual is None else aligned(residual.expand_as(x)),
        scale,
        rows,
        width,
        ROWS=together,
        WIDTH=padded,
        num_warps=min(16, together * padded // 256),
    )
    return output


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if x.dtype == torch.float64:
        return reference.rms_norm(x, norm)
    return normalize(x, norm, x.dtype)


def add_norm(
    residual: Tensor, x: Tensor, norm: Norm | None = None, scale: Tensor | None = None
) -> Tensor:
    if x.dtype == torch.float64 or (scale is not None and scale.numel() != 1):
        return reference.add_norm(residual, x, norm, scale)
    return normalize(x, norm, torch.promote_types(residual.dtype, x.dtype), residual, scale)


@triton.jit
def gate_kernel(
    out, gates, values, count,
    ACTIVATION: tl.constexpr, ELEMENTS: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    await_inputs(OVERLAP)
    at = tl.program_id(0).to(tl.int64) * ELEMENTS + tl.arange(0, ELEMENTS)
    first = tl.load(gates + at, at < count, 0).to(tl.float32)
    second = tl.load(values + at, at < count, 0).to(tl.float32)
    tl.store(out + at, gate(first, second, ACTIVATION), at < count)


def apply_gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    if gates.dtype == torch.float64 or (gates.shape, gates.dtype) != (values.shape, values.dtype):
        return reference.apply_gate(gates, values, activation)
    output, count = gates.new_empty(gates.shape), gates.numel()
    arguments = aligned(gates), aligned(values), count, activation, _GATED_ELEMENTS
    launch(gate_kernel, (blocks(count, _GATED_ELEMENTS),), output, *arguments)
    return output
