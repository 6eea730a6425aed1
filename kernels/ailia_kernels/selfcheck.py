"""Checks a device's kernels against `reference.py`, on seeded operands of Gemma 4 E2B's shapes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from . import ops, q8_rows, reference
from .formats import FORMATS
from .operands import (
    PAGE_TOKENS,
    Activation,
    ExpertStacks,
    LayerCache,
    LayerKV,
    LayerPages,
    LowRank,
    LowRankTable,
    Norm,
    Packed,
    Rotation,
    Scoring,
    SlotMapping,
    Stack,
    Weight,
)
from .recurrence import UNREAD_ROW, ZERO_ROW, Decay, StateRows
from .torch_internals import tree_leaves, tree_map

__all__ = ["Check", "Operands", "checks", "compare", "last_places", "moved", "paged"]

EXACT = 1e-4  # float32 throughout
HALF = 3e-3  # float16 and 8-bit caches, and products in 16-bit integers
ROUNDED = 2e-2  # activations in 8 bits (CPU) or in bfloat16 (many tokens on CUDA)

_WIDTH, _MLP, _HEADS, _VOCABULARY = 1536, 6144, 8, 262_144
_TOKENS = (1, 4, 70)  # one, a few, many
_LENGTHS = (4096, 700)  # of the sequences that attention sees


class Check(NamedTuple):
    operation: str
    case: str
    tolerance: float
    error: Callable[[torch.device], float]  # relative to the reference's norm


@lru_cache
def _random_blocks(type: Type, count: int = 4096) -> tuple[Tensor, Tensor]:
    """Blocks of random bytes, and the standard deviation of each one's weights."""
    format, generator = FORMATS[type], torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (count, format.block_bytes), dtype=torch.uint8, generator=generator)
    weights = reference.lookup(
        Packed(blocks, type, (count, format.block_size)), torch.arange(count)
    )
    return blocks, weights.std(1)


class Operands:
    """Seeded operands, on the CPU."""

    def __init__(self, seed: int = 0) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def floats(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def norm(self, width: int) -> Norm:
        return Norm(1 + 0.2 * self.floats(width), 1e-6)

    def stored(self, type: Type, rows: int, columns: int) -> Packed:
        """Any bytes are valid codes; the float16 fields are set so that products are near 1."""
        format = FORMATS[type]
        count = rows * columns // format.block_size
        if format.halves:
            shape = count, format.block_bytes
            blocks = torch.randint(256, shape, dtype=torch.uint8, generator=self._generator)
        else:  # the scales have some other form, so take random blocks that happen to suit
            pool, spreads = _random_blocks(type)
            ranks = torch.randint(len(pool) // 32, (count,), generator=self._generator)
            blocks = pool[(spreads * columns**0.5).log().abs().argsort()[ranks]]
        spread = 2**format.bits * (32 if format.groups > 1 else 1) / 2
        for offset in format.halves:
            halves = self.floats(len(blocks), 1) / (spread * columns**0.5)
            blocks[:, offset : offset + 2] = halves.half().view(torch.uint8)
        return Packed(blocks.view(rows, -1), type, (rows, columns))

    def matrix(self, type: Type, rows: int, columns: int) -> Weight:
        if type in FORMATS:
            return reference.tile(self.stored(type, rows, columns))
        return (self.floats(rows, columns) / columns**0.5).to(reference.FLOAT_TYPES[type])

    def stack(self, type: Type, count: int, rows: int, columns: int, terms: bool) -> Stack:
        """With `terms`, it has biases and scales."""
        matrices = [self.matrix(type, rows, columns).data for _ in range(count)]
        extra = (self.floats(count, rows), 3 + self.floats(count)) if terms else ()
        return Stack(
            torch.stack(matrices), type if type in FORMATS else None, (rows, columns), *extra
        )

    def experts(
        self,
        types: tuple[Type, Type, Type],
        sizes: tuple[int, int, int],
        activation: Activation = "silu",
        terms: bool = False,
    ) -> ExpertStacks:
        """`types` are those of gate, up and down; `sizes` are the count, hidden size and width."""
        count, hidden, width = sizes
        gate, up = (self.stack(type, count, hidden, width, terms) for type in types[:2])
        return ExpertStacks(gate, up, self.stack(types[2], count, width, hidden, terms), activation)

    def low_rank(self, rank: int, rows: int, columns: int) -> LowRank:
        a, b = self.floats(rank, columns) / columns**0.5, self.floats(rows, rank) / rank**0.5
        return LowRank(a, b, 2 + self.floats(1)[0].tanh())

    def low_ranks(self, ranks: list[int], rows: int, columns: int) -> LowRankTable:
        """Adapters 1, 2 and so on have these `ranks`. One with 0 leaves the layer alone."""
        members = [self.low_rank(rank, rows, columns) if rank else None for rank in [0, *ranks]]
        return LowRankTable([each and each.padded(torch.device("cpu")) for each in members])

    def cache(self, lengths: list[int], key_heads: int, size: int) -> LayerCache:
        """Slots of these lengths, with NaNs beyond them."""
        shape = (len(lengths), key_heads, max(lengths) + 3, size)
        cache = LayerCache(self.floats(*shape).half(), self.floats(*shape).half())
        for slot, length in enumerate(lengths):
            cache.keys[slot, :, length:] = cache.values[slot, :, length:] = torch.nan
        return cache


def last_places(lengths: list[int], counts: list[int]) -> SlotMapping:
    """The last few tokens of each slot."""
    slots = torch.arange(len(lengths)).repeat_interleave(torch.tensor(counts))
    positions = torch.cat([torch.arange(n - k, n) for n, k in zip(lengths, counts, strict=True)])
    return SlotMapping(slots, positions, positions + 1)


def moved(operands: Any, device: torch.device) -> Any:
    """A copy on the device."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Packed):
            return replace(leaf, data=move(leaf.data))
        if isinstance(leaf, LowRankTable):
            return LowRankTable([each and each.padded(device) for each in leaf.members])
        return leaf.to(device, copy=True) if isinstance(leaf, Tensor) else leaf

    return tree_map(move, operands)


def paged(cache: LayerCache) -> LayerPages:
    """The same keys and values, in pages."""
    both = torch.stack(list(cache), 1)
    nan = torch.nan if both.is_floating_point() else 255  # which makes a scale NaN
    both = torch.nn.functional.pad(both, (0, 0, 0, -both.shape[3] % PAGE_TOKENS), value=nan)
    pieces = [piece for slot in both for piece in slot.split(PAGE_TOKENS, 2)]
    zero = both.new_zeros(pieces[0].shape)
    copies = [zero, *(piece.clone(memory_format=torch.contiguous_format) for piece in pieces)]
    distances = [(page.data_ptr() - zero.data_ptr()) // zero.itemsize for page in copies]
    table = torch.tensor(distances[1:], device=zero.device).view(len(both), -1)
    return LayerPages(zero[:1], zero[1:], table, dict(zip(distances, copies, strict=True)))


def compare(
    operation: str, arguments: tuple[Any, ...], device: torch.device, in_pages: bool = False
) -> float:
    """The worst relative error among an operation's results, cache and states; inf for a NaN."""
    ours, truth = moved(arguments, device), moved(arguments, torch.device("cpu"))
    if in_pages:
        ours = [paged(each) if isinstance(each, LayerCache) else each for each in ours]
    found = tree_leaves(getattr(ops, operation)(*ours))
    wanted = tree_leaves(getattr(reference, operation)(*truth))
    for cache, true_cache in zip(ours, truth, strict=True):
        if isinstance(cache, LayerKV):
            slots, _, capacity, _ = true_cache.shape
            for results, each in ((found, cache), (wanted, true_cache)):
                rows = [reference.gather(each, slot, slice(0, capacity)) for slot in range(slots)]
                results += [torch.stack(part).nan_to_num() for part in zip(*rows, strict=True)]
        elif isinstance(cache, StateRows):
            found.append(cache.states[UNREAD_ROW + 1 :])
            wanted.append(true_cache.states[UNREAD_ROW + 1 :])
    return max(map(_error, found, wanted))


def _error(found: Tensor, wanted: Tensor) -> float:
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return torch.inf
    ratio = (found.cpu().double() - wanted.double()).norm() / wanted.double().norm()
    return float(ratio.nan_to_num(torch.inf, torch.inf))


def checks(device: torch.device) -> Iterator[Check]:
    """Operands are made as the checks are asked for, so that few exist at one time."""
    kinds = _products, _adapters, _rows, _heads, _recurrent, _encoders
    for operation, case, tolerance, arguments in (
        each for cases in kinds for each in cases(Operands(), device)
    ):
        yield Check(operation, case, tolerance, partial(compare, operation, arguments))
        if any(isinstance(each, LayerCache) for each in arguments):
            error = partial(compare, operation, arguments, in_pages=True)
            yield Check(operation, f"{case}, in pages", tolerance, error)
    yield Check("capture", "replayed on new inputs", EXACT, _replay_error)


Cases = Iterator[tuple[str, str, float, tuple[Any, ...]]]


def _products(make: Operands, device: torch.device) -> Cases:
    def inputs(columns: int) -> Iterator[tuple[str, float, Tensor]]:
        for tokens in _TOKENS:
            exact = device.type == "cuda" and tokens < _TOKENS[-1]
            yield f"{tokens} tokens", EXACT if exact else ROUNDED, make.floats(tokens, columns)

    for type in (*FORMATS, *reference.FLOAT_TYPES):
        down = make.matrix(type, _WIDTH, _MLP)
        for case, tolerance, x in inputs(_MLP):
            yield "project", f"{type.name}, {case}", tolerance, (x, [down])
    experts = make.experts((Type.Q4_K, Type.Q4_K, Type.Q6_K), (12, 256, _WIDTH))
    for case, tolerance, x in inputs(_WIDTH):
        scores = make.floats(len(x), 12)
        yield "route", case, EXACT, (scores, 4)
        yield "mix_experts", case, tolerance, (x, experts, reference.route(scores, 4))
    norm = make.norm(_WIDTH)
    sizes = (Type.Q4_K, 2048), (Type.Q4_K, 256), (Type.Q6_K, 256)
    qkv = [make.matrix(type, rows, _WIDTH) for type, rows in sizes]
    gate, up = (make.matrix(Type.Q4_K, _MLP, _WIDTH) for _ in range(2))
    layer_gate = make.matrix(Type.F32, 256, _WIDTH)
    for case, tolerance, x in inputs(_WIDTH):
        yield "project", f"norm, Q, K and V, {case}", tolerance, (x, qkv, norm)
        yield "gated_project", case, tolerance, (x, gate, up, "gelu", norm)
        yield "gate_values", case, tolerance, (x, layer_gate, make.floats(len(x), 256), "gelu")
        yield "capped_project", case, tolerance, (20 * x, gate, 30.0)
    down, scale = make.matrix(Type.Q4_K, _WIDTH, _MLP), torch.tensor([0.7])
    for case, tolerance, x in inputs(_MLP):
        residual = make.floats(len(x), _WIDTH)
        yield "project_and_add", case, tolerance, (residual, x, down, norm, scale)
        yield "project", f"inputs beyond float16, {case}", tolerance, (1e6 * x, [down])


def _adapters(make: Operands, device: torch.device) -> Cases:
    norm, sizes = make.norm(_WIDTH), (2048, 256, 256)
    one = [make.low_rank(rank, rows, _WIDTH) for rank, rows in zip((16, 8, 20), sizes, strict=True)]
    several = [make.low_ranks(ranks, 256, _WIDTH) for ranks in ([16, 40, 0], [0, 8, 16])]
    for tokens in _TOKENS:
        x, products = make.floats(tokens, _WIDTH), [make.floats(tokens, rows) for rows in sizes]
        yield (
            "add_low_rank",
            f"norm, Q, K and V, {tokens} tokens",
            EXACT,
            (products, x, one, None, norm),
        )
        numbers = (torch.arange(tokens) * 2 // 3 + 2) % 4
        yield (
            "add_low_rank",
            f"3 adapters, {tokens} tokens",
            EXACT,
            (products[1:], x, several, numbers),
        )
        yield "apply_gate", f"{tokens} tokens", EXACT, (*make.floats(2, tokens, _MLP), "gelu")


def _rows(make: Operands, device: torch.device) -> Cases:
    ids = torch.tensor([0, 17, 99, 17])
    for type in FORMATS:
        table = make.stored(type, 100, 8960)
        yield "lookup", f"{type.name}, as stored", EXACT, (table, ids)
        yield "lookup", f"{type.name}, in tiles", EXACT, (reference.tile(table), ids)
    norm, scale = make.norm(_WIDTH), torch.tensor([0.7])
    for tokens in _TOKENS:
        x, residual = make.floats(2, tokens, _WIDTH)
        yield "rms_norm", f"{tokens} tokens", EXACT, (x, norm)
        yield "add_norm", f"{tokens} tokens", EXACT, (residual, x, norm, scale)
    rows = [[1, 1, 0, 1, 0.5], [40, 0.9, 0, 0.4, 0.7], [64, 1, 0.5, 2, 0.99]]
    settings = torch.tensor(rows).double()
    yield "sample", "3 rows", EXACT, (make.floats(3, _VOCABULARY), settings)


def _heads(make: Operands, device: torch.device) -> Cases:
    for size, key_heads, window in ((64, 2, 0), (128, 2, 0), (256, 1, 512), (512, 1, 0)):
        lengths = list(_LENGTHS)
        cache = make.cache(lengths, key_heads, size)
        for counts in ([1, 0], [3, 1], [50, 20]):
            tokens, places = sum(counts), last_places(lengths, counts)
            case = f"heads of {size}, {tokens} tokens"
            heads = [make.floats(tokens, count, size) for count in (_HEADS, key_heads, key_heads)]
            norms = [make.norm(size), make.norm(size), Norm(None, 1e-6)]
            angles = make.floats(tokens, size // 2)
            rotation = Rotation(angles.cos(), angles.sin(), interleaved=size < 256)
            yield "rotate_and_store", case, HALF, (heads, norms, rotation, cache, places)
            scoring = Scoring(size**-0.5, window)
            yield "cached_attention", case, HALF, (heads[0], cache, places, scoring)
            yield "rotary_attention", case, HALF, (heads, norms, rotation, cache, places, scoring)
            if device.type == "cpu" and counts[1]:
                q8 = LayerCache(*map(q8_rows.pack, cache))
                arguments = heads, norms, rotation, q8, places, scoring
                yield "rotary_attention", f"{case}, q8 cache", HALF, arguments


def _recurrent(make: Operands, device: torch.device) -> Cases:
    """With Qwen 3.5's size of head. One sequence goes on from its state, and another starts."""
    key_heads, value_heads, size, taps = 2, 4, 128, 4
    count = 2 * key_heads + value_heads
    decay = Decay(-make.floats(value_heads).abs(), make.floats(value_heads))
    for counts in ([1, 3], [50, 20]):
        tokens, slots = sum(counts), last_places(counts, counts).slots
        held, after = UNREAD_ROW + 1, torch.full((tokens,), UNREAD_ROW)
        before = torch.where(slots == 0, held, ZERO_ROW)
        after[counts[0] - 1], after[-1] = held + 1, held + 2
        conv, delta = (
            StateRows(make.floats(held + 3, *shape), slots, before, after)
            for shape in ((taps - 1, count * size), (value_heads, size, size))
        )
        conv.states[ZERO_ROW] = delta.states[ZERO_ROW] = 0
        heads, gates = make.floats(tokens, count, size), make.floats(2, tokens, value_heads)
        case, weight = f"{tokens} tokens", make.floats(count * size, taps)
        yield "causal_conv", case, EXACT, (heads.flatten(1), weight, conv, True)
        yield "delta_rule", case, EXACT, (heads, *gates, decay, delta)


def _encoders(make: Operands, device: torch.device) -> Cases:
    """With SigLIP's sizes. Only where they are used: other devices leave all this to PyTorch."""
    if device.type == "cpu":
        yield "activate", "GELU", EXACT, (make.floats(_TOKENS[-1], _MLP), "gelu")
    if not ops.fast_int16(device):
        return
    for type in (Type.F16, Type.BF16):
        operands = make.floats(70, 3072), make.matrix(type, 768, 3072), make.floats(768)
        yield "encoder_linear", f"{type.name}, 70 tokens", HALF, operands
    for size in (64, 72):
        heads = make.floats(3, 1, 630, 4, size)
        yield "encoder_attention", f"heads of {size}, 630 tokens", HALF, (*heads, size**-0.5)


def _replay_error(device: torch.device) -> float:
    make, lengths = Operands(), [700]
    operands = make.floats(1, _WIDTH), make.matrix(Type.Q4_K, _HEADS * 256, _WIDTH)
    x, weight, cache, places = moved(
        (*operands, make.cache(lengths, 1, 256), last_places(lengths, [1])), device
    )

    def step() -> Tensor:
        queries = ops.project(x, [weight])[0].view(1, _HEADS, 256)
        return ops.cached_attention(queries, cache, places, Scoring(256**-0.5))

    _, replay = ops.capture(step, device)
    x.neg_()
    places.positions.sub_(300)
    places.lengths.sub_(300)
    return _error(replay(), step().cpu())
