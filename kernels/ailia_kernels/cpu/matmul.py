"""Matmul on the CPU, and the activations fused with it. `reference.py` has the arguments."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..operands import TILE_ROWS, Activation, Norm, Packed, Weight
from . import floats, isa, packed, prefill
from .language import LANES
from .launch import Launch, run, tasks_for
from .memory import empty
from .rows import ELEMENTS_PER_TASK, rms_norm, vectorizable

# Of weights, for one task: a long stream if they are read once, else what fits a core's cache.
_STREAMED_BYTES, _REUSED_BYTES = 1 << 20, 1 << 18
_FEW_ROWS = 8  # above this, PyTorch multiplies unquantized matrices faster
_WIDENED_BYTES = 1 << 23  # of a large 16-bit matrix at a time: fresh memory is slow to touch
_DENSE_TYPES = (torch.float32, torch.float16, torch.bfloat16)


def _packed_matmul(x: Tensor, weights: Sequence[Packed]) -> tuple[list[Launch], list[Tensor]]:
    """The launches that quantize `x` once and multiply it by each weight, and their outputs."""
    rows, width = x.shape
    panels = -(-rows // isa.selected().rows)
    panel_rows = -(-rows // panels)
    padded, groups = panels * panel_rows, width // packed.GROUP
    x_q8 = empty(padded * groups * packed.Q8_BLOCK_BYTES, dtype=torch.uint8)
    tasks = tasks_for(x.numel(), ELEMENTS_PER_TASK, panels)
    launches = [packed.quantize(tasks, x, x_q8, rows, groups, panel_rows)]
    products: list[Tensor] = []
    for weight in weights:
        tiles, blocks = len(weight.data), width // weight.format.block_size
        out = empty(padded, tiles * TILE_ROWS)
        tasks = tasks_for(
            weight.data.numel(), _REUSED_BYTES if panels > 1 else _STREAMED_BYTES, tiles
        )
        arguments = weight.data, x_q8, out, tiles, blocks, panels
        kernel = prefill.matmul if prefill.pays(weight.format, panels) else packed.matmul
        launch = kernel(tasks, *arguments, type=weight.type, panel_rows=panel_rows)
        launches.append(launch._replace(independent=bool(products)))
        products.append(out[:rows, : weight.shape[0]])
    return launches, products


def _padded(x: Tensor) -> Tensor:
    """With rows up to one of eight sizes an octave: oneDNN keeps megabytes for each shape."""
    extra = -len(x) % max(16, 1 << len(x).bit_length() >> 4)
    return F.pad(x, (0, 0, 0, extra)) if extra and len(x) > _FEW_ROWS else x


def _dense_matmul(x: Tensor, weight: Tensor) -> Tensor:
    (rows, width), outputs = x.shape, len(weight)
    suits_kernel = weight.dtype in _DENSE_TYPES and weight.is_contiguous()
    if rows <= _FEW_ROWS and suits_kernel and not (width % LANES or outputs % floats.DENSE_OUTPUTS):
        out = empty(rows, outputs)
        tasks = tasks_for(weight.nbytes, _STREAMED_BYTES, outputs // floats.DENSE_OUTPUTS)
        run(floats.multiply_dense(tasks, weight, x, out, outputs, width, rows=rows))
        return out
    if rows > _FEW_ROWS and weight.itemsize == 2 and isa.fast_bfloat16():
        return F.linear(_padded(x.bfloat16()), weight.bfloat16())[:rows].float()
    if weight.dtype == torch.float32 or 4 * weight.numel() <= 2 * _WIDENED_BYTES:
        return F.linear(x, weight.float())
    out, step = empty(rows, outputs), max(1, _WIDENED_BYTES // (4 * width))
    widened = empty(step, width)  # one for all the parts, or the heap would grow with each
    for part, products in zip(weight.split(step), out.split(step, 1), strict=True):
        torch.mm(x, widened[: len(part)].copy_(part).T, out=products)
    return out


def project(x: Tensor, weights: Sequence[Weight], norm: Norm | None = None) -> list[Tensor]:
    """`x` [tokens, in], after `norm`, times each of `weights` [out, in]."""
    if any(weight.shape[1] != x.shape[1] for weight in weights):
        widths = [weight.shape[1] for weight in weights]
        raise ValueError(f"weights that take {widths} inputs got rows of {x.shape[1]}")
    quantized = [weight for weight in weights if isinstance(weight, Packed)]
    if not len(x) or any(weight.tile_rows != TILE_ROWS for weight in quantized):
        return reference.project(x, weights, norm)
    if x.dtype != torch.float32:
        if not quantized:
            return [product[: len(x)] for product in reference.project(_padded(x), weights, norm)]
        return [product.to(x.dtype) for product in project(x.float(), weights, norm)]
    x = rms_norm(x, norm).contiguous()
    products: list[Tensor] = []
    if quantized:
        launches, products = _packed_matmul(x, quantized)
        run(*launches)
    return [products.pop(0) if isinstance(w, Packed) else _dense_matmul(x, w) for w in weights]


def apply_gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """`activation(gates) * values`, which may overwrite `gates`."""
    if not (vectorizable(gates, values) and gates.shape == values.shape):
        return reference.apply_gate(gates, values, activation)
    gates, vectors = gates.contiguous(), gates.numel() // LANES
    tasks = tasks_for(gates.numel(), ELEMENTS_PER_TASK // 2, vectors)
    run(floats.gate(tasks, gates, values.contiguous(), vectors, activation=activation))
    return gates


def gated_project(
    x: Tensor, gate: Weight, up: Weight, activation: Activation, norm: Norm | None = None
) -> Tensor:
    """A gated MLP's first half (SwiGLU, GeGLU): `activation(x @ gate.T) * (x @ up.T)`."""
    gates, values = project(x, [gate, up], norm)
    return apply_gate(gates, values, activation)


def gate_values(x: Tensor, gate: Weight, values: Tensor, activation: Activation) -> Tensor:
    """`activation(x @ gate.T) * values`, as in Gemma 4's per-layer inputs."""
    return apply_gate(project(x, [gate])[0], values, activation)


def capped_project(x: Tensor, weight: Weight, cap: float) -> Tensor:
    """The LM head: float32 logits of `x`, soft-capped at `cap` unless that is 0."""
    logits = project(x, [weight])[0].float().contiguous()
    if not (cap and vectorizable(logits)):
        return reference.soft_cap(logits, cap)
    vectors = logits.numel() // LANES
    tasks = tasks_for(logits.numel(), ELEMENTS_PER_TASK, vectors)
    run(floats.soft_cap(tasks, logits, float(cap), vectors))
    return logits
