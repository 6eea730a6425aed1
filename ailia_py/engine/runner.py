"""Runs a flat batch of tokens through the model, replaying a captured step where it can."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ailia_kernels import Places, ops
from ailia_py.models import Decoder, Step

from .cache import KVCache
from .transfer import send, staged

__all__ = ["MOST_REPLAYED_TOKENS", "Chunk", "Runner"]

Result = TypeVar("Result")

MOST_REPLAYED_TOKENS = 16  # beyond this, Python's share of a step is too small to matter
# Except on a GPU, where it is most of a prefill. These are the usual sizes of a full chunk.
_REPLAYED_CHUNKS = (128, 256, 512, 1024)


class Chunk(NamedTuple):
    """Tokens that continue one slot."""

    slot: int
    ids: list[int]
    wanted: int  # how many of the last rows need logits
    media: Tensor | None = None  # the embeddings that stand where an id is -1


class Runner:
    def __init__(self, model: Decoder, cache: KVCache) -> None:
        self.model, self.cache = model, cache
        self._replays: dict[Hashable, tuple[list[Tensor], Callable[[], Any]]] = {}

    def forget_replays(self) -> None:
        """They hold the addresses of the weights and of the cache."""
        self._replays.clear()

    def replay(self, name: str, function: Callable[..., Result], *inputs: Tensor) -> Result:
        """`function(*inputs)`, captured once for each shape. A later call overwrites the result."""
        key = (name, self.cache.capacity, *(tensor.shape for tensor in inputs))
        if key in self._replays:
            fixed, replay = self._replays[key]
            for target, tensor in zip(fixed, inputs, strict=True):
                target.copy_(staged(tensor, target.device), non_blocking=target.is_cuda)
            return replay()
        fixed = [tensor.to(self.cache.device, copy=True) for tensor in inputs]
        result, replay = ops.capture(lambda: function(*fixed), self.cache.device)
        self._replays[key] = fixed, replay
        return result

    def run(self, chunks: Sequence[Chunk], may_replay: bool) -> tuple[Tensor, Tensor | None]:
        """The logits and last hidden states of the wanted rows, in order. Extends the cache."""
        rows: list[tuple[int, int, int, int]] = []
        wanted: list[int] = []
        for slot, ids, count, _ in chunks:
            start = self.cache.lengths[slot]
            rows += [(token, slot, p, p + 1) for p, token in enumerate(ids, start)]
            wanted += range(len(rows) - count, len(rows))
        capacity = self.cache.capacity
        self.cache.reserve(max(row[-1] for row in rows))
        if self.cache.capacity != capacity:
            self.forget_replays()

        table = torch.tensor(list(zip(*rows, strict=True)))
        media = [chunk.media for chunk in chunks if chunk.media is not None]
        may_replay, device = may_replay and self.model.replayable and not media, self.cache.device
        kept = None if len(wanted) == len(rows) else torch.tensor(wanted, dtype=torch.long)
        is_full_chunk = len(chunks) == 1 and len(rows) in _REPLAYED_CHUNKS
        if may_replay and kept is None and len(rows) <= MOST_REPLAYED_TOKENS:
            result = self.replay("decode", self._forward, table)
        elif may_replay and kept is not None and is_full_chunk and device.type == "cuda":
            result = self.replay("prefill", self._forward, table, kept)
        else:
            kept = None if kept is None else send(kept, device)
            result = self._forward(send(table, device), kept, torch.cat(media) if media else None)
        for chunk in chunks:
            self.cache.lengths[chunk.slot] += len(chunk.ids)
        return result

    def run_ahead(self, slots: list[int], tokens: Tensor) -> Tensor:
        """The logits after one more token in each slot, for tokens that are still on the device.

        The cache must have room. Its lengths stay as they are, for whoever uses the result.
        """
        lengths = [self.cache.lengths[slot] for slot in slots]
        places = send(torch.tensor([slots, lengths, [n + 1 for n in lengths]]), tokens.device)
        table = torch.cat([tokens[None].clamp(min=0), places])
        return self.replay("decode", self._forward, table)[0]

    def _forward(
        self, table: Tensor, wanted: Tensor | None = None, media: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        ids = table[:1]
        step = Step(self.cache.layers, Places(*table[1:]), wanted, n_ctx=self.cache.n_ctx)
        embeddings = None if media is None else self.model.embed(ids, media)
        return self.model(ids, step, embeddings=embeddings)[0], step.hidden
