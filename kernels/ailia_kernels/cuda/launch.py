"""Starts a kernel, with the settings that `settings.json` gives for its size."""

import json
import math
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

TABLE_PATH = Path(__file__).with_name("settings.json")


@cache
def table() -> dict[str, dict[str, dict[str, int]]]:
    """By kernel, then by size: "ROWSxCOLUMNS" of a product's matrices, or a head's size."""
    return json.loads(TABLE_PATH.read_text(encoding="utf-8"))["kernels"]


@lru_cache(maxsize=1024)
def settings(kernel: str, *size: int) -> dict[str, int]:
    """The entry whose size is nearest by ratio, so that no model waits for tuning."""

    def distance(key: str) -> float:
        sides = zip(map(int, key.split("x")), size, strict=True)
        return sum(abs(math.log(side / wanted)) for side, wanted in sides)

    return table()[kernel][min(table()[kernel], key=distance)]


def launch(kernel: Any, grid: tuple[int, ...], output: Tensor, *args: Any, **options: Any) -> None:
    """Every kernel takes its output first."""
    if not math.prod(grid):
        return
    overlap = overlaps(output.device)
    with torch.cuda.device_of(output):  # Triton uses the current GPU, wherever the tensors are
        kernel[grid](output, *args, OVERLAP=overlap, launch_pdl=overlap, **options)


@cache
def overlaps(device: torch.device) -> bool:
    """Whether the device can do what `overlap.py` describes."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)


def blocks(count: int, size: int) -> int:
    return -(-count // size)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def aligned(x: Tensor) -> Tensor:
    """The same values, contiguous and on a 16-byte boundary."""
    if x.is_contiguous() and x.storage_offset() * x.element_size() % 16 == 0:
        return x
    return x.clone(memory_format=torch.contiguous_format)


def last_dense(x: Tensor) -> Tensor:
    """The same values, adjacent in the last dimension; the others may have any stride."""
    return x if x.stride(-1) == 1 else x.contiguous()
