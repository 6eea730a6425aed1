"""Continuous batching: which tokens of which replies run in the next step."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from ailia_py.errors import ContextFullError, InvalidInputError
from ailia_py.models import Decoder
from ailia_py.models.mrope import SequencePositions

from .batch_sampling import shortlist_with
from .cache import PagedCache
from .cache.budget import parse_size
from .generation import Draft, Generation
from .lookahead import Lookahead
from .runner import Chunk, Runner
from .sampling import Sampler, Sampling
from .speculation import Proposer
from .transfer import follow_last_stream

__all__ = ["Scheduler"]

_CHUNK_BESIDE_DECODING = 4  # a prefill takes this fraction of a chunk while others wait for tokens
_SCORED_ROWS = 128  # of a scored prompt in one step: each has the whole vocabulary's logits
_QUEUING_DEVICES = {"cuda"}  # they compute while Python goes on, so looking ahead pays
_LONGEST_HEADER = 16  # tokens with which a template opens the reply


@dataclass(eq=False)
class _Running:
    slot: int
    generation: Generation
    checkpoints: set[int]  # lengths at which its recurrent state is to be saved


class _Planned(NamedTuple):
    running: _Running
    start: int
    chunk: Chunk
    drafts: list[Draft]


class Scheduler:
    """Oldest first. When memory runs out, the youngest reply is preempted, and resumed later."""

    def __init__(
        self,
        model: Decoder,
        n_ctx: int,
        slots: int,
        chunk: int,
        cache_memory: int | str | None = None,
    ) -> None:
        self.model, self.chunk = model, chunk
        memory = None if cache_memory is None else parse_size(cache_memory)
        self._new_cache = partial(PagedCache, model, n_ctx, slots, memory)
        self.drafter: Proposer | None = None
        self._start_afresh()
        if memory is not None and memory < (least := self.cache.needed(1)):
            raise InvalidInputError(
                f"cache_memory is {memory:,} bytes, and this model needs {least:,} for its first "
                "token; give a size such as 4GB or 512MiB"
            )
        self.n_ctx = self.cache.n_ctx
        self.waiting: deque[Generation] = deque()
        self.preemptions = 0
        self._running: list[_Running] = []  # oldest first
        self._resumable: WeakSet[Generation] = WeakSet()  # set aside at least once
        self._fingerprints: list[list[int]] = []
        self._frozen, self._found = False, (False, False)

    @property
    def running(self) -> list[Generation]:
        return [each.generation for each in self._running if each.generation.finish is None]

    def check_fits(self, tokens: int) -> None:
        """Raise if a prompt of this length could not run even alone."""
        if self.cache.needed(tokens) > self.cache.budget:
            raise self._too_long(tokens)

    def clear(self) -> None:
        """Empty the cache. Running replies compute theirs again."""
        self.runner.forget_replays()  # they hold plain attributes, such as a norm's epsilon
        if self._fingerprints:  # or the next step starts afresh anyway
            with self._bookkeeping():
                while self._running:
                    self._set_aside()
                self.cache.evict_all()

    def freeze(self, frozen: bool) -> bool:
        """Stop looking for changes to the models, or start again. Whether it was frozen."""
        before, self._frozen = self._frozen, False
        if frozen:
            self._notice_changes()
        self._frozen = frozen
        return before

    def warm_up(self) -> None:
        _, may_replay = self._take_turn()
        if not (may_replay and self._queues) or self.running:
            return
        slots = len(self.cache.lengths)
        mixed = self._prefill_budget(slots) + slots * (1 + self.cache.most_drafts)
        if self.drafter is None:
            self._lookahead.warm_up(self.chunk, mixed)
            return
        pick = shortlist_with([Sampler(Sampling())])
        if (hidden := self.runner.warm_up(self.chunk, mixed, pick)) is not None:
            self.drafter.warm_up(self.runner, hidden[0], torch.from_numpy(pick.settings))

    def step(self) -> None:
        hooked, may_replay = self._take_turn()
        if may_replay and self._is_steady():
            self._decode_again()
            return
        with self._bookkeeping():
            for each in [each for each in self._running if each.generation.finish]:
                self._running.remove(each)
                self.cache.close(each.slot)
            plan = self._plan(hooked, may_replay)
        queued = self._lookahead.take([each.running.generation for each in plan])
        if not plan:
            return
        if any(each.running.generation.unscored for each in plan):
            self._run(plan, may_replay=False)  # a graph would keep all those logits for good
        elif self._queues and self.drafter is None:
            self._run_looking_ahead(plan, may_replay, queued)
        else:
            self._run(plan, may_replay)
        if not hooked:  # a hook may edit what is cached
            self._share([(each.running, each.start) for each in plan])

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """If this is cut short, as by Ctrl-C, the cache is not trusted again."""
        fingerprints, self._fingerprints = self._fingerprints, []
        yield
        self._fingerprints = fingerprints

    @property
    def _queues(self) -> bool:
        return self.runner.queues

    def _start_afresh(self) -> None:
        follower = self.drafter.follower if self.drafter else None
        self.cache = self._new_cache(
            follower.layer_states() if follower else (),
            min(self.drafter.n_draft, self.chunk) if self.drafter else 0,
        )
        queues = self.cache.device.type in _QUEUING_DEVICES
        self.runner = Runner(self.model, self.cache, follower, queues)
        self._lookahead = Lookahead(self.runner)
        self._gpus = [device for device in self.model.devices if device.type == "cuda"]

    def _take_turn(self) -> tuple[bool, bool]:
        """`_notice_changes`, and then a place behind the work that is queued on its GPUs."""
        found = self._notice_changes()
        for gpu in self._gpus:
            follow_last_stream(gpu)
        return found

    def _notice_changes(self) -> tuple[bool, bool]:
        """Empty the cache if a model changed. Is the model hooked, and may steps be replayed?"""
        models = [self.model, *(self.drafter.modules if self.drafter else [])]
        if self._frozen and len(self._fingerprints) == len(models):  # no assistant has joined
            for model in models:
                model.watcher.check_files()
            return self._found
        found = [model.watcher.survey() for model in models]
        if (fingerprints := [each.fingerprint for each in found]) != self._fingerprints:
            while self._running:
                self._requeue()
            self.cache.prefixes.discard()
            self._start_afresh()
            self._fingerprints = fingerprints
        # A capture holds one device's work.
        self._found = found[0].hooked, all(e.fusable for e in found) and not self.cache.is_split
        return self._found

    def _run(self, plan: list[_Planned], may_replay: bool) -> None:
        chunks = [each.chunk for each in plan]
        samplers = [e.running.generation.sampler for e in plan for _ in range(e.chunk.wanted)]
        pick = shortlist_with(samplers) if self._queues and samplers else None
        logits, hidden = self.runner.run(chunks, may_replay, pick)
        row, shortlists = 0, self.runner.picked.rows() if pick else []
        for running, _, chunk, drafts in plan:
            if chunk.wanted and running.generation.unscored:
                running.generation.score(logits[row : row + chunk.wanted])
            elif chunk.wanted:
                rows = slice(row, row + chunk.wanted)
                kept = running.generation.advance(logits[rows], drafts, shortlists[rows])
                self.cache.lengths[chunk.slot] -= len(drafts) - kept
                if self.drafter is not None and hidden is not None:
                    running.generation.hidden = hidden[row + kept].clone()
            row += chunk.wanted

    def _run_looking_ahead(
        self, plan: list[_Planned], may_replay: bool, logits: Tensor | None
    ) -> None:
        """The next step is queued only among replies that are all past their first token."""
        chunks, lengths = [each.chunk for each in plan], self.cache.lengths
        ready = [each.running.generation for each in plan if each.chunk.wanted]
        decodes = all(len(c.ids) == c.wanted == 1 for c in chunks) and all(g.tokens for g in ready)
        ahead = may_replay and decodes and self.runner.captured_shape(len(plan), len(plan))
        slots = [chunk.slot for chunk in chunks] if ahead else []
        if logits is None or not ahead:
            logits = self._lookahead.run(chunks, ready, may_replay)
        else:
            for slot in slots:
                lengths[slot] += 1
        if ready:
            self._lookahead.advance(ready, self._if_room(slots), logits, may_replay)

    def _if_room(self, slots: list[int]) -> list[int]:
        """The slots if each has a place for one more token, or else none."""
        extend, lengths = self.cache.extend, self.cache.lengths
        with self._bookkeeping():
            return slots if all(extend(s, lengths[s] + 1) > lengths[s] for s in slots) else []

    def _is_steady(self) -> bool:
        """Whether a plan would be just the step that is queued: no reply leaves, and none joins."""
        queued = self._lookahead.queued
        return (
            0 < len(queued) == len(self._running)
            and not (self.waiting and len(queued) < len(self.cache.lengths))
            and not any(each.finish for each in queued)
        )

    def _decode_again(self) -> None:
        """Most steps on a GPU. A plan would cost the host more than all the rest of them."""
        generations, lengths = self._lookahead.queued, self.cache.lengths
        logits, slots = self._lookahead.take(generations), [each.slot for each in self._running]
        assert logits is not None
        for slot in slots:
            lengths[slot] += 1
        self._lookahead.advance(generations, self._if_room(slots), logits)
        self._share([(each, lengths[each.slot] - 1) for each in self._running])

    def _share(self, computed: list[tuple[_Running, int]]) -> None:
        """Offer each reply's new rows, from the given start, to later prompts."""
        with self._bookkeeping():
            for running, start in computed:
                self.cache.share(running.slot, start, running.generation.sequence)
                if self.cache.lengths[running.slot] in running.checkpoints:
                    self.cache.save_state(running.slot)

    def _plan(self, hooked: bool, may_replay: bool) -> list[_Planned]:
        lengths, plan, admitting = self.cache.lengths, [], True
        unseen = [len(each.generation.sequence) - lengths[each.slot] for each in self._running]
        budget = self._prefill_budget(unseen.count(1))
        index, preemptions = 0, self.preemptions
        # A reply is admitted once the prompts before it are in: it may then find their pages.
        while index < len(self._running) or (admitting and budget > 0 and self._admit(hooked)):
            running, index = self._running[index], index + 1
            start, end = lengths[running.slot], len(running.generation.sequence)
            if end - start == 1 and (planned := self._one_token(running, start, hooked)):
                plan.append(planned)
                continue
            stop = self._chunk_end(running, budget)
            if stop > start and (room := self._find_room(running, stop, hooked)):
                plan.append(self._chunk(running, room, may_replay))
                stop = min(room, end)
                joins = self._queues and index > len(unseen)  # the budget left no row for it
                budget -= stop - start if end - start > 1 or joins else 0
            admitting &= stop == end and self.preemptions == preemptions
        return plan

    def _prefill_budget(self, decoding: int) -> int:
        """The prompt tokens of a step in which so many replies decode."""
        least = max(1, self.chunk // _CHUNK_BESIDE_DECODING) if decoding else self.chunk
        # A GPU takes little longer for a whole chunk, and would pad a part of one anyway.
        rest = self.chunk - decoding * (1 + self.cache.most_drafts)
        return max(least, rest) if self._queues else least

    def _one_token(self, running: _Running, start: int, hooked: bool) -> _Planned | None:
        """Most of any plan, made the short way: a reply that decodes, and has room to."""
        slot, tokens = running.slot, running.generation.tokens
        if self.drafter is None and tokens and self.cache.extend(slot, start + 1, hooked) > start:
            return _Planned(running, start, Chunk(slot, tokens[-1:], 1), [])
        return None

    def _chunk_end(self, running: _Running, budget: int) -> int:
        """The length that a reply should reach in this step, its drafts included."""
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

    def _chunk(self, running: _Running, stop: int, may_replay: bool) -> _Planned:
        slot, generation, drafts = running.slot, running.generation, []
        start, end = self.cache.lengths[slot], len(generation.sequence)
        if self.drafter is not None and stop > end:
            drafts = self.drafter.draft(self.runner, generation, slot, stop - end, may_replay)
        ids, media = generation.inputs(start, min(stop, end))
        ids += [draft.token for draft in drafts]
        wanted = (stop >= end) + len(drafts)
        if generation.unscored:
            wanted = max(0, stop - generation.unscored.start)
        chunk = Chunk(slot, ids, wanted, media, len(drafts))
        return _Planned(running, start, chunk, drafts)

    def _admit(self, hooked: bool) -> bool:
        """Give the longest-waiting reply a slot, if there is one and its prompt has room."""
        while self.waiting and self.waiting[0].finish:
            self.waiting.popleft()
        if not self.waiting or len(self._running) == len(self.cache.lengths):
            return False
        generation = self.waiting[0]
        tokens, slots = generation.sequence, set(range(len(self.cache.lengths)))
        slot = min(slots - {each.slot for each in self._running})
        # Tokens whose logits are needed always run: the last, and those still to be scored.
        known = tokens[: generation.unscored.start if generation.unscored else -1]
        prefix = self.cache.prefixes.find(
            [] if hooked else known, lambda cut: self._around_image(tokens, cut)[0]
        )
        if self._running and not self.cache.has_room(prefix, len(tokens)):
            return False
        if not self.cache.open(slot, prefix, len(generation.prompt.ids)):
            if not self._running:
                self._run_out(generation, hooked)
            return False
        if self.cache.positions:
            self.cache.positions[slot] = SequencePositions(generation.prompt.ids)
        if generation not in self._resumable:
            generation.cached_tokens = prefix.length
        checkpoints = (
            {prefix.shared, self._header(generation)} if self.cache.recurrent.layers else set()
        )
        self._running.append(_Running(slot, self.waiting.popleft(), checkpoints))
        return True

    def _find_room(self, running: _Running, stop: int, hooked: bool) -> int:
        """How far towards `stop` the reply can run now; 0 if it was preempted, or has ended."""
        tokens, start = running.generation.sequence, self.cache.lengths[running.slot]
        _, stop = self._around_image(tokens, stop)
        # A hook on the attention weights may look behind a sliding window.
        while (room := self.cache.extend(running.slot, stop, keep_all=hooked)) < stop:
            alone = len(self._running) == 1
            room, _ = self._around_image(tokens, room)
            if room > start and (alone or stop <= len(tokens)):  # drafts are cut only as if alone
                break
            if alone:
                self._run_out(running.generation, hooked)
                return 0
            self.preemptions += 1
            self._set_aside()
            if running not in self._running:
                return 0
        return room

    def _set_aside(self) -> None:
        self.cache.close(self._running[-1].slot)
        self._lookahead.take([])
        self._requeue()

    def _requeue(self) -> None:
        """Put the youngest running reply back, at the head of the queue."""
        generation = self._running.pop().generation
        self._resumable.add(generation)
        self.waiting.appendleft(generation)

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
