"""Programs count themselves as they finish, and the last goes on with the results of all.

That saves the launch which would join them. It adds in a fixed order, so results repeat exactly.
"""

from contextvars import ContextVar
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launch import power_of_two

_LEAST_COUNTERS = 1 << 14
_LOADS_IN_FLIGHT = tl.constexpr(64)  # of one thread; each takes a register

_stream = ContextVar("stream", default=0)


def counters(device: torch.device, count: int) -> Tensor:
    """At least `count` zeros, which kernels leave at zero: clearing them would cost a launch.

    Streams run side by side, so each has its own. A graph takes those of the run before its
    capture, as memory that was allocated while capturing may be another graph's scratch.
    """
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        _stream.set(torch.cuda.current_stream(device).cuda_stream)
    return _zeros(device, _stream.get(), power_of_two(max(count, _LEAST_COUNTERS)))


@cache
def _zeros(device: torch.device, stream: int, count: int) -> Tensor:
    return torch.zeros(count, dtype=torch.int32, device=device)


@triton.jit
def own_share(steps):
    """The first of this program's `steps`, and its stop. The grid's second side is the splits."""
    share = tl.cdiv(steps, tl.num_programs(1))
    first = tl.program_id(1) * share
    return first, tl.minimum(first + share, steps)


@triton.jit
def arrives_last(counter, programs):
    """Whether the others that share the `counter` have all stored their results."""
    tl.debug_barrier()  # one thread announces the stores of all
    is_last = tl.atomic_add(counter, 1, sem="acq_rel", scope="gpu") == programs - 1
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def sum_of_splits(at, stride, inside, THREADS: tl.constexpr):
    """Other multiprocessors wrote these, so the loads bypass this one's cache.

    The number of splits is no constant, or each size of matrix would compile its own kernel.
    """
    AT_ONCE: tl.constexpr = max(1, min(8, _LOADS_IN_FLIGHT * THREADS // at.numel))
    total, splits = tl.zeros(at.shape, tl.float32), tl.num_programs(1)
    for first in range(0, splits, AT_ONCE):
        for index in tl.static_range(AT_ONCE):
            live = inside & (first + index < splits)
            total += tl.load(at + (first + index) * stride, live, 0, cache_modifier=".cg")
    return total
