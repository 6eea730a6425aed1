"""Every operation in plain PyTorch: the truth for the CPU and CUDA kernels, and their fallback."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TypeVar

import gguf
import torch
import torch.nn.functional as F
from torch import Tensor

from . import q8_rows
from .encoders import encoder_attention as encoder_attention
from .encoders import encoder_linear as encoder_linear
from .formats import FORMATS, Format
from .operands import (
    PAGE_TOKENS,
    SWIGLU_LIMIT,
    SWIGLU_SLOPE,
    TILE_ROWS,
    Activation,
    ExpertStacks,
    LayerCache,
    LayerKV,
    LowRank,
    LowRankTable,
    Norm,
    Packed,
    Rotation,
    Routing,
    Scoring,
    SlotMapping,
    Stack,
    Weight,
)
from .recurrence import causal_conv as causal_conv
from .recurrence import delta_rule as delta_rule

Result = TypeVar("Result")

FLOAT_TYPES = {
    gguf.GGMLQuantizationType.F32: torch.float32,
    gguf.GGMLQuantizationType.F16: torch.float16,
    gguf.GGMLQuantizationType.BF16: torch.bfloat16,
}
MOST_CANDIDATES = 64  # the largest top-k of `sample`
MOST_CAPTURED = 16
_SLICE_ELEMENTS = 1 << 24  # of a packed matrix that exist as floats at one time
_QUERY_BLOCK = 128  # keeps attention's memory linear in the prompt


def tile(weight: Packed) -> Packed:
    """Rearrange a matrix from the file's layout into tiles, losslessly."""
    rows = F.pad(weight.data, (0, 0, 0, -weight.shape[0] % TILE_ROWS))
    blocks = rows.view(len(rows) // TILE_ROWS, TILE_ROWS, -1, weight.format.block_bytes)
    fields = [
        blocks[..., offset : offset + size].transpose(1, 2).flatten(2)
        for offset, size in weight.format.fields()
    ]
    return Packed(torch.cat(fields, 2).flatten(1), weight.type, weight.shape, TILE_ROWS)


def file_rows(weight: Packed, ids: Tensor) -> Tensor:
    """The bytes of some rows as a GGUF file holds them: uint8 [ids, row bytes]."""
    n = weight.tile_rows
    if n == 1:
        return weight.data.index_select(0, ids)
    blocks = weight.data.unflatten(1, (-1, weight.format.block_bytes * n))
    tiles, lanes = ids // n, ids % n
    fields = [
        blocks[..., offset * n : (offset + size) * n].unflatten(2, (n, size))[tiles, :, lanes]
        for offset, size in weight.format.fields()
    ]
    return torch.cat(fields, 2).flatten(1)


class _Blocks:
    """A `formats.description.Block` whose lanes are tensors [blocks, 1]."""

    def __init__(self, rows: Tensor, format: Format) -> None:
        self._bytes = rows.view(-1, format.block_bytes)
        entries = format.grid() if format.grid else ()
        self._grid = rows.new_tensor(entries, dtype=torch.int32)

    def word(self, offset: int) -> Tensor:
        return self._field(offset, 4).view(torch.int32)

    def half(self, offset: int) -> Tensor:
        return self._field(offset, 2).view(torch.float16).float()

    def narrow(self, offset: int, size: int) -> Tensor:
        return F.pad(self._field(offset, size), (0, 4 - size)).view(torch.int32)

    def as_float(self, bits: Tensor, size: int) -> Tensor:
        return bits.view(torch.float32) if size == 4 else bits.short().view(torch.float16).float()

    def grid(self, index: Tensor) -> Tensor:
        return self._grid[index]

    def _field(self, offset: int, size: int) -> Tensor:
        return self._bytes[:, offset : offset + size].clone(memory_format=torch.contiguous_format)


def lookup(table: Packed, ids: Tensor) -> Tensor:
    """Dequantized rows: float32 [ids, columns]."""
    rows = file_rows(table, ids)
    if table.type in FLOAT_TYPES:
        return rows.view(FLOAT_TYPES[table.type]).float()
    if table.type not in FORMATS:
        return torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), table.type)).to(ids.device)
    format, values = table.format, []
    blocks, codebook = _Blocks(rows, format), rows.new_tensor(list(format.codebook))
    for index in range(format.groups):
        words, scale, minimum = format.read_group(blocks, index)
        codes = torch.cat(words, 1).view(torch.uint8)
        codes = codebook[codes.int()] if format.codebook else codes
        group = scale * (codes.float() - format.zero)
        values.append(group if minimum is None else group - minimum)
    return torch.cat(values, 1).view(len(ids), table.shape[1])


def row_slices(weight: Packed) -> Iterator[Tensor]:
    """Row numbers, in runs that are small enough to dequantize at once."""
    rows, columns = weight.shape
    yield from torch.arange(rows, device=weight.data.device).split(_SLICE_ELEMENTS // columns + 1)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    weight = None if norm.weight is None else norm.weight.float()
    return F.rms_norm(x.float(), x.shape[-1:], weight, norm.eps).to(x.dtype)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return F.gelu(x, approximate="tanh") if activation == "gelu" else F.silu(x)


def apply_gate(gates: Tensor, values: Tensor, activation: Activation) -> Tensor:
    """What a gated MLP makes of its two products."""
    if activation != "clamped_swiglu":
        return activate(gates, activation) * values
    gates = gates.clamp(max=SWIGLU_LIMIT)
    return (
        gates * (SWIGLU_SLOPE * gates).sigmoid() * (values.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT) + 1)
    )


def soft_cap(x: Tensor, cap: float) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x


def _linear(x: Tensor, weight: Weight) -> Tensor:
    if isinstance(weight, Tensor):
        return F.linear(x, weight.to(x.dtype))
    return torch.cat([_linear(x, lookup(weight, rows)) for rows in row_slices(weight)], -1)


def project(x: Tensor, weights: Sequence[Weight], norm: Norm | None = None) -> list[Tensor]:
    """Several products of one normalized input [tokens, width]. Their types may differ."""
    x = rms_norm(x, norm)
    return [_linear(x, weight) for weight in weights]


def gated_project(
    x: Tensor, gate: Weight, up: Weight, activation: Activation, norm: Norm | None = None
) -> Tensor:
    """The first half of a gated MLP."""
    gates, values = project(x, [gate, up], norm)
    return apply_gate(gates, values, activation)


def gate_values(x: Tensor, gate: Weight, values: Tensor, activation: Activation) -> Tensor:
    """Gate values that are already there, such as Gemma 4's per-layer inputs."""
    return apply_gate(_linear(x, gate), values, activation)


def capped_project(x: Tensor, weight: Weight, cap: float) -> Tensor:
    """The output head: float32 logits."""
    return soft_cap(_linear(x, weight).float(), cap)


def add_low_rank(
    products: Sequence[Tensor],
    x: Tensor,
    changes: Sequence[LowRank | LowRankTable],
    numbers: Tensor | None = None,
    norm: Norm | None = None,
) -> Sequence[Tensor]:
    """Add to each of `products` of the normalized `x`, in place, what its adapter changes.

    With tables, `numbers` (int64 [tokens]) says which adapter each row takes.
    """
    x = rms_norm(x, norm)
    for product, change in zip(products, changes, strict=True):
        members = change.members if isinstance(change, LowRankTable) else [change]
        for number, member in enumerate(members):
            if member is not None:
                a, b, scale = member
                added = F.linear(F.linear(x.to(a.dtype), a) * scale, b)
                added = added if numbers is None else added.where(numbers[:, None] == number, 0)
                product.add_(added)
    return products


def route(scores: Tensor, used: int, factor: float = 1, scales: Tensor | None = None) -> Routing:
    """For each row of `scores` [tokens, experts], the `used` best experts, and their shares.

    The shares are the softmax of those scores times `factor`, each times its expert's `scales`.
    """
    best, chosen = (scores.float() * factor).topk(used)
    return Routing(
        chosen, best.softmax(-1) if scales is None else best.softmax(-1) * scales[chosen]
    )


def by_expert(x: Tensor, routing: Routing, expert: Callable[[int, Tensor], Tensor]) -> Tensor:
    """`mix_experts`, where `expert(number, rows)` computes one. Reads the routing on the host."""
    picks, shares = routing.chosen.flatten(), routing.shares.reshape(-1, 1).to(x.dtype)
    mixed = torch.zeros_like(x)
    for number, pairs in enumerate(picks.argsort().split(picks.bincount().tolist())):
        if len(pairs):
            tokens = pairs // routing.chosen.shape[-1]
            mixed.index_add_(0, tokens, expert(number, x[tokens]) * shares[pairs])
    return mixed


def mix_experts(
    x: Tensor,
    experts: ExpertStacks,
    routing: Routing,
    project: Callable[[Tensor, Sequence[Weight]], list[Tensor]] = project,
) -> Tensor:
    """The outputs of each token's chosen experts for `x` [tokens, width], summed in their shares.

    A back end that falls back on this passes its own `project`.
    """

    def linear(rows: Tensor, stack: Stack, number: int) -> Tensor:
        [product] = project(rows, [stack.matrix(number)])
        product = product if stack.scale is None else product * stack.scale[number]
        return product if stack.bias is None else product + stack.bias[number]

    def expert(number: int, rows: Tensor) -> Tensor:
        gates, values = linear(rows, experts.gate, number), linear(rows, experts.up, number)
        return linear(apply_gate(gates, values, experts.activation), experts.down, number)

    return by_expert(x, routing, expert)


def add_norm(
    residual: Tensor, x: Tensor, norm: Norm | None = None, scale: Tensor | None = None
) -> Tensor:
    total = residual + rms_norm(x, norm)
    return total if scale is None else total * scale


def project_and_add(
    residual: Tensor,
    x: Tensor,
    weight: Weight,
    norm: Norm | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """The end of a branch: `add_norm` of the product of `x` [tokens, width]."""
    return add_norm(residual, _linear(x, weight), norm, scale)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """Rotary embedding of x [..., tokens, heads, head size]."""
    cos, sin = rotation.cos.unsqueeze(-2), rotation.sin.unsqueeze(-2)
    turned, rest = x.tensor_split([2 * cos.shape[-1]], -1)
    pair = -1 if rotation.interleaved else -2
    a, b = turned.unflatten(-1, (-1, 2) if rotation.interleaved else (2, -1)).unbind(pair)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], pair).flatten(-2).to(x.dtype)
    return torch.cat([turned, rest], -1) if rest.numel() else turned


def store(keys: Tensor, values: Tensor, cache: LayerKV, places: SlotMapping) -> None:
    """Write keys and values [tokens, key heads, head size] to their rows of the cache."""
    if cache.keys.dtype == torch.uint8:
        keys, values = q8_rows.pack(keys), q8_rows.pack(values)
    if isinstance(cache, LayerCache):
        cache.keys[places.slots, :, places.positions] = keys.to(cache.keys.dtype)
        cache.values[places.slots, :, places.positions] = values.to(cache.values.dtype)
        return
    distances, stop = cache.block_table[places.slots, places.positions // PAGE_TOKENS], 0
    for distance, run in groupby(torch.where(places.slots < 0, 0, distances).tolist()):
        tokens = slice(stop, stop + len(list(run)))
        stop = tokens.stop
        if distance:
            rows = places.positions[tokens] % PAGE_TOKENS
            for part, new in zip(cache.page(distance), (keys, values), strict=True):
                part[:, rows] = new[tokens].transpose(0, 1).to(part.dtype)


def gather(cache: LayerKV, slot: int, rows: slice) -> list[Tensor]:
    """A slot's keys and values, as floats: [key heads, rows, head size]."""
    parts = _stored_rows(cache, slot, rows)
    return list(map(q8_rows.unpack, parts)) if cache.keys.dtype == torch.uint8 else parts


def _stored_rows(cache: LayerKV, slot: int, rows: slice) -> list[Tensor]:
    if isinstance(cache, LayerCache):
        return [part[slot, :, rows] for part in cache]
    first, skipped = divmod(rows.start, PAGE_TOKENS)
    distances = cache.block_table[slot, first : -(-rows.stop // PAGE_TOKENS)].tolist()
    parts = zip(*map(cache.page, distances), strict=True)
    return [torch.cat(part, 1)[:, skipped : skipped + rows.stop - rows.start] for part in parts]


def rotate_and_store(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation,
    cache: LayerKV,
    places: SlotMapping,
) -> Tensor:
    """Normalize queries, keys and values [tokens, heads, head size], and return the queries.

    Queries and keys are rotated; keys and values go to the cache. A layer that reads another
    layer's cache passes its queries alone.
    """
    queries, *cached = (rms_norm(x, norm) for x, norm in zip(heads, norms, strict=True))
    if cached:
        store(rotate(cached[0], rotation), cached[1], cache, places)
    return rotate(queries, rotation)


@dataclass(frozen=True)
class Observer:
    """An `observe` for `attend` that also sees the scores, and may replace them."""

    scores: Callable[[Tensor], Tensor]
    weights: Callable[[Tensor], Tensor]

    def __call__(self, weights: Tensor) -> Tensor:
        return self.weights(weights)


def mask_scores(
    scores: Tensor, visible: Tensor, edit: Callable[[Tensor], Tensor] | None = None
) -> Tensor:
    """-inf where a key is not `visible`, whatever `edit` makes of the scores.

    `edit` sees the lowest finite number there: -inf would make a factor's gradient NaN.
    """
    if edit is not None:
        scores = edit(scores.masked_fill(~visible, torch.finfo(scores.dtype).min))
    return scores.masked_fill(~visible, -torch.inf)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor,
    scoring: Scoring,
    observe: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Grouped attention over [batch, heads, tokens, head size].

    `visible` is [batch, 1, queries, keys]. `observe` sees the weights, and may replace them.
    `sinks` [heads] are scores that join each softmax and have no value, so the weights sum to less.
    """
    if observe is None and sinks is None and not scoring.cap:
        if queries.shape[2] > 1:
            return F.scaled_dot_product_attention(
                queries, keys, values, visible, scale=scoring.scale, enable_gqa=True
            )
        # A group's heads as rows of one product read the keys once.
        folded = queries.reshape(*keys.shape[:2], -1, queries.shape[-1])
        mixed = F.scaled_dot_product_attention(folded, keys, values, visible, scale=scoring.scale)
        return mixed.reshape(queries.shape)
    grouped = queries.unflatten(1, (keys.shape[1], -1))
    scores = (grouped @ keys.unsqueeze(2).mT).flatten(1, 2).float() * scoring.scale
    edit = observe.scores if isinstance(observe, Observer) else None
    scores = mask_scores(soft_cap(scores, scoring.cap), visible, edit)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand_as(scores[..., :1])], -1)
    weights = scores.softmax(-1)[..., : keys.shape[2]].to(values.dtype)
    weights = weights if observe is None else observe(weights)
    return (weights.unflatten(1, grouped.shape[1:3]) @ values.unsqueeze(2)).flatten(1, 2)


def cached_attention(
    queries: Tensor,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    observe: Callable[[Tensor], Tensor] | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attention of queries [tokens, heads, head size] over their slots of the cache."""
    slots, positions, lengths = (column.tolist() for column in places)
    block = len(slots) if observe else _QUERY_BLOCK
    mixed = torch.empty_like(queries)
    for (slot, _), run in groupby(range(len(slots)), lambda i: (slots[i], i // block)):
        tokens = list(run)
        rows = slice(tokens[0], tokens[-1] + 1)
        if slot < 0:
            mixed[rows] = 0
            continue
        start = max(0, min(positions[rows]) - scoring.window + 1) if scoring.window else 0
        seen = slice(0 if observe else start, max(lengths[rows]))
        index = torch.arange(seen.start, seen.stop, device=queries.device)
        visible = index < places.lengths[rows, None]
        if scoring.window:
            visible &= index > places.positions[rows, None] - scoring.window
        keys, values = (part[None].to(queries.dtype) for part in gather(cache, slot, seen))
        heads = queries[None, rows].transpose(1, 2)
        result = attend(heads, keys, values, visible[None, None], scoring, observe, sinks)
        mixed[rows] = result[0].transpose(0, 1)
    return mixed


def rotary_attention(
    heads: Sequence[Tensor],
    norms: Sequence[Norm | None],
    rotation: Rotation,
    cache: LayerKV,
    places: SlotMapping,
    scoring: Scoring,
    sinks: Tensor | None = None,
) -> Tensor:
    """`rotate_and_store`, then `cached_attention`. Each token must see its own position."""
    queries = rotate_and_store(heads, norms, rotation, cache, places)
    return cached_attention(queries, cache, places, scoring, None, sinks)


def sample(logits: Tensor, settings: Tensor) -> Tensor:
    """A token for each row of logits, or -1 where they are not numbers.

    A row of `settings` is float64: top-k (1 to `MOST_CANDIDATES`), top-p, min-p, a positive
    temperature, and a uniform random number below 1.
    """
    top_k, top_p, min_p, temperature, uniform = settings.split(1, 1)
    values, ids = logits.float().topk(min(MOST_CANDIDATES, logits.shape[1]))
    rank = torch.arange(values.shape[1], device=values.device)
    values = (values - values[:, :1]).masked_fill(rank >= top_k, -torch.inf)
    shares = values.softmax(1)
    dropped = (shares.cumsum(1) - shares >= top_p.float()) & (top_p < 1) & (rank > 0)
    dropped |= values.exp() < min_p.float()
    totals = (values / temperature).exp().masked_fill(dropped, 0).cumsum(1)
    passed = (~(totals > totals[:, -1:] * uniform)).sum(1, keepdim=True)
    return F.pad(ids, (0, 1), value=-1).gather(1, passed)[:, 0]


def captured_shape(tokens: int, wanted: int) -> tuple[int, int] | None:
    """Decode steps alone, and unpadded. In larger ones, Python's share is too small to matter."""
    return (tokens, wanted) if tokens == wanted <= MOST_CAPTURED else None


def forbid_capture() -> None:
    """Nothing is captured."""


def capture(
    function: Callable[[], Result], beside: Iterable[Callable[[], object]] = ()
) -> tuple[Result, Callable[[], Result]]:
    return function(), function
