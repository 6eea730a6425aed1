"""One reply's guesses at its next tokens, each with its chance of being right."""

from collections.abc import Collection
from typing import NamedTuple

from ailia_py.chat.grammar.preview import Preview

from ..generation import Generation
from .acceptance import FORCED, LAST_FORCED, Acceptance, Kind, copied
from .lookup import Lookup

__all__ = ["Guesses"]

_LEAST_CHANCE = 0.15  # of a guess that is worth another after it


class _Guess(NamedTuple):
    token: int
    kind: Kind


class Guesses:
    """Each guess is later compared with the reply's own token, whether or not it was verified.

    So a reply learns what to draft without spending a step on finding out.
    """

    def __init__(self) -> None:
        self.acceptance = Acceptance()
        self.chances: list[float] = []  # that each guess is right, and all before it
        self.preview: Preview | None = None  # the grammar, after the guesses
        self._guesses: list[_Guess] = []
        self._known = self._ahead = Lookup()  # the sequence; the same with the guesses
        self._stop_ids: Collection[int] = ()
        self._room = 0

    @property
    def tokens(self) -> list[int]:
        return [each.token for each in self._guesses]

    @property
    def chance(self) -> float:
        """That all are right."""
        return self.chances[-1] if self.chances else 1

    @property
    def is_open(self) -> bool:
        """Whether another guess could be of use."""
        return len(self._guesses) < self._room and self.chance >= _LEAST_CHANCE

    def restart(self, generation: Generation, most: int) -> None:
        """Learn from the tokens that have come, and begin a run of up to `most` after them."""
        new = generation.sequence[len(self._known) :]
        for guess, token in zip(self._guesses, new, strict=False):
            self.acceptance.record(guess.kind, guess.token == token)
            if guess.token != token:
                break
        self._known.extend(new)
        self._ahead, self._guesses, self.chances = self._known.copy(), [], []
        self.preview, self._stop_ids = generation.preview(), generation.stop_ids
        self._room = min(most, generation.room - 1)

    def look_up(self, least: float = 0) -> None:
        """Add what the grammar forces, and what the sequence suggests with the `least` chance."""
        while self.is_open:
            if self.preview is not None and (forced := self.preview.forced()):
                kinds = [FORCED] * (len(forced) - 1) + [LAST_FORCED]
                if not all(map(self.add, forced, kinds)):
                    return
            elif (token := self._ahead.guess) is None:
                return
            else:
                kind = copied(self._ahead.match.strength)
                if self.acceptance.chance(kind) < least or not self.add(token, kind):
                    return

    def add(self, token: int, kind: Kind) -> bool:
        """Append a guess if it could be kept. Whether it could."""
        if token in self._stop_ids:  # the reply would end, and need no further row
            self._room = 0
        if not self.is_open or not (self.preview is None or self.preview.take(token)):
            return False
        self.chances.append(self.chance * self.acceptance.chance(kind))
        self._guesses.append(_Guess(token, kind))
        self._ahead.extend([token])
        return True
