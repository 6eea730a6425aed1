"""Where the kernels' weights and results live."""

import math
import mmap
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from .launch import recorder

HUGE_PAGE = 1 << 21
_LARGE, _CACHE_LINE = 1 << 20, 64
_NUMPY_TYPES = {torch.float32: np.float32, torch.uint8: np.uint8}


def weight_memory(size: int) -> Tensor:
    """Zeroed bytes, on huge pages where Linux has them: faster both to fill and to stream."""
    if size < HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(size, dtype=torch.uint8, device="cpu")
    region = mmap.mmap(-1, size + HUGE_PAGE, mmap.MAP_PRIVATE)
    start = -torch.frombuffer(region, dtype=torch.uint8).data_ptr() % HUGE_PAGE
    with suppress(OSError):  # a kernel built without them
        region.madvise(mmap.MADV_HUGEPAGE, start, size - size % HUGE_PAGE)
    return torch.frombuffer(region, dtype=torch.uint8, offset=start, count=size)


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Room for a kernel's result, in float32 or bytes.

    PyTorch asks glibc for aligned blocks, and such a request does not fit the hole that an equal
    one left. Over a long prompt the heap grew by 100 MB that way, so large ones come from NumPy.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < _LARGE or recorder.get():  # a captured step keeps its buffers
        return torch.empty(shape, dtype=dtype, device="cpu")
    block = np.empty(size + _CACHE_LINE, np.uint8)
    start = -block.ctypes.data % _CACHE_LINE
    return torch.from_numpy(np.ndarray(shape, _NUMPY_TYPES[dtype], block, start))
