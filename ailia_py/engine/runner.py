"""Runs a flat batch of tokens through the model, replaying a captured step where it can."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ailia_kernels import ops, reference
from ailia_py.models import Decoder
from ailia_py.models.qwen35_assistant import Qwen35Assistant

from .cache import SlotCache
from .transfer import send, staged

__all__ = ["MOST_REPLAYED_TOKENS", "Chunk", "Runner"]

Result = TypeVar("Result")

MOST_REPLAYED_TOKENS = reference.MOST_CAPTURED  # the largest decode step that the CPU captures


class Chunk(NamedTuple):
    """Tokens that continue one slot."""

    slot: int
    ids: list[int]
    wanted: int  # how many of the last rows need logits
    media: Tensor | None = None  # the embeddings that stand where an id is -1
    drafts: int = 0  # how many of the last tokens may be taken back


class Runner:
    """A `follower` is an assistant with a cache of its own, which each step extends too."""

    def __init__(
        self, model: Decoder, cache: SlotCache, follower: Qwen35Assistant | None = None
    ) -> None:
        self.model, self.cache, self.follower = model, cache, follower
        self._replays: dict[Hashable, tuple[list[Tensor], Callable[[], Any]]] = {}

    def forget_replays(self) -> None:
        """They hold the addresses of the weights and of the cache."""
        self._replays.clear()

    def replay(self, name: str, function: Callable[..., Result], *inputs: Tensor) -> Result:
        """`function(*inputs)`, captured once for each shape. Any later call spoils the result."""
        key = (name, self.cache.capacity, *(tensor.shape for tensor in inputs))
        if key in self._replays:
            fixed, replay = self._replays[key]
            for target, tensor in zip(fixed, inputs, strict=True):
                target.copy_(staged(tensor, target.device), non_blocking=target.is_cuda)
            return replay()
        fixed = [tensor.to(self.cache.device, copy=True) for tensor in inputs]
        others = [replay for _, replay in self._replays.values()]
        result, replay = ops.capture(lambda: function(*fixed), self.cache.device, others)
        self._replays[key] = fixed, replay
        return result

    def captured_shape(self, tokens: int, wanted: int) -> tuple[int, int] | None:
        """The tokens and rows of logits of the graph that such a step replays, if there is one."""
        if not self.model.replayable:
            return None
        if 1 < wanted < tokens:  # one graph for however many replies decode beside a prompt
            wanted = max(wanted, min(len(self.cache.lengths), tokens - 1))
        return ops.captured_shape(tokens, wanted, self.cache.device)

    def run(self, chunks: Sequence[Chunk], may_replay: bool) -> tuple[Tensor, Tensor | None]:
        """The logits and last hidden states of the wanted rows, in order. Extends the cache."""
        count = 0
        wanted: list[int] = []
        for chunk in chunks:
            count += len(chunk.ids)
            wanted += range(count - chunk.wanted, count)
        media = [chunk.media for chunk in chunks if chunk.media is not None]
        shape = self.captured_shape(count, len(wanted)) if may_replay and not media else None
        size, outputs = shape or (count, len(wanted))
        inputs = [self._table(chunks, size)]
        if len(wanted) < count:
            inputs.append(torch.tensor(wanted + wanted[-1:] * (outputs - len(wanted))).long())
        if shape:
            logits, hidden = self.replay("step", self._forward, *inputs)
        else:
            table, *kept = (send(tensor, self.cache.device) for tensor in inputs)
            embeddings = torch.cat(media) if media else None
            logits, hidden = self._forward(table, kept[0] if kept else None, embeddings)
        for chunk in chunks:
            self.cache.lengths[chunk.slot] += len(chunk.ids)
        return logits[: len(wanted)], None if hidden is None else hidden[: len(wanted)]

    def run_ahead(self, slots: list[int], tokens: Tensor) -> Tensor:
        """The logits after one more token in each slot, for tokens that are still on the device.

        The cache must have room. Its lengths stay as they are, for whoever uses the result.
        """
        count = len(slots)
        size, _ = self.captured_shape(count, count) or (count, count)
        table = send(self._table([Chunk(slot, [0], 1) for slot in slots], size), tokens.device)
        torch.clamp(tokens, min=0, out=table[0, :count])
        return self.replay("step", self._forward, table)[0][:count]

    def warm_up(self, chunk: int, drafts: int) -> None:
        """Capture the steps of replies with so many drafts, and of prompts in such chunks."""
        decoding = len(self.cache.lengths) * (1 + drafts)
        steps = [(count, count) for count in range(1, decoding + 1)]
        steps += [(count, wanted) for count in range(2, chunk + 1) for wanted in (1, 2)]
        shapes = {
            (shape, wanted < tokens)
            for tokens, wanted in [*steps, (chunk, 0)]
            if (shape := self.captured_shape(tokens, wanted)) and tokens <= self.cache.n_ctx
        }
        # The largest first, whose memory the rest reuse.
        for (size, outputs), picks in sorted(shapes, reverse=True):
            wanted = [torch.zeros(outputs, dtype=torch.long)] if picks else []
            self.replay("step", self._forward, self._table([], size), *wanted)

    def _table(self, chunks: Sequence[Chunk], size: int) -> Tensor:
        """A column for each token, padded to `size`: its id, then the cache's `rows`."""
        cache, capacity = self.cache, self.cache.capacity
        cache.reserve(max((cache.lengths[c.slot] + len(c.ids) for c in chunks), default=1))
        if cache.capacity != capacity:
            self.forget_replays()
        padding = [0, *cache.padding]
        table: list[list[int]] = [[] for _ in padding]
        for slot, ids, _, _, drafts in chunks:
            for row, part in zip(table, (ids, *cache.rows(slot, len(ids), drafts)), strict=True):
                row += part
        for row, filler in zip(table, padding, strict=True):
            row += [filler] * (size - len(row))
        return torch.from_numpy(np.array(table, np.int64))

    def _forward(
        self, table: Tensor, wanted: Tensor | None = None, media: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        ids, step = table[:1], self.cache.step_of(table[1:], wanted)
        needed = media is not None or self.follower is not None
        embeddings = self.model.embed(ids, media) if needed else None
        logits = self.model(ids, step, embeddings=embeddings)[0]
        if self.follower is not None:
            assert embeddings is not None and step.residual is not None
            own = self.cache.step_of(table[1:], assistant=True)
            self.follower.follow(embeddings, step.residual, own)
        return logits, step.hidden
