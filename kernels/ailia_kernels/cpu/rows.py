"""Operations that go row by row: repacking into tiles, embedding look-up and RMSNorm."""

import torch
from torch import Tensor

from .. import reference
from ..formats import FORMATS
from ..operands import TILE_ROWS, Norm, Packed
from . import floats, packed
from .graph import forbid_replay
from .language import LANES
from .launch import recorder, run, tasks_for
from .memory import HUGE_PAGE, empty, weight_memory

ELEMENTS_PER_TASK = 1 << 17


def vectorizable(*tensors: Tensor | None, multiple: int = LANES) -> bool:
    """Whether each of `tensors` is None, or float32 rows whose length `multiple` divides."""
    return all(
        x is None or (x.dtype == torch.float32 and x.numel() > 0 and x.shape[-1] % multiple == 0)
        for x in tensors
    )


def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Raise IndexError, which mentions `name`, unless all `indices` are in `range(count)`.

    Kernels check no address. A captured step takes its indices from the engine, which has.
    """
    if recorder.get() is None and len(indices):
        lowest, highest = map(int, indices.aminmax())
        if lowest < 0 or highest >= count:
            raise IndexError(f"{name} must be from 0 to {count - 1}")


def norm_arguments(norm: Norm | None, width: int) -> tuple[Tensor | None, float | None]:
    """The weight and epsilon of `norm`, as a kernel on rows of `width` takes them."""
    if norm is None:
        return None, None
    if norm.weight is None:
        return None, float(norm.eps)
    if norm.weight.shape != (width,):
        raise ValueError(f"a norm of shape {tuple(norm.weight.shape)} got rows of {width}")
    return norm.weight.float().contiguous(), float(norm.eps)


def tile(weight: Packed) -> Packed:
    """Repack `weight` from the file's layout into the tiles that matmul reads."""
    rows, columns = weight.shape
    count = -(-rows // TILE_ROWS)
    tiles = weight_memory(count * TILE_ROWS * weight.data.shape[1]).view(count, -1)
    tasks = tasks_for(tiles.numel(), HUGE_PAGE, count)
    blocks = columns // weight.format.block_size
    run(packed.interleave(tasks, weight.data.contiguous(), tiles, rows, blocks, type=weight.type))
    return Packed(tiles, weight.type, weight.shape, TILE_ROWS)


def is_tiling(tiled: Packed, weight: Packed) -> bool:
    """Whether `tiled` has every byte that `tile(weight)` would. The rows must fill whole tiles."""
    rows, columns = weight.shape
    if rows % TILE_ROWS or tiled.data.numel() != weight.data.numel():
        return False
    differs = torch.zeros(1, dtype=torch.int32, device="cpu")
    tasks = tasks_for(tiled.data.numel(), HUGE_PAGE, rows // TILE_ROWS)
    both = weight.data.contiguous(), tiled.data.contiguous()
    blocks = columns // weight.format.block_size
    run(packed.compare_tiles(tasks, *both, differs, rows, blocks, type=weight.type))
    return not differs.item()


def lookup(table: Packed, ids: Tensor) -> Tensor:
    """The rows `ids` of the embedding `table`, dequantized to float32."""
    rows, columns = table.shape
    check_indices("ids", ids, rows)
    if table.type not in FORMATS:
        forbid_replay()
        return reference.lookup(table, ids)
    out = empty(len(ids), columns)
    tasks = tasks_for(out.numel(), ELEMENTS_PER_TASK, len(ids))
    sizes = len(ids), rows, columns // table.format.block_size
    layout = {"type": table.type, "tile_rows": table.tile_rows}
    run(packed.dequantize_rows(tasks, table.data, ids.long().contiguous(), out, *sizes, **layout))
    return out


def _normalize(
    x: Tensor, norm: Norm | None, residual: Tensor | None, scale: Tensor | None
) -> Tensor:
    width = x.shape[-1]
    rows, out = x.numel() // width, empty(*x.shape)
    tasks = tasks_for(x.numel(), ELEMENTS_PER_TASK, rows)
    arguments = x.contiguous(), *norm_arguments(norm, width), residual, scale, out, rows, width
    run(floats.normalize(tasks, *arguments))
    return out


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    """`x` normalized over its last dimension; unchanged if `norm` is None."""
    if norm is None or not vectorizable(x):
        return reference.rms_norm(x, norm)
    return _normalize(x, norm, None, None)


def add_norm(
    residual: Tensor, x: Tensor, norm: Norm | None = None, scale: Tensor | None = None
) -> Tensor:
    """`(residual + norm(x)) * scale`, where a None is left out."""
    one_scale = scale is None or scale.numel() == 1
    if not (vectorizable(residual, x) and residual.shape == x.shape and one_scale):
        return reference.add_norm(residual, x, norm, scale)
    return _normalize(x, norm, residual.contiguous(), None if scale is None else scale.float())
