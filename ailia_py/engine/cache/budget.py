"""How much memory the cache may take."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path

import psutil
import torch

from ailia_py.errors import InvalidInputError
from ailia_py.models.placement import WORKING_ROOM, free_gpu_memory

__all__ = ["budget_across", "budget_on", "parse_size"]

_SIZE = re.compile(r"(\d{1,20}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?))?b?")
_CGROUPS = (  # versions 2 and 1: the file with the limit, and the statistic that cannot be dropped
    (Path("/sys/fs/cgroup/memory.max"), "anon"),
    (Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"), "total_rss"),
)


def parse_size(size: int | str) -> int:
    """Bytes, from a number of them or from text such as "4GB", "4g" or "512 MiB"."""
    if found := _SIZE.fullmatch(str(size).strip().lower()):
        number, prefix, binary = found.groups()
        power = "kmgt".index(prefix) + 1 if prefix else 0
        if count := int(float(number) * (1024 if binary else 1000) ** power):
            return count
    raise InvalidInputError(f"cache_memory must be a size such as 4GB or 512MiB, not {size!r:.40}")


def budget_on(device: torch.device, wanted: int | None, one_context: int, slots: int) -> int:
    """The `wanted` bytes, as far as a GPU has them.

    By default a share of the free memory: more if one full context needs it, and no more than
    holds a finished context beside each running one.
    """
    free, on_gpu = _free_memory(device), device.type == "cuda"
    free = max(free - WORKING_ROOM, free // 2)
    if wanted is not None:
        return min(wanted, free) if on_gpu else wanted
    share = free * 3 // 4 if on_gpu else free // 2
    return min(max(share, min(one_context, free * 9 // 10)), 2 * slots * one_context)


def budget_across(
    kinds: Iterable[Mapping[torch.device, int]], wanted: int | None, one_context: int, slots: int
) -> int:
    """One budget for all devices, within which none gets more than `budget_on` gives it.

    `kinds` are the things that may fill it, such as a window's page, with their bytes by device.
    """
    shares: dict[torch.device, Fraction] = {}  # the most that each can get of what is held
    for sizes in kinds:
        for device, size in sizes.items():
            share = Fraction(size, sum(sizes.values()))
            shares[device] = max(share, shares.get(device, share))
    budget = min(
        budget_on(device, wanted and math.ceil(wanted * share), int(one_context * share), slots)
        // share
        for device, share in shares.items()
    )
    return min(budget, wanted or budget)


def _free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return free_gpu_memory(device)
    free = psutil.virtual_memory().available
    for limit, statistic in _CGROUPS:
        with suppress(OSError, ValueError, KeyError):  # no container, or a limit of "max"
            words = limit.with_name("memory.stat").read_text().split()
            used = dict(zip(words[::2], words[1::2], strict=True))[statistic]
            free = min(free, int(limit.read_text()) - int(used))
    return free
