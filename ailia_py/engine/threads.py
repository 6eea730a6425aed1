"""How many threads compute."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from .cores import performance_cores

__all__ = ["default_threads", "thread_count", "using_threads"]

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave to this process."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # no such file, or a quota of "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def default_threads() -> int:
    """PyTorch's count, but no more than can run, and the performance cores unless one was chosen.

    Every launch ends with its slowest thread, which an efficiency core would be.
    """
    count, fast = torch.get_num_threads(), performance_cores()
    if fast and "OMP_NUM_THREADS" not in os.environ:
        unchosen = psutil.cpu_count(logical=False), psutil.cpu_count()
        count = min(count, fast) if count in unchosen else count
    return min(count, usable_cores())


def thread_count(requested: int) -> int:
    """The `requested` count, but no more than can run; for 0, the default."""
    return min(requested, usable_cores()) or default_threads()


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count == before:
        yield
        return
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
