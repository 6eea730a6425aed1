"""Runs a flat batch of tokens through the model, replaying a captured step where it can."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import product, repeat, takewhile
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ailia_kernels import ops, reference
from ailia_py.models import Decoder
from ailia_py.models.chosen_adapters import ChosenAdapters
from ailia_py.models.qwen35_assistant import Qwen35Assistant

from .adapters import NamedAdapters
from .cache import SlotCache
from .transfer import send, staged

__all__ = ["MOST_REPLAYED_TOKENS", "Chunk", "Pick", "Runner", "padded"]

Result = TypeVar("Result")

MOST_REPLAYED_TOKENS = reference.MOST_CAPTURED  # the largest decode step that the CPU captures
_MOST_MIXES = 8  # of costly adapters, each of which has captured steps of its own


class Chunk(NamedTuple):
    """Tokens that continue one slot."""

    slot: int
    ids: list[int]
    wanted: int  # how many of the last rows need logits
    media: Tensor | None = None  # the embeddings that stand where an id is -1
    drafts: int = 0  # how many of the last tokens may be taken back


class Pick(NamedTuple):
    """Ends a step, inside its graph: `function(logits, settings)`."""

    function: Callable[[Tensor, Tensor], Any]
    settings: np.ndarray  # a row for each row of logits


def padded(table: np.ndarray, rows: int) -> np.ndarray:
    """With its last row repeated."""
    return table if len(table) == rows else table.take(np.arange(rows), 0, mode="clip")


class Runner:
    """A `follower` is an assistant with a cache of its own, which each step extends too.

    `queues` says that the device computes while Python goes on, so that reading from it costs.
    `adapters` are those that the cache's slots name by number.
    """

    def __init__(
        self,
        model: Decoder,
        cache: SlotCache,
        follower: Qwen35Assistant | None = None,
        queues: bool = False,
        adapters: NamedAdapters | None = None,
    ) -> None:
        self.model, self.cache, self.follower, self.queues = model, cache, follower, queues
        self._adapters = adapters or NamedAdapters(model)
        self._mixes: dict[frozenset[int], None] = {}  # the last used comes last
        self.picked: Any = None  # what the last step's `Pick` gave, with rows for the padding too
        self._padding = np.array([0, *cache.padding], np.int64)[:, None]
        # Then `cache.rows` are a slot, a position and a length, which NumPy makes far faster.
        self._has_only_places = not (cache.positions or cache.recurrent.layers)
        self._on_gpu = cache.device.type == "cuda"
        self._replays: dict[tuple[Any, ...], tuple[list[Tensor], Callable[[], Any]]] = {}

    def forget_replays(self) -> None:
        """They hold the addresses of the weights and of the cache."""
        self._replays.clear()

    def replay(self, name: Hashable, function: Callable[..., Result], *inputs: Tensor) -> Result:
        """`function(*inputs)`, captured once for each shape. Any later call spoils the result."""
        key = (name, self.cache.capacity, *[tensor.shape for tensor in inputs])
        if key in self._replays:
            fixed, replay = self._replays[key]
            for target, tensor in zip(fixed, inputs, strict=True):
                target.copy_(staged(tensor, self.cache.device), non_blocking=self._on_gpu)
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
            decoding = len(self.cache.lengths) * (1 + self.cache.most_drafts)
            wanted = max(wanted, min(decoding, tokens - 1))
        return ops.captured_shape(tokens, wanted, self.cache.device)

    def run(
        self, chunks: Sequence[Chunk], may_replay: bool, pick: Pick | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The logits and last hidden states of the wanted rows, in order. Extends the cache."""
        count = 0
        wanted: list[int] = []
        for chunk in chunks:
            count += len(chunk.ids)
            wanted += range(count - chunk.wanted, count)
        media = [chunk.media for chunk in chunks if chunk.media is not None]
        shape = self.captured_shape(count, len(wanted)) if may_replay and not media else None
        size, outputs = shape or (count, len(wanted))
        table, kept = self._table(chunks, size), None
        if len(wanted) < count:
            kept = torch.from_numpy(padded(np.array(wanted, np.int64), outputs))
        table, costly = self._with_adapters(table, [(c.slot, len(c.ids)) for c in chunks])
        logits, hidden = self._step(table, kept, pick, bool(shape), media, costly)
        for chunk in chunks:
            self.cache.lengths[chunk.slot] += len(chunk.ids)
        return logits[: len(wanted)], None if hidden is None else hidden[: len(wanted)]

    def run_ahead(self, slots: list[int], tokens: Tensor, pick: Pick | None = None) -> Tensor:
        """The logits after one more token in each slot, for tokens that are still on the device.

        The cache must have room. Its lengths stay as they are, for whoever uses the result.
        """
        count = len(slots)
        size, _ = self.captured_shape(count, count) or (count, count)
        table = torch.from_numpy(self._decoding_table(slots, size))
        table, costly = self._with_adapters(table, zip(slots, repeat(1)))
        table = send(table, tokens.device)
        torch.clamp(tokens, min=0, out=table[0, :count])
        return self._step(table, None, pick, costly=costly)[0][:count]

    def warm_up(self, chunk: int, mixed: int, pick: Pick | None = None) -> Tensor | None:
        """Capture the steps of decoding replies, of a `chunk` of prompts, and of both.

        `mixed` is the most tokens of the last kind. Returns a step's meaningless hidden states.
        """
        cache = self.cache
        decoding = len(cache.lengths) * (1 + cache.most_drafts)
        steps = [(chunk, 0), *((count, count) for count in range(1, decoding + 1))]
        # A prompt wants no logits after a full chunk, or where a recurrent state is saved.
        least = 0 if cache.recurrent.layers else 1
        steps += product(range(1, max(chunk, mixed) + 1), range(least, min(decoding, 2) + 1))
        shapes = {
            (shape, wanted < tokens)
            for tokens, wanted in steps
            if wanted <= tokens <= len(cache.lengths) * cache.n_ctx
            and (shape := self.captured_shape(tokens, wanted))
        }
        hidden = None
        for (size, outputs), keeps in sorted(shapes, reverse=True):  # the rest reuse their memory
            kept = torch.zeros(outputs, dtype=torch.long) if keeps else None
            found = self._capture(size, kept, pick if outputs else None)
            hidden = found if outputs else hidden
        return hidden

    def warm_up_verifying(self, sizes: Iterable[int], pick: Pick | None = None) -> None:
        """Capture the steps of these sizes in which every token has logits."""
        for size in sorted(sizes, reverse=True):
            if shape := self.captured_shape(size, size):
                self._capture(shape[0], None, pick)

    def _capture(self, size: int, wanted: Tensor | None, pick: Pick | None) -> Tensor | None:
        """A step of padding, also in the form that it has with adapters. Gives hidden states."""
        table = self._table([], size)
        if self._adapters.names:
            self._step(F.pad(table, (0, 0, 0, 1)), wanted, pick, costly=frozenset())
        return self._step(table, wanted, pick)[1]

    def _with_adapters(
        self, table: Tensor, runs: Iterable[tuple[int, int]]
    ) -> tuple[Tensor, frozenset[int] | None]:
        """`table` with a last row for its tokens' adapters, and the costly ones among them.

        `runs` are slots and their counts of tokens. If none has an adapter, `table` and None.
        """
        if not any(own := self.cache.adapters):
            return table, None
        numbers = [number for slot, count in runs for number in [own[slot]] * count]
        if not any(numbers):
            return table, None
        row = np.zeros((1, table.shape[1]), np.int64)
        row[0, : len(numbers)] = numbers
        if costly := self._adapters.costly(numbers):
            self._mixes[costly] = self._mixes.pop(costly, None)
            if len(self._mixes) > _MOST_MIXES:
                del self._mixes[oldest := next(iter(self._mixes))]
                for key in list(self._replays):
                    if isinstance(key[0], tuple) and key[0][-1] == oldest:
                        del self._replays[key]
        return torch.cat([table, torch.from_numpy(row)]), costly

    def _step(
        self,
        table: Tensor,
        wanted: Tensor | None,
        pick: Pick | None,
        captured: bool = True,
        media: Sequence[Tensor] = (),
        costly: frozenset[int] | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The forward pass, and then the `pick`, whose result goes to `picked`.

        `costly` is from `_with_adapters`.
        """
        choose = None if costly is None else self._adapters.chooser(costly)
        inputs = [table] if wanted is None else [table, wanted]
        own, function = len(inputs), None if pick is None else pick.function
        if pick is not None:
            inputs.append(torch.from_numpy(padded(pick.settings, inputs[-1].shape[-1])))

        def step(*given: Tensor) -> tuple[Tensor, Tensor | None, Any]:
            kept = given[1] if own == 2 else None
            table, adapters = (given[0][:-1], choose(given[0][-1])) if choose else (given[0], None)
            rows = torch.cat([*media]) if media else None
            logits, hidden = self._forward(table, kept, rows, adapters)
            return logits, hidden, None if function is None else function(logits, given[own])

        if captured:
            logits, hidden, self.picked = self.replay(("step", function, costly), step, *inputs)
        else:
            logits, hidden, self.picked = step(*(send(x, self.cache.device) for x in inputs))
        return logits, hidden

    def _table(self, chunks: Sequence[Chunk], size: int) -> Tensor:
        """A column for each token, padded to `size`: its id, then the cache's `rows`."""
        cache = self.cache
        singles = list(takewhile(lambda chunk: len(chunk.ids) == 1, chunks))
        table = self._decoding_table([chunk.slot for chunk in singles], size)
        table[0, : len(singles)], end = [chunk.ids[0] for chunk in singles], len(singles)
        for slot, ids, _, _, drafts in chunks[len(singles) :]:
            first, part = cache.lengths[slot], table[:, end : end + len(ids)]
            end += len(ids)
            self._reserve(first + len(ids))
            if self._has_only_places:
                part[0], part[1], part[2] = ids, slot, np.arange(first, first + len(ids))
                part[3] = part[2] + 1
            else:
                part[:] = ids, *cache.rows(slot, len(ids), drafts)
        return torch.from_numpy(table)

    def _decoding_table(self, slots: list[int], size: int) -> np.ndarray:
        """The `_table` of one token in each slot, but for its id."""
        cache, count = self.cache, len(slots)
        starts = [cache.lengths[slot] for slot in slots]
        self._reserve(max(starts, default=0) + 1)
        table = self._padding.repeat(size, 1)
        if self._has_only_places:
            table[1:, :count] = slots, starts, [start + 1 for start in starts]
        else:
            for column, slot in enumerate(slots):
                table[1:, column : column + 1] = cache.rows(slot, 1)
        return table

    def _reserve(self, length: int) -> None:
        capacity = self.cache.capacity
        self.cache.reserve(length)
        if self.cache.capacity != capacity:
            self.forget_replays()

    def _forward(
        self,
        table: Tensor,
        wanted: Tensor | None = None,
        media: Tensor | None = None,
        adapters: ChosenAdapters | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        ids, step = table[:1], self.cache.step_of(table[1:], wanted)
        step.adapters = adapters
        needed = media is not None or self.follower is not None
        embeddings = self.model.embed_step(ids, step, media) if needed else None
        logits = self.model(ids, step, embeddings=embeddings)[0]
        if self.follower is not None:
            assert embeddings is not None and step.residual is not None
            own = self.cache.step_of(table[1:], assistant=True)
            self.follower.follow(embeddings, step.residual, own)
        return logits, step.hidden
