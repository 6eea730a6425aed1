"""Keeps a GPU busy: the next decode step is queued before this step's tokens are read.

Only the forward pass runs early. Each token is still sampled in its own step, after its grammar
and its penalties have seen the one before, so the replies are the same as without it.
"""

from collections.abc import Sequence

from torch import Tensor

from .generation import Generation
from .runner import Runner
from .transfer import fetch

__all__ = ["Lookahead"]


class Lookahead:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._queued: tuple[list[Generation], Tensor] | None = None

    def take(self, generations: Sequence[Generation]) -> Tensor | None:
        """The queued step's logits, if it decoded just these replies. Call it on every step.

        A step that is not taken did no harm: it wrote only past the ends of its sequences.
        """
        queued, self._queued = self._queued, None
        return queued[1] if queued is not None and queued[0] == list(generations) else None

    def advance(self, generations: list[Generation], slots: list[int], logits: Tensor) -> None:
        """Give each reply a token from its row of logits.

        Given their `slots`, which must have room for another token, queue the next step.
        """
        tokens = Generation.propose_together(generations, logits)
        read = fetch(tokens)
        if slots and all(each.room > 1 and each.finish is None for each in generations):
            self._queued = generations, self._runner.run_ahead(slots, tokens)
        for generation, token in zip(generations, read(), strict=True):
            generation.settle(token)
