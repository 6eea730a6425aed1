"""Drafts by guessing: from the grammar, from the sequence itself, and from a small model.

A guess spends none of the reply's random numbers. The model draws each token as it would have
without drafts, and a guess is kept if it is that token. So guesses decide only the speed.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from ailia_py.models.stack import BlockStack

from ..batch_sampling import shortlist_with
from ..cache import PagedCache
from ..generation import Draft, Generation
from ..runner import Runner
from ..sampling import Sampler, Sampling
from .acceptance import ANY_MODEL_GUESS, predicted
from .costs import StepCosts
from .draft_model import Ask, DraftModel
from .guesses import Guesses
from .proposer import CacheMaker, Decoding, Proposer, Turn

__all__ = ["Guesser"]


class Guesser(Proposer):
    """With `lookup`, it reads grammars and sequences. A `draft_model` guesses where they cannot."""

    def __init__(self, lookup: bool) -> None:
        self.lookup = lookup
        self.draft_model: DraftModel | None = None
        self._guesses: WeakKeyDictionary[Generation, Guesses] = WeakKeyDictionary()
        self._costs: StepCosts | None = None

    @property
    def modules(self) -> list[BlockStack]:
        return [self.draft_model.model] if self.draft_model else []

    @property
    def cache_budget(self) -> int:
        return self.draft_model.cache_budget if self.draft_model else 0

    def new_cache(self, make: CacheMaker, chunk: int) -> PagedCache:
        self._costs = None
        return self.draft_model.share_budget(make, chunk) if self.draft_model else make()

    def propose(
        self, runner: Runner, replies: Sequence[Decoding], alone: bool, turn: Turn
    ) -> list[list[Draft]]:
        generations = [each.generation for each in replies]
        if not (alone and (most := self._most_drafts(runner, len(replies), turn))):
            return [[] for _ in replies]
        runs, costs = self._restart(generations, most), self._costs_of(runner)
        if self.draft_model is not None:
            self._predict(self.draft_model, runner, replies, runs, turn)
        elif self.lookup:
            for run in runs:
                run.look_up()
        counts = costs.best_counts([run.chances for run in runs], _depth(generations))
        return [list(map(Draft, run.tokens[:n])) for run, n in zip(runs, counts, strict=True)]

    def expects_drafts(self, runner: Runner, replies: Sequence[Generation], turn: Turn) -> bool:
        if not (most := self._most_drafts(runner, len(replies), turn)):
            return False
        runs, costs, depth = (
            self._restart(replies, most + 1),
            self._costs_of(runner),
            _depth(replies),
        )
        if self.draft_model is not None:
            least = costs.break_even(len(runs), depth, costs.draft_time(self.draft_model.model))
            if any([_is_worth_asking(run, least) for run in runs]):  # noqa: C419
                return True
        for run in runs if self.lookup else ():
            run.look_up()
        return any(costs.best_counts([run.chances[1:] for run in runs], depth))

    def warm_up(self, runner: Runner, chunk: int, mixed: int) -> None:
        if self.lookup or self.draft_model is not None:
            slots, costs = len(runner.cache.lengths), self._costs_of(runner)
            sizes = {size for replies in range(1, slots + 1) for size in costs.sizes(replies)}
            runner.warm_up_verifying(sizes, shortlist_with([Sampler(Sampling())]))
        if self.draft_model is not None:
            self.draft_model.warm_up()

    def clear(self) -> None:
        if self.draft_model is not None:
            self.draft_model.clear()

    def _costs_of(self, runner: Runner) -> StepCosts:
        if self._costs is None:
            self._costs = StepCosts(
                runner.model, runner.queues, bool(runner.cache.recurrent.layers)
            )
        return self._costs

    def _most_drafts(self, runner: Runner, replies: int, turn: Turn) -> int:
        """Hooks never see a guess. Foreign modules see them only if a draft model was asked for."""
        if turn.hooked or not (self.draft_model or (self.lookup and turn.may_replay)):
            return 0
        return max(self._costs_of(runner).sizes(replies), default=replies) - replies

    def _restart(self, generations: Sequence[Generation], most: int) -> list[Guesses]:
        runs = []
        for generation in generations:
            if (run := self._guesses.get(generation)) is None:
                run = self._guesses[generation] = Guesses()
            run.restart(generation, most)
            runs.append(run)
        return runs

    def _predict(
        self,
        draft_model: DraftModel,
        runner: Runner,
        replies: Sequence[Decoding],
        runs: list[Guesses],
        turn: Turn,
    ) -> None:
        """Lengthen the runs together, by a pass of the small model wherever lookup does worse."""
        costs, depth = self._costs_of(runner), _depth([each.generation for each in replies])
        least = costs.break_even(len(runs), depth, costs.draft_time(draft_model.model))
        draft_model.follow(replies)
        growing = list(zip(replies, runs, strict=True))
        for _ in range(draft_model.n_draft):
            for _, run in growing if self.lookup else ():
                run.look_up(least=run.acceptance.chance(ANY_MODEL_GUESS))
            growing = [(reply, run) for reply, run in growing if _is_worth_asking(run, least)]
            asks = [Ask(each, run.tokens, run.preview) for each, run in growing]
            answers = zip(growing, draft_model.guess(asks, turn.may_replay), strict=True)
            growing = [
                (reply, run)
                for (reply, run), answer in answers
                if answer is not None and run.add(answer.token, predicted(answer.confidence))
            ]
        for run in runs if self.lookup else ():
            run.look_up()


def _is_worth_asking(run: Guesses, least: float) -> bool:
    """Whether the draft model's next guess has the `least` chance of being kept."""
    chance = run.acceptance.chance(ANY_MODEL_GUESS)
    if chance < least:
        run.acceptance.fade(ANY_MODEL_GUESS)
    return run.is_open and run.chance * chance >= least


def _depth(generations: Sequence[Generation]) -> int:
    return sum(len(each.sequence) for each in generations) // len(generations)
