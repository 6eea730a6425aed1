"""Continuous batching: which tokens of which replies run in the next step."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import TypeAlias

from torch import Tensor

from ailia_py.models import Decoder
from ailia_py.models.survey import Watcher

from .cache import KVCache
from .generation import Draft, Generation
from .lookahead import Lookahead
from .runner import Chunk, Runner
from .speculation import Drafter

__all__ = ["Scheduler"]

_CHUNK_BESIDE_DECODING = 4  # a prefill takes this fraction of a chunk while others wait for tokens
_QUEUING_DEVICES = {"cuda"}  # they compute while Python goes on, so looking ahead pays


@dataclass
class _Slot:
    index: int
    owner: Generation | None = None
    keys: list[int] = field(default_factory=list)  # what the cache's rows were computed from
    last_used: int = 0

    @property
    def busy(self) -> bool:
        return self.owner is not None and self.owner.finish is None


_Plan: TypeAlias = list[tuple[_Slot, Generation, Chunk, list[Draft]]]


class Scheduler:
    def __init__(
        self,
        model: Decoder,
        n_ctx: int,
        slots: int,
        chunk: int,
        cache_memory: int | str | None = None,
    ) -> None:
        self.model, self.chunk = model, chunk
        self.runner = Runner(model, KVCache(model, n_ctx, slots))
        self.n_ctx = self.runner.cache.n_ctx
        self._lookahead = Lookahead(self.runner)
        self.drafter: Drafter | None = None
        self.waiting: deque[Generation] = deque()
        self._slots = [_Slot(index) for index in range(slots)]
        self._clock = count(1)
        self._watchers: list[Watcher] = []
        self._fingerprints: list[list[int]] = []

    @property
    def running(self) -> list[Generation]:
        return [slot.owner for slot in self._slots if slot.owner and slot.busy]

    def check_fits(self, tokens: int) -> None:
        self.runner.cache.reserve(0)

    def clear(self) -> None:
        """Empty the cache. Running replies compute theirs again."""
        self.runner = Runner(
            self.model, KVCache(self.model, self.runner.cache.n_ctx, len(self._slots))
        )
        self._lookahead = Lookahead(self.runner)
        for slot in self._slots:
            slot.keys = []

    def warm_up(self) -> None:
        _, may_replay = self._notice_changes()
        if may_replay and self._queues and not self.running:
            self._slots[0].keys = []
            self.runner.warm_up(self.chunk, self.drafter.n_draft if self.drafter else 0)

    @property
    def _queues(self) -> bool:
        return self.runner.cache.device.type in _QUEUING_DEVICES

    def _notice_changes(self) -> tuple[bool, bool]:
        """Empty the cache if a model changed. Is the model hooked, and may steps be replayed?"""
        models = [self.model, *(self.drafter.modules if self.drafter else [])]
        self._watchers += map(Watcher, models[len(self._watchers) :])
        found = [watcher.survey() for watcher in self._watchers]
        if (fingerprints := [each.fingerprint for each in found]) != self._fingerprints:
            self.clear()
            self._fingerprints = fingerprints
        return found[0].hooked, all(each.fusable for each in found)

    def step(self) -> None:
        hooked, may_replay = self._notice_changes()
        self._admit(reuse=not hooked)
        if not (plan := self._plan(may_replay)):
            return
        for slot, *_ in plan:
            if hooked:  # a hook may edit what is cached, so no later prompt may reuse it
                slot.keys = []
        cache = self.runner.cache
        starts = list(cache.lengths)
        queued = self._lookahead.take([generation for _, generation, _, _ in plan])
        if self._queues and self.drafter is None:
            self._run_looking_ahead(plan, may_replay, queued)
        else:
            self._run(plan, may_replay)
        for slot, generation, _, _ in plan:
            if not hooked and len(slot.keys) == starts[slot.index]:
                slot.keys += generation.sequence[len(slot.keys) : cache.lengths[slot.index]]

    def _run(self, plan: _Plan, may_replay: bool) -> None:
        logits, hidden = self.runner.run([chunk for _, _, chunk, _ in plan], may_replay)
        row = 0
        for slot, generation, chunk, drafts in plan:
            if chunk.wanted:
                kept = generation.advance(logits[row : row + chunk.wanted], drafts)
                self.runner.cache.lengths[slot.index] -= len(drafts) - kept
                if self.drafter is not None and hidden is not None:
                    generation.hidden = hidden[row + kept].clone()
                row += chunk.wanted

    def _run_looking_ahead(self, plan: _Plan, may_replay: bool, logits: Tensor | None) -> None:
        """The next step is queued only among replies that are all past their first token."""
        decodes = all(each.tokens and len(c.ids) == c.wanted == 1 for _, each, c, _ in plan)
        ahead = may_replay and decodes and self.runner.captured_shape(len(plan), len(plan))
        slots = [slot.index for slot, *_ in plan] if ahead else []
        if logits is None or not ahead:
            logits, _ = self.runner.run([chunk for _, _, chunk, _ in plan], may_replay)
        else:
            for slot in slots:
                self.runner.cache.lengths[slot] += 1
        if ready := [generation for _, generation, chunk, _ in plan if chunk.wanted]:
            self._lookahead.advance(ready, logits, slots)

    def _admit(self, reuse: bool) -> None:
        for slot in self._slots:
            if not slot.busy:
                slot.owner = None
        self.waiting = deque(each for each in self.waiting if each.finish is None)
        while self.waiting and (free := [slot for slot in self._slots if slot.owner is None]):
            generation = self.waiting.popleft()
            # The last token always runs, because its logits are needed.
            prefix = generation.sequence[:-1] if reuse else []
            shared = [_shared_length(slot.keys, prefix) for slot in self._slots]
            source = max(self._slots, key=lambda slot: (shared[slot.index], slot.owner is None))
            length, _ = self._around_image(generation, shared[source.index])
            # Sharing only a system prompt is no reason to overwrite another conversation.
            continues = source.owner is None and 2 * length > len(source.keys)
            slot = source if continues else min(free, key=lambda slot: slot.last_used)
            slot.keys = []
            self.runner.cache.copy(source.index, slot.index, length)
            slot.keys, slot.owner, slot.last_used = prefix[:length], generation, next(self._clock)
            generation.cached_tokens = length

    def _plan(self, may_replay: bool) -> _Plan:
        lengths = self.runner.cache.lengths
        oldest_first = sorted(self._slots, key=lambda slot: slot.last_used)
        active = [(slot, slot.owner) for slot in oldest_first if slot.owner is not None]
        decoding = [len(owner.sequence) - lengths[slot.index] == 1 for slot, owner in active]
        budget = max(1, self.chunk // _CHUNK_BESIDE_DECODING) if any(decoding) else self.chunk
        plan = []
        for (slot, generation), decodes in zip(active, decoding, strict=True):
            start, drafts = lengths[slot.index], []
            stop = start + 1 if decodes else min(len(generation.sequence), start + budget)
            if not decodes:
                _, stop = self._around_image(generation, stop)
                budget -= stop - start
            elif self.drafter is not None and start:
                drafts = self.drafter.draft(
                    self.runner, generation, slot.index, self.chunk, may_replay
                )
            if stop > start:
                ids, media = generation.inputs(start, stop)
                ids += [draft.token for draft in drafts]
                wanted = 1 + len(drafts) if stop == len(generation.sequence) else 0
                plan.append((slot, generation, Chunk(slot.index, ids, wanted, media), drafts))
        return plan

    def _around_image(self, generation: Generation, cut: int) -> tuple[int, int]:
        """The nearest cuts, back and forth, that leave a two-way image whole with its opener."""
        keys, opener = generation.sequence, self.model.config.image_opener
        if opener and 0 <= cut < len(keys) and keys[cut] < 0:
            before = next((i for i in range(cut, 0, -1) if keys[i] >= 0), 0)
            after = next((i for i in range(cut, len(keys)) if keys[i] >= 0), len(keys))
            if keys[before] == self.model.tokenizer.token_id(opener):
                return before, after
        return cut, cut


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(first), len(second)))
