"""Regenerates the table of launch settings on this GPU.

    python benchmarks/gpu_tune.py [--shapes E2B E4B] [--tokens 1 32] [--output settings.json]

Each alternative is timed inside a whole captured step, because a kernel's best settings depend on
the neighbours that it overlaps with.
"""

import argparse
import json
import math
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import gpu_kernels
import seeded_models
import torch
from triton.runtime.errors import OutOfResources

from ailia_kernels.cuda import attention, launch, products
from ailia_kernels.selfcheck import ROUNDED
from ailia_py import load_model
from ailia_py.engine.cache import PagedCache
from ailia_py.engine.cache.prefixes import Prefix
from ailia_py.engine.runner import Chunk, Runner

Settings = dict[str, int]
Key = tuple  # a kernel and a size, as `launch.settings` takes them
Step = Callable[[], torch.Tensor]

_MOST_REPLIES = 64  # a step of more tokens is one prompt's
_DEPTH = 1024
_NOISE = 1.002  # an alternative must be this much faster


def _grid(**choices: tuple[int, ...]) -> list[Settings]:
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


_PROGRAMS = _grid(PROGRAMS=(1, 128, 256, 512, 1024))


def alternatives(kernel: str, tokens: int) -> list[list[Settings]]:
    """Rounds of changes. Each round is tried on the winner of the one before."""
    if kernel == "packed_matvec":
        return [_grid(ROWS=(8, 16, 32), WORDS=(2, 4), num_warps=(1, 2, 4, 8, 16)), _PROGRAMS]
    if kernel == "exact_matmul":
        return [_grid(num_warps=(1, 2, 4, 8)), _PROGRAMS]
    if kernel == "dense_matvec":
        return [_grid(ROWS=(1, 2, 4, 8, 16), WORDS=(1, 2, 4), num_warps=(2, 4, 8))]
    if kernel.endswith("decode_attention"):
        splits = (1, 2, 4, 8) if tokens > 4 else (8, 16, 32)
        return [
            _grid(
                KEYS=(16, 32, 64),
                PART=(64, 128, 256),
                SPLITS=splits,
                num_warps=(4, 8),
                num_stages=(2,),
            )
        ]
    if kernel.endswith("prefill_attention"):
        return [
            _grid(
                ROWS=(16, 32, 64),
                KEYS=(16, 32, 64),
                PART=(128, 256),
                num_warps=(4, 8),
                num_stages=(2,),
            )
        ]
    blocks = (tokens,) if tokens <= _MOST_REPLIES else (64, 128)
    tiles = _grid(ROWS=(32, 64), num_warps=(4,)) + _grid(ROWS=(128,), num_warps=(8,))
    return [
        [tile | rest for tile in tiles for rest in _grid(TOKENS=blocks, num_stages=(2, 3))],
        _PROGRAMS,
    ]


@contextmanager
def using(settings: Callable[..., Settings]) -> Iterator[None]:
    with (
        patch.object(products, "settings", settings),
        patch.object(attention, "settings", settings),
    ):
        yield


def shallow(shape: seeded_models.Shape) -> seeded_models.Shape:
    """Every kind of layer, in a model that is quick to capture and still larger than the cache."""
    first, last = (shape.mlp_widths[end] for end in (0, -1))
    widths = (first,) * shape.period + (last,) * shape.period
    return replace(shape, mlp_widths=widths, shared_layers=shape.period)


def make_step(model: torch.nn.Module, tokens: int, depth: int = _DEPTH) -> Step:
    """Replies that decode together, or a chunk of one prompt."""
    replies = tokens if tokens <= _MOST_REPLIES else 1
    cache, each = PagedCache(model, depth + tokens, replies, 1 << 33), tokens // replies
    for slot in range(replies):
        cache.open(slot, Prefix([], 0, None, 0), depth)
        cache.extend(slot, depth + each)
        cache.lengths[slot] = depth
    for group in cache.groups:
        for page in group.allocated.values():
            page.normal_(0, 0.1)
    runner = Runner(model, cache)
    chunks = [
        Chunk(slot, [300 + (slot + i) % 200 for i in range(each)], 1) for slot in range(replies)
    ]
    table = runner._table(chunks, tokens).to(model.device)
    wanted = None if replies == tokens else torch.tensor([tokens - 1], device=model.device)
    return lambda: runner._forward(table, wanted)[0]


def tune(step: Step, tokens: int, device: torch.device, known: dict[Key, Settings]) -> None:
    """Add the best settings of the step's kernels, one after another, to `known`."""
    asked: list[Key] = []

    def with_trial(trial: dict[Key, Settings]) -> Callable[..., Settings]:
        return lambda *key: (
            asked.append(key) or trial.get(key) or known.get(key) or launch.settings(*key)
        )

    def cost(key: Key, candidate: Settings) -> float:
        with using(with_trial({key: candidate})), suppress(OutOfResources):
            return gpu_kernels.seconds(step, device)
        return math.inf

    with using(with_trial({})):
        wanted = step()
    for key in [key for key in dict.fromkeys(asked) if key not in known and key[1] >= tokens]:
        best = launch.settings(*key)
        first = least = cost(key, best)
        for changes in alternatives(key[0], tokens):
            for candidate in [best | change for change in changes]:
                if (found := cost(key, candidate)) * _NOISE < least:
                    best, least = candidate, found
        known[key] = best
        with using(with_trial({})):
            if not (step() - wanted).norm() < ROUNDED * wanted.norm():
                raise ArithmeticError(f"the logits are wrong with the settings {best} for {key}")
        print(f"{key}: {best}, a step from {1e6 * first:.0f} to {1e6 * least:.0f} µs", flush=True)


def first_rounds(tokens: int) -> Iterator[Callable[..., Settings]]:
    """Settings that between them make a step compile what `tune` will try first."""
    rounds = {kernel: alternatives(kernel, tokens)[0] for kernel in launch.table()}
    for index in range(max(map(len, rounds.values()))):
        yield partial(
            _changed, {name: each[index % len(each)] for name, each in rounds.items()}, tokens
        )


def _changed(changes: dict[str, Settings], tokens: int, kernel: str, *size: int) -> Settings:
    return launch.settings(kernel, *size) | (changes[kernel] if size[0] >= tokens else {})


@cache
def _load(path: Path) -> torch.nn.Module:
    return load_model(path, "cuda")


def _compile(path: Path, tokens: int, settings: Callable[..., Settings]) -> None:
    with torch.no_grad(), using(settings), suppress(OutOfResources):
        make_step(_load(path), tokens)()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=seeded_models.SHAPES, default=["E2B", "E4B"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 4, 8, 32, 128, 512])
    parser.add_argument("--output", type=Path, default=launch.TABLE_PATH)
    parser.add_argument("--jobs", type=int, default=4, help="compiling processes; 2 GB of GPU each")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")

    known: dict[Key, Settings] = {}
    for name in options.shapes:
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            layout = seeded_models.model_layout(shallow(seeded_models.SHAPES[name]))
            path = seeded_models.write(Path(folder, "model.gguf"), layout)
            if options.jobs > 1:  # they only fill Triton's cache
                with ProcessPoolExecutor(
                    options.jobs, multiprocessing.get_context("spawn")
                ) as pool:
                    work = [(n, settings) for n in options.tokens for settings in first_rounds(n)]
                    list(pool.map(partial(_compile, path), *zip(*work, strict=True)))
            model = load_model(path, "cuda")
            for tokens in options.tokens:
                tune(make_step(model, tokens), tokens, model.device, known)

    kernels = {kernel: dict(entries) for kernel, entries in launch.table().items()}
    for (kernel, *size), best in known.items():
        kernels[kernel]["x".join(map(str, size))] = best
    table = {"tuned_on": torch.cuda.get_device_name(), "kernels": kernels}
    options.output.write_text(json.dumps(table, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
