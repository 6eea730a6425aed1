"""How often each kind of guess has lately been right, in one reply."""

from bisect import bisect_right
from typing import NamedTuple

__all__ = ["ANY_MODEL_GUESS", "FORCED", "LAST_FORCED", "Acceptance", "Kind", "copied", "predicted"]

_PRIOR_WEIGHT = 4  # how many of the reply's own outcomes count as much as a kind's prior
_MEMORY = 0.95  # what is left of an outcome's weight after each later one


class Kind(NamedTuple):
    """Guesses that are about equally likely to be right, and that chance in a new reply."""

    name: str
    prior: float


FORCED, LAST_FORCED = Kind("forced", 0.97), Kind("last forced", 0.7)
ANY_MODEL_GUESS = Kind("predicted", 0.65)
_MATCH_LENGTHS = (1, 2, 3, 4, 6, 10)  # the least of each kind
_COPIED = [Kind("copied", prior) for prior in (0.12, 0.35, 0.55, 0.75, 0.88, 0.97)]
_CONFIDENCES = (0.2, 0.4, 0.6, 0.8)
_PREDICTED = [Kind("predicted", prior) for prior in (0.15, 0.4, 0.6, 0.75, 0.95)]


def copied(length: int) -> Kind:
    """The token after a match of this `length`."""
    return _COPIED[bisect_right(_MATCH_LENGTHS, length) - 1]


def predicted(confidence: float) -> Kind:
    """A draft model's likeliest token, to which it gave this probability."""
    return _PREDICTED[bisect_right(_CONFIDENCES, confidence)]


class Acceptance:
    def __init__(self) -> None:
        self._counts: dict[Kind, tuple[float, float]] = {}  # right, and in all

    def chance(self, kind: Kind) -> float:
        right, total = self._counts.get(kind, (0, 0))
        return (right + _PRIOR_WEIGHT * kind.prior) / (total + _PRIOR_WEIGHT)

    def record(self, kind: Kind, was_right: bool) -> None:
        for each in (kind, ANY_MODEL_GUESS) if kind in _PREDICTED else (kind,):
            right, total = self.fade(each)
            self._counts[each] = right + was_right, total + 1

    def fade(self, kind: Kind) -> tuple[float, float]:
        """Move back towards the prior, so that a kind which is no longer tried gets another go."""
        right, total = self._counts.get(kind, (0, 0))
        self._counts[kind] = counts = right * _MEMORY, total * _MEMORY
        return counts
