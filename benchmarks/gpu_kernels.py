"""Times single kernels as a decode step meets them: in a graph, with operands out of cache."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from seeded_models import Shape
from torch.utils._pytree import tree_leaves

from ailia_kernels import Packed, Scoring, ops
from ailia_kernels.selfcheck import Operands, last_places, moved

_PAST_THE_CACHE = 160 << 20  # bytes; an H100's L2 holds 50 MB
_MOST_COPIES = 128


class Case(NamedTuple):
    name: str
    operation: str
    arguments: tuple[Any, ...]


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def products(shape: Shape, tokens: int) -> Iterator[Case]:
    make, width = Operands(), shape.width
    queries, keys = shape.heads * shape.head_size, shape.key_heads * shape.head_size
    x, norm, depth = make.floats(tokens, width), make.norm(width), len(shape.mlp_widths)
    sizes = (Type.Q4_K, queries), (Type.Q4_K, keys), (Type.Q6_K, keys)
    yield Case("Q, K and V", "project", (x, [make.matrix(*size, width) for size in sizes], norm))
    plain = [("attention output", Type.Q4_K, width, queries)]
    for mlp in sorted(set(shape.mlp_widths)):
        gate, up = (make.matrix(Type.Q4_K, mlp, width) for _ in range(2))
        yield Case(f"gate and up, {mlp}", "gated_project", (x, gate, up, "gelu", norm))
        plain += [
            (f"down, {mlp}, {type.name}", type, width, mlp) for type in (Type.Q4_K, Type.Q6_K)
        ]
    gate = make.matrix(Type.BF16, 256, width)
    yield Case("per-layer gate", "gate_values", (x, gate, make.floats(tokens, 256), "gelu"))
    plain.append(("per-layer projection", Type.BF16, width, 256))
    plain.append(("per-layer inputs", Type.BF16, 256 * depth, width))
    for name, type, rows, columns in plain:
        yield Case(
            name, "project", (make.floats(tokens, columns), [make.matrix(type, rows, columns)])
        )
    if tokens == 1:
        yield Case(
            "head", "capped_project", (x, make.matrix(Type.Q4_K, shape.vocabulary, width), 30.0)
        )


def attention(shape: Shape, tokens: int, depth: int) -> Iterator[Case]:
    make = Operands()
    for size, length in (
        (shape.head_size, max(shape.window, tokens)),
        (2 * shape.head_size, depth),
    ):
        queries, cache = (
            make.floats(tokens, shape.heads, size),
            make.cache([length], shape.key_heads, size),
        )
        arguments = queries, cache, last_places([length], [tokens]), Scoring(size**-0.5)
        yield Case(f"attention, {length:,} keys of {size}", "cached_attention", arguments)


def size_in_bytes(case: Case) -> int:
    leaves = [
        leaf.data if isinstance(leaf, Packed) else leaf for leaf in tree_leaves(case.arguments)
    ]
    return sum(leaf.nbytes for leaf in leaves if isinstance(leaf, torch.Tensor))


def timer(case: Case, device: torch.device) -> Callable[[], float]:
    """Gives the seconds of one call. Each use captures anew, with the settings of that moment."""
    count = min(_MOST_COPIES, _PAST_THE_CACHE // size_in_bytes(case) + 2)
    first = moved(case.arguments, device)
    copies = [moved(first, device) for _ in range(count if device.type == "cuda" else 1)]
    operation = getattr(ops, case.operation)
    return lambda: seconds(lambda: [operation(*each) for each in copies], device) / len(copies)


def seconds(function: Callable[[], Any], device: torch.device, repeats: int = 20) -> float:
    _, replay = ops.capture(function, device)
    wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        replay()
    wait(device)
    return (time.perf_counter() - start) / repeats


def bandwidth(shape: Shape, device: torch.device, depth: int) -> Iterator[tuple[str, str]]:
    memory = torch.ones(1 << (28 if device.type == "cuda" else 20), device=device)
    limit = memory.nbytes / seconds(memory.sum, device)
    yield "summing a large array", f"{limit / 1e9:,.0f} GB/s"
    for case in (*products(shape, 1), *attention(shape, 1, depth)):
        taken = timer(case, device)()
        rate = size_in_bytes(case) / taken
        yield (
            case.name,
            f"{1e6 * taken:.1f} µs, {rate / 1e9:,.0f} GB/s, {rate / limit:.0%} of that",
        )
