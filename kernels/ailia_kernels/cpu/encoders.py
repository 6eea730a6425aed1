"""The operations of image and audio encoders on the CPU. `reference.py` has the arguments."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from ..operands import Activation
from . import floats, int16, int16_attention, isa
from .language import LANES
from .launch import run, tasks_for
from .memory import empty
from .rows import ELEMENTS_PER_TASK, vectorizable

_REUSED_BYTES = 1 << 17  # of weights, for one task: they share a core's cache with the rows
_SCORES_PER_TASK = 1 << 18
_LARGEST_HEAD = 128  # a task keeps its queries on the stack


def fast_int16() -> bool:
    """Whether products in 16-bit integers beat PyTorch's, in float32 and bfloat16.

    On Arm, and with AVX-512 but no VNNI, they take as many cycles as float32.
    """
    return isa.selected().name in ("avx2", "avx-vnni", "avx512-vnni") and not isa.fast_bfloat16()


def _codes(count: int) -> Tensor:
    return empty(2 * count, dtype=torch.uint8).view(torch.int16)


def encoder_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x` [tokens, in] times `weight` [out, in], plus `bias`. The rounded weight is not kept."""
    (rows, width), outputs = x.shape, len(weight)
    bias = x.new_zeros(outputs) if bias is None else bias
    fits = weight.shape == (outputs, width) and bias.shape == (outputs,)
    if not (fits and vectorizable(x, bias) and weight.dtype in reference.FLOAT_TYPES.values()):
        return reference.encoder_linear(x, weight, bias)
    panel_rows, tiles = int16.panel_rows(isa.selected()), outputs // LANES
    panels = -(-rows // panel_rows)
    padded = panels * panel_rows
    left, right = (_codes(padded * width), empty(padded)), (_codes(weight.numel()), empty(outputs))
    out = empty(padded, outputs)
    tasks = tasks_for(x.numel(), ELEMENTS_PER_TASK, panels)
    round_x = int16.round_panels(tasks, x.contiguous(), *left, rows, width)
    runs = tasks_for(right[0].nbytes, _REUSED_BYTES, tiles)
    round_weight = int16.round_tiles(runs, weight.contiguous(), *right, outputs, width)
    tasks, sizes = runs * -(-rows // int16.TASK_ROWS), (rows, outputs, width, runs)
    multiply = int16.multiply(tasks, *left, *right, bias.contiguous(), out, *sizes)
    run(round_x, round_weight._replace(independent=True), multiply)
    return out[:rows]


def encoder_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Every query attends to every key. All are [batch, length, heads, head size]."""
    alike = queries.shape == keys.shape == values.shape
    batch, length, heads, given = queries.shape
    if not (alike and vectorizable(queries, keys, values, multiple=1)) or given > _LARGEST_HEAD:
        return reference.encoder_attention(queries, keys, values, scale)
    size = given + -given % LANES
    queries, keys, values = (
        (x if size == given else F.pad(x, (0, size - given))).contiguous()
        for x in (queries, keys, values)
    )
    block = int16_attention.BLOCK
    blocks = batch * heads * -(-length // block)
    rounded = _codes(blocks * 2 * block * size), empty(blocks, block + size)
    out, sizes = empty(*queries.shape), (batch, length, heads)
    tasks = tasks_for(keys.numel(), ELEMENTS_PER_TASK, blocks)
    round_blocks = int16_attention.round_blocks(tasks, keys, values, *rounded, *sizes, size=size)
    runs = batch * heads * -(-length // int16_attention.QUERIES)
    tasks = tasks_for(batch * heads * length**2, _SCORES_PER_TASK, runs)
    attend = int16_attention.attend(tasks, queries, *rounded, out, *sizes, float(scale), size=size)
    run(round_blocks, attend)
    return out[..., :given]


def activate(x: Tensor, activation: Activation) -> Tensor:
    """GELU or SiLU of `x`, which it may overwrite."""
    if activation == "clamped_swiglu" or not vectorizable(x):
        return reference.activate(x, activation)
    x, vectors = x.contiguous(), x.numel() // LANES
    tasks = tasks_for(x.numel(), ELEMENTS_PER_TASK // 2, vectors)
    run(floats.gate(tasks, x, None, vectors, activation=activation))
    return x
