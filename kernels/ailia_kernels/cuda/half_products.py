"""Products of many tokens where there is no bfloat16: cuBLAS in float16, a slice at a time."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Weight
from .descriptions import grids_for
from .launch import blocks, launch
from .overlap import await_inputs
from .unpack import SPAN, read_span

# Gemma's activations pass 65,504, the largest float16. Each row is brought to this length, so a
# product can overflow only if a row of weights is longer than 4,000.
_LENGTH = 16
_SLICE_ELEMENTS = 1 << 24


@triton.jit(do_not_specialize=["first_tile"])
def expand_kernel(
    out, data, first_tile, columns, grids,
    TYPE: tl.constexpr, PTX: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """The grid is [tiles, spans]."""
    await_inputs(OVERLAP)
    row, span = tl.program_id(0) * 16 + tl.arange(0, 16), tl.program_id(1)
    tile = first_tile + row // 16
    weights = read_span(data, grids, tile, row % 16, span, columns, TYPE, 16, PTX, True)
    column = span * SPAN + tl.arange(0, SPAN)[None, :]
    tl.store(out + row[:, None] * columns + column, weights, column < columns)


def _slices(weight: Weight) -> Iterator[tuple[int, Tensor]]:
    """Runs of rows in float16, each with the number of its first."""
    rows, columns = weight.shape
    step = 16 * blocks(_SLICE_ELEMENTS, 16 * columns)
    for first in range(0, rows, step):
        count = min(step, rows - first)
        if isinstance(weight, Tensor):
            yield first, weight.detach()[first : first + count].half()
            continue
        grid, name = (blocks(count, 16), blocks(columns, SPAN.value)), weight.type.name
        matrix = weight.data.new_empty(16 * grid[0], columns, dtype=torch.float16)
        grids = grids_for([name], matrix.device)
        launch(expand_kernel, grid, matrix, weight.data, first // 16, columns, grids, name)
        yield first, matrix[:count]


def half_products(x: Tensor, weights: Sequence[Weight]) -> list[Tensor]:
    """Float32 [tokens, rows] for each of the `weights`."""
    length = torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32)
    factor = length.clamp(min=1e-20) / _LENGTH
    inputs = (x / factor).half()
    outputs = [factor.new_empty(len(x), weight.shape[0]) for weight in weights]
    for weight, output in zip(weights, outputs, strict=True):
        for first, matrix in _slices(weight):
            torch.mul(F.linear(inputs, matrix), factor, out=output[:, first : first + len(matrix)])
    return outputs
