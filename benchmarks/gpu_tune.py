"""Regenerates the table of launch settings on this GPU, by timing each kernel at real shapes.

python benchmarks/gpu_tune.py [--shapes E2B E4B] [--output settings.json]
"""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import gpu_kernels
import torch
from seeded_models import SHAPES
from triton.runtime.errors import OutOfResources

from ailia_kernels.cuda import attention, launch, products
from ailia_kernels.selfcheck import ROUNDED, compare

Settings = dict[str, int]

_FEW = {"ROWS": (4, 8, 16, 32), "num_warps": (1, 2, 4, 8, 16)}
_ATTENTION = {"KEYS": (16, 32, 64), "num_warps": (4, 8), "num_stages": (1, 2, 3)}
CHOICES = {
    "packed_few": _FEW,
    "dense_few": _FEW | {"ROWS": (1, 2, 4, 8, 16)},
    "many": {"TOKENS": (64, 128), "ROWS": (32, 64, 128), "num_warps": (4, 8), "num_stages": (2, 3)},
    "decode_attention": {"SPLITS": (8, 16, 32, 64), "PART": (64, 128, 256), **_ATTENTION},
    "prefill_attention": {"ROWS": (16, 32, 64), "PART": (128, 256), **_ATTENTION},
}


def search(
    start: Settings, choices: dict[str, Iterable[int]], cost: Callable[[Settings], float]
) -> Settings:
    """One setting at a time: every combination would take an hour to compile."""
    best, least = start, cost(start)
    for name, values in choices.items():
        for candidate in [best | {name: value} for value in values if value != best[name]]:
            if (found := cost(candidate)) < least:
                best, least = candidate, found
    return best


def using(settings: Callable[..., Settings], function: Callable[[], float]) -> float:
    with (
        patch.object(products, "settings", settings),
        patch.object(attention, "settings", settings),
    ):
        return function()


def tune(cases: Iterable[gpu_kernels.Case], device: torch.device) -> dict[str, dict[str, Settings]]:
    timers, examples = defaultdict(list), {}
    for case in cases:
        asked = []
        timer = gpu_kernels.timer(case, device)
        using(lambda *key, asked=asked: asked.append(key) or launch.settings(*key), timer)
        if asked:  # otherwise the product went to cuBLAS
            timers[asked[0]].append(timer)
            examples[asked[0]] = case

    table = {kernel: dict(entries) for kernel, entries in launch.table().items()}
    for key, group in timers.items():

        def cost(candidate: Settings, group: list[Callable[[], float]] = group) -> float:
            try:
                return sum(using(lambda *_: candidate, timer) for timer in group)
            except OutOfResources:
                return math.inf

        (kernel, *size), case = key, examples[key]
        best = search(launch.settings(*key), CHOICES[kernel], cost)
        check = partial(compare, case.operation, case.arguments, device)
        if not using(lambda *_, best=best: best, check) < ROUNDED:
            raise ArithmeticError(f"{case.name} is wrong with the settings {best}")
        table[kernel]["x".join(map(str, size))] = best
        print(f"{case.name}: {kernel} {size} {best}", flush=True)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["E2B"])
    parser.add_argument("--output", type=Path, default=launch.TABLE_PATH)
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    cases = [
        case
        for shape in map(SHAPES.get, options.shapes)
        for tokens in (1, min(512, shape.window))
        for case in (
            *gpu_kernels.products(shape, tokens),
            *gpu_kernels.attention(shape, tokens, 4096),
        )
    ]
    table = {"tuned_on": torch.cuda.get_device_name(), "kernels": tune(cases, torch.device("cuda"))}
    options.output.write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
