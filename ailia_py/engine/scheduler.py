"""Runs an engine's steps: notices changes to the model, then plans, drafts, computes and draws."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from torch import Tensor

from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder

from .adapters import NamedAdapters
from .batch_sampling import shortlist_with
from .cache import CacheType, PagedCache
from .cache.budget import parse_size
from .drafting import Decoding, Proposer, Turn
from .generation import Generation
from .lookahead import Lookahead
from .planner import Planned, Planner, Running
from .runner import Runner
from .transfer import follow_last_stream

__all__ = ["Scheduler"]

_QUEUING_DEVICES = {"cuda"}  # they compute while Python goes on, so looking ahead pays
_STEPS_BEFORE_CAPTURE = 8  # on the CPU, a capture takes as long as the Python of so many steps


class Scheduler:
    """The `planner` says what a step holds, and the `drafter` adds its drafts."""

    def __init__(
        self,
        model: Decoder,
        n_ctx: int,
        slots: int,
        chunk: int,
        cache_memory: int | str | None = None,
        cache_type: CacheType = "auto",
    ) -> None:
        self.model, self.chunk = model, chunk
        self.reuse_exact = False  # see `Engine`
        self.adapters = NamedAdapters(model)
        memory = None if cache_memory is None else parse_size(cache_memory)
        self._new_cache = partial(
            PagedCache, model, n_ctx, slots, memory=memory, cache_type=cache_type
        )
        self.planner, self.drafter = Planner(model, chunk), Proposer()
        self._start_afresh()
        if memory is not None and memory < (least := self.cache.needed(1)):
            raise InvalidInputError(
                f"cache_memory is {memory:,} bytes, and this model needs {least:,} for its first "
                "token; give a size such as 4GB or 512MiB"
            )
        self.n_ctx = self.cache.n_ctx
        self._fingerprints: list[list[int]] = []
        self._frozen, self._found = False, Turn(hooked=False, may_replay=False)

    @property
    def running(self) -> list[Generation]:
        return [each.generation for each in self.planner.running if each.generation.finish is None]

    @property
    def waiting(self) -> deque[Generation]:
        return self.planner.waiting

    @property
    def preemptions(self) -> int:
        return self.planner.preemptions

    def clear(self) -> None:
        """Empty the cache. Running replies compute theirs again."""
        self.runner.forget_replays()  # they hold plain attributes, such as a norm's epsilon
        if self._fingerprints:  # or the next step starts afresh anyway
            with self._bookkeeping():
                self._lookahead.take([])
                while self.planner.running:
                    self.planner.set_aside()
                self.cache.evict_all()
                self.drafter.clear()

    def restart(self) -> None:
        """Make a new cache, as a changed model or a new drafter needs. Running replies resume."""
        self._fingerprints = []  # the next step sizes it again, by the memory that is then free
        while self.planner.running:
            self.planner.requeue()
        self.cache.prefixes.discard()
        self._start_afresh()

    def freeze(self, frozen: bool) -> bool:
        """Stop looking for changes to the models, or start again. Whether it was frozen."""
        before, self._frozen = self._frozen, False
        if frozen:
            self._notice_changes()
        self._frozen = frozen
        return before

    def warm_up(self) -> None:
        if not (self._take_turn().may_replay and self.runner.queues) or self.running:
            return
        slots = len(self.cache.lengths)
        mixed = self.planner.prefill_budget(slots) + slots * (1 + self.cache.most_drafts)
        if not self.cache.most_drafts:
            self._lookahead.warm_up(self.chunk, mixed)
        self.drafter.warm_up(self.runner, self.chunk, mixed)

    def step(self) -> None:
        turn = self._take_turn()
        if turn.may_replay and self._is_steady():
            self._decode_again(turn)
            return
        with self._bookkeeping():
            preemptions, plan = self.preemptions, self.planner.plan(turn.hooked)
            planned = [each.running.generation for each in plan]
            queued = self._lookahead.take(planned if self.preemptions == preemptions else [])
            if queued is None:  # a step that is already computed beats any draft
                plan = self._with_drafts(plan, turn)
        if not plan:
            return
        if any(each.unscored for each in planned):
            self._run(plan, may_replay=False)  # a graph would keep all those logits for good
        elif any(each.drafts and not each.reserved for each in plan):
            self._run(plan, turn.may_replay and self._repays_capture(plan))
        elif not self.runner.queues or self.cache.most_drafts:
            self._run(plan, turn.may_replay)
        else:
            self._run_looking_ahead(plan, turn, queued)
        if not turn.hooked:  # a hook may edit what is cached
            self._share((each.running, each.start) for each in plan)

    @contextmanager
    def _bookkeeping(self) -> Iterator[None]:
        """If this is cut short, as by Ctrl-C, the cache is not trusted again."""
        fingerprints, self._fingerprints = self._fingerprints, []
        yield
        self._fingerprints = fingerprints

    def _start_afresh(self) -> None:
        self.cache = self.drafter.new_cache(self._new_cache, self.chunk)
        queues = self.cache.device.type in _QUEUING_DEVICES
        self.planner.cache, self.planner.queues = self.cache, queues
        self.planner.draft_budget = self.drafter.cache_budget
        self.adapters.forget_layers()
        self.runner = Runner(self.model, self.cache, self.drafter.follower, queues, self.adapters)
        self._lookahead = Lookahead(self.runner)
        self._verified: Counter[int] = Counter()  # steps with guesses, by size
        self._gpus = [device for device in self.model.devices if device.type == "cuda"]

    def _take_turn(self) -> Turn:
        """`_notice_changes`, and then a place behind the work that is queued on its GPUs."""
        found = self._notice_changes()
        for gpu in self._gpus:
            follow_last_stream(gpu)
        return found

    def _notice_changes(self) -> Turn:
        """Empty the cache if a model changed."""
        models = [self.model, *self.drafter.modules]
        if self._frozen and len(self._fingerprints) == len(models):  # no drafter has joined
            for model in models:
                model.watcher.check_files()
            return self._found
        found = [model.watcher.survey() for model in models]
        if (fingerprints := [each.fingerprint for each in found]) != self._fingerprints:
            self.restart()
            self._fingerprints = fingerprints
        # A capture holds one device's work.
        may_replay = all(each.fusable for each in found) and not self.cache.is_split
        hooked = self.model.watcher.fusion().hooked if self.reuse_exact else found[0].hooked
        self._found = Turn(hooked, may_replay)
        return self._found

    def _with_drafts(self, plan: list[Planned], turn: Turn) -> list[Planned]:
        decoding = {
            index: Decoding(running.generation, running.slot, reserved)
            for index, (running, start, _, reserved, _) in enumerate(plan)
            if running.generation.tokens and start + 1 == len(running.generation.sequence)
        }
        replies, alone = list(decoding.values()), len(decoding) == len(plan)
        proposed = self.drafter.propose(self.runner, replies, alone, turn) if replies else []
        for index, drafts in zip(decoding, proposed, strict=True):
            if drafts:
                plan[index] = self.planner.with_drafts(plan[index], drafts, turn.hooked)
        return plan

    def _repays_capture(self, plan: list[Planned]) -> bool:
        """Guesses make steps of several sizes, some of which a short reply meets only once."""
        size = sum(len(each.chunk.ids) for each in plan)
        self._verified[size] += 1
        return self.runner.queues or self._verified[size] > _STEPS_BEFORE_CAPTURE

    def _run(self, plan: list[Planned], may_replay: bool) -> None:
        chunks = [each.chunk for each in plan]
        samplers = [e.running.generation.sampler for e in plan for _ in range(e.chunk.wanted)]
        pick = shortlist_with(samplers) if self.runner.queues and samplers else None
        logits, hidden = self.runner.run(chunks, may_replay, pick)
        row, shortlists = 0, self.runner.picked.rows() if pick else []
        for each in plan:
            generation, rows = each.running.generation, slice(row, row + each.chunk.wanted)
            if each.chunk.wanted and generation.unscored:
                generation.score(logits[rows])
            elif each.chunk.wanted:
                kept = generation.advance(logits[rows], each.drafts, shortlists[rows])
                self.planner.take_back(each, kept)
                if self.cache.most_drafts and hidden is not None:
                    generation.hidden = hidden[row + kept].clone()
            row = rows.stop

    def _run_looking_ahead(self, plan: list[Planned], turn: Turn, logits: Tensor | None) -> None:
        """The next step is queued only among replies that are all past their first token."""
        chunks, lengths = [each.chunk for each in plan], self.cache.lengths
        ready = [each.running.generation for each in plan if each.chunk.wanted]
        decodes = all(len(c.ids) == c.wanted == 1 for c in chunks) and all(g.tokens for g in ready)
        ahead = turn.may_replay and decodes and self.runner.captured_shape(len(plan), len(plan))
        slots = [chunk.slot for chunk in chunks] if ahead else []
        if logits is None or not ahead:
            logits = self._lookahead.run(chunks, ready, turn.may_replay)
        else:
            for slot in slots:
                lengths[slot] += 1
        if ready:
            slots = self._if_worth_queuing(ready, slots, turn)
            self._lookahead.advance(ready, slots, logits, turn.may_replay)

    def _if_worth_queuing(
        self, replies: list[Generation], slots: list[int], turn: Turn
    ) -> list[int]:
        """The slots if each has a place for one more token and no drafts are due, or else none."""
        if not slots or self.drafter.expects_drafts(self.runner, replies, turn):
            return []
        extend, lengths = self.cache.extend, self.cache.lengths
        with self._bookkeeping():
            return slots if all(extend(s, lengths[s] + 1) > lengths[s] for s in slots) else []

    def _is_steady(self) -> bool:
        """Whether a plan would be just the step that is queued: no reply leaves, and none joins."""
        queued = self._lookahead.queued
        return (
            0 < len(queued) == len(self.planner.running)
            and not (self.waiting and len(queued) < len(self.cache.lengths))
            and not any(each.finish for each in queued)
        )

    def _decode_again(self, turn: Turn) -> None:
        """Most steps on a GPU. A plan would cost the host more than all the rest of them."""
        generations, lengths = self._lookahead.queued, self.cache.lengths
        running = self.planner.running
        logits, slots = self._lookahead.take(generations), [each.slot for each in running]
        assert logits is not None
        for slot in slots:
            lengths[slot] += 1
        slots = self._if_worth_queuing(generations, slots, turn)
        self._lookahead.advance(generations, slots, logits)
        self._share((each, lengths[each.slot] - 1) for each in running)

    def _share(self, computed: Iterable[tuple[Running, int]]) -> None:
        with self._bookkeeping():
            self.planner.share(computed)
