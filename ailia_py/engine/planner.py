"""Continuous batching: which tokens of which replies run in the next step."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakSet

from ailia_py.errors import ContextFullError
from ailia_py.models import Decoder
from ailia_py.models.mrope import SequencePositions

from .cache import PagedCache
from .generation import Draft, Generation
from .runner import Chunk

__all__ = ["Planned", "Planner", "Running"]

_CHUNK_BESIDE_DECODING = 4  # a prefill takes this fraction of a chunk while others wait for tokens
_SCORED_ROWS = 128  # of a scored prompt in one step: each has the whole vocabulary's logits
_LONGEST_HEADER = 16  # tokens with which a template opens the reply


@dataclass(eq=False)
class Running:
    slot: int
    generation: Generation
    checkpoints: set[int]  # lengths at which its recurrent state is to be saved


class Planned(NamedTuple):
    """One reply's part in a step."""

    running: Running
    start: int
    chunk: Chunk
    reserved: int = 0  # rows after the chunk that are kept for drafts
    drafts: tuple[Draft, ...] = ()  # the chunk's last tokens


class Planner:
    """Oldest first. When memory runs out, the youngest reply is preempted, and resumed later."""

    cache: PagedCache
    queues: bool  # see `Runner`
    draft_budget = 0  # the bytes of `cache_memory` that a draft model has

    def __init__(self, model: Decoder, chunk: int) -> None:
        self.model, self.chunk = model, chunk
        self.waiting: deque[Generation] = deque()
        self.running: list[Running] = []  # oldest first
        self.preemptions = 0
        self._resumable: WeakSet[Generation] = WeakSet()  # set aside at least once

    def plan(self, hooked: bool) -> list[Planned]:
        """Free the slots of the replies that have ended, and find pages for the next step."""
        for each in [each for each in self.running if each.generation.finish]:
            self.running.remove(each)
            self.cache.close(each.slot)
        lengths, plan, admitting = self.cache.lengths, [], True
        unseen = [len(each.generation.sequence) - lengths[each.slot] for each in self.running]
        budget = self.prefill_budget(unseen.count(1))
        index, preemptions = 0, self.preemptions
        # A reply is admitted once the prompts before it are in: it may then find their pages.
        while index < len(self.running) or (admitting and budget > 0 and self._admit(hooked)):
            running, index = self.running[index], index + 1
            start, end = lengths[running.slot], len(running.generation.sequence)
            if end - start == 1 and (planned := self._one_token(running, start, hooked)):
                plan.append(planned)
                continue
            stop = self._chunk_end(running, budget)
            if stop > start and (room := self._find_room(running, stop, hooked)):
                plan.append(self._chunk(running, room))
                stop = min(room, end)
                joins = self.queues and index > len(unseen)  # the budget left no row for it
                budget -= stop - start if end - start > 1 or joins else 0
            if running.generation.unscored and sum(e.chunk.wanted for e in plan) < _SCORED_ROWS:
                end -= 1  # its last token is only predicted
            admitting &= stop == end and self.preemptions == preemptions
        return plan

    def with_drafts(self, planned: Planned, drafts: list[Draft], hooked: bool) -> Planned:
        """`planned`, followed by as many of `drafts` as have room. Nobody is preempted for them."""
        (slot, ids, wanted, media, _), end = planned.chunk, planned.start + len(planned.chunk.ids)
        drafts = drafts[: self.cache.extend(slot, end + len(drafts), hooked) - end]
        # A recurrent state can be taken back only to where a row was reserved for it.
        revocable = planned.reserved if self.cache.recurrent.layers else len(drafts)
        ids = ids + [draft.token for draft in drafts]
        chunk = Chunk(slot, ids, wanted + len(drafts), media, min(revocable, len(drafts)))
        return planned._replace(chunk=chunk, drafts=tuple(drafts))

    def take_back(self, planned: Planned, kept: int) -> None:
        """Drop from the cache all but the first `kept` drafts of a step that has run.

        Without the state after them, its whole chunk goes, and the next step runs those again.
        """
        chunk, rejected = planned.chunk, len(planned.drafts) - kept
        self.cache.lengths[chunk.slot] -= rejected if rejected <= chunk.drafts else len(chunk.ids)

    def share(self, computed: Iterable[tuple[Running, int]]) -> None:
        """Offer each reply's new rows, from the given start, to later prompts."""
        for running, start in computed:
            self.cache.share(running.slot, start, running.generation.sequence)
            if self.cache.lengths[running.slot] in running.checkpoints:
                self.cache.save_state(running.slot)

    def set_aside(self) -> None:
        """`requeue`, and leave the reply's pages for it to resume from."""
        self.cache.close(self.running[-1].slot)
        self.requeue()

    def requeue(self) -> None:
        """Put the youngest running reply back, at the head of the queue."""
        generation = self.running.pop().generation
        self._resumable.add(generation)
        self.waiting.appendleft(generation)

    def check_fits(self, tokens: int) -> None:
        """Raise if a prompt of this length could not run even alone."""
        if self.cache.needed(tokens) > self.cache.budget:
            raise self._too_long(tokens)

    def prefill_budget(self, decoding: int) -> int:
        """The prompt tokens of a step in which so many replies decode."""
        least = max(1, self.chunk // _CHUNK_BESIDE_DECODING) if decoding else self.chunk
        # A GPU takes little longer for a whole chunk, and would pad a part of one anyway.
        rest = self.chunk - decoding * (1 + self.cache.most_drafts)
        return max(least, rest) if self.queues else least

    def _one_token(self, running: Running, start: int, hooked: bool) -> Planned | None:
        """Most of any plan, made the short way: a reply that decodes, and has room to."""
        cache, slot, tokens = self.cache, running.slot, running.generation.tokens
        if tokens and not cache.most_drafts and cache.extend(slot, start + 1, hooked) > start:
            return Planned(running, start, Chunk(slot, tokens[-1:], 1))
        return None

    def _chunk_end(self, running: Running, budget: int) -> int:
        """The length that a reply should reach in this step, with the rows reserved for drafts."""
        generation, start = running.generation, self.cache.lengths[running.slot]
        end = len(generation.sequence)
        drafts = 0 if generation.hidden is None else self.cache.most_drafts
        if end - start == 1:
            return end + min(drafts, generation.room - 1)
        if unscored := generation.unscored:  # the last token, which starts the reply, comes after
            end = unscored[:_SCORED_ROWS].stop
        elif drafts:  # resumed, it must draft where it would have, or its seed gives other tokens
            end -= 1
        return min(end, start + budget, *(n for n in running.checkpoints if n > start))

    def _chunk(self, running: Running, stop: int) -> Planned:
        slot, generation = running.slot, running.generation
        start, end = self.cache.lengths[slot], len(generation.sequence)
        ids, media = generation.inputs(start, min(stop, end))
        wanted = int(stop >= end)
        if generation.unscored:
            wanted = max(0, stop - generation.unscored.start)
        return Planned(running, start, Chunk(slot, ids, wanted, media), max(0, stop - end))

    def _admit(self, hooked: bool) -> bool:
        """Give the longest-waiting reply a slot, if there is one and its prompt has room."""
        while self.waiting and self.waiting[0].finish:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == len(self.cache.lengths):
            return False
        generation = self.waiting[0]
        tokens, slots = generation.sequence, set(range(len(self.cache.lengths)))
        slot = min(slots - {each.slot for each in self.running})
        # Tokens whose logits are needed always run: the last, and those still to be scored.
        known = tokens[: generation.unscored.start if generation.unscored else -1]
        prefix = self.cache.prefixes.find(
            [] if hooked else known,
            lambda cut: self._around_image(tokens, cut)[0],
            generation.adapter_number,
        )
        if self.running and not self.cache.has_room(prefix, len(tokens)):
            return False
        if not self.cache.open(slot, prefix, len(generation.prompt.ids)):
            if not self.running:
                self._run_out(generation, hooked)
            return False
        if self.cache.positions:
            self.cache.positions[slot] = SequencePositions(generation.prompt.ids)
        if generation not in self._resumable:
            generation.cached_tokens = prefix.length
        checkpoints = (
            {prefix.shared, self._header(generation)} if self.cache.recurrent.layers else set()
        )
        self.running.append(Running(slot, self.waiting.popleft(), checkpoints))
        return True

    def _find_room(self, running: Running, stop: int, hooked: bool) -> int:
        """How far towards `stop` the reply can run now; 0 if it was preempted, or has ended."""
        tokens, start = running.generation.sequence, self.cache.lengths[running.slot]
        _, stop = self._around_image(tokens, stop)
        # A hook on the attention weights may look behind a sliding window.
        while (room := self.cache.extend(running.slot, stop, keep_all=hooked)) < stop:
            alone = len(self.running) == 1
            room, _ = self._around_image(tokens, room)
            if room > start and (alone or stop <= len(tokens)):  # drafts are cut only as if alone
                break
            if alone:
                self._run_out(running.generation, hooked)
                return 0
            self.preemptions += 1
            self.set_aside()
            if running not in self.running:
                return 0
        return room

    def _run_out(self, generation: Generation, hooked: bool) -> None:
        """End a reply for which the whole cache is too small."""
        if generation.tokens:
            generation.end("context")
        else:
            generation.end("error", self._too_long(len(generation.sequence), hooked))

    def _too_long(self, tokens: int, hooked: bool = False) -> ContextFullError:
        needed, budget = self.cache.needed(tokens), self.cache.budget
        detail = " while a hook keeps the pages behind sliding windows" if hooked else ""
        if needed > budget:
            detail = f": it needs {needed:,}"
        if self.draft_budget:
            detail += f", and the draft model has another {self.draft_budget:,}"
        return ContextFullError(
            f"a prompt of {tokens:,} tokens does not fit the KV cache's {budget:,} bytes{detail}; "
            "shorten it, or raise cache_memory (--cache-memory)"
        )

    def _header(self, generation: Generation) -> int:
        """Where a next turn is likely to part from this prompt: at its last added tokens.

        Those with only white space between them go together, as an empty thought does.
        """
        ids, tokenizer, header = generation.prompt.ids, self.model.tokenizer, None
        for index in range(len(ids) - 1, max(0, len(ids) - _LONGEST_HEADER), -1):
            if ids[index] in tokenizer.added_ids:
                header = index
            elif header and (
                generation.sequence[index] < 0 or tokenizer.decode([ids[index]]).strip()
            ):
                break
        return header or len(ids) - 1

    def _around_image(self, tokens: list[int], cut: int) -> tuple[int, int]:
        """The nearest cuts, back and forth, that leave a two-way image whole with its opener."""
        opener = self.model.config.image_opener
        if opener and 0 <= cut < len(tokens) and tokens[cut] < 0:
            before = next((i for i in range(cut, 0, -1) if tokens[i] >= 0), 0)
            after = next((i for i in range(cut, len(tokens)) if tokens[i] >= 0), len(tokens))
            if tokens[before] == self.model.tokenizer.token_id(opener):
                return before, after
        return cut, cut
