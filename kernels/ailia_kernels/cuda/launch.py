"""Starts a kernel, with the settings that `settings.json` gives for its size."""

import json
import math
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from .. import targets
from ..operands import Norm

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
    """Every kernel takes its output first.

    Each stage holds a step's operands in shared memory, of which cards have 64 to 227 KB. The
    table knows neither the card nor the weights' types, so stages that do not fit are given up.
    """
    if not math.prod(grid):
        return
    try:
        with torch.cuda.device_of(output):  # Triton uses the current GPU, wherever the tensors are
            kernel[grid](output, *args, **suited(options, kernel, targets.of(output.device)))
    except OutOfResources as error:  # raised before anything is queued, also while capturing
        if error.name != "shared memory" or (stages := options.get("num_stages", 1)) == 1:
            raise
        launch(kernel, grid, output, *args, **options | {"num_stages": stages - 1})


def suited(options: dict[str, Any], kernel: Any, target: targets.Target) -> dict[str, Any]:
    """The `options` that the target knows, and those of its facts that the kernel names."""
    facts = {
        "DOUBLED": target.doubles_operands,
        "OVERLAP": target.overlaps,
        "PTX": target.has_ptx,
        "TF32": target.has_tf32,
        "THREADS": target.warp_size * options.get("num_warps", 4),
    }
    options = options | {name: fact for name, fact in facts.items() if name in kernel.arg_names}
    if target.backend == "cuda":
        return options | {"launch_pdl": target.overlaps}
    return {name: value for name, value in options.items() if name not in ("launch_pdl", "maxnreg")}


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


def norm_arguments(norm: Norm | None) -> tuple[Tensor | None, float | None]:
    """A kernel's `gain` and `eps`."""
    if norm is None:
        return None, None
    return None if norm.weight is None else aligned(norm.weight), float(norm.eps)
