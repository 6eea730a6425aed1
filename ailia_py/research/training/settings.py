"""How an adapter is trained."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ailia_py.errors import InvalidInputError

__all__ = ["Training"]

_EPOCHS = 3
_FEWEST_STEPS = 40  # a handful of chats is not learned in three passes


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings of `train`.

    `epochs`: passes over the chats. None is 3, or as many as give 40 steps.
    `learning_rate`: AdamW's highest. It rises over 5% of the steps, and then falls to zero.
    `batch_size`: examples in a step. A step takes as many passes as memory needs.
    `rank`, `alpha`: as for `attach_lora`, but None is twice the rank.
    `targets`: patterns for the layers to adapt, as for `attach_lora`.
    `embeddings`: adapt the token embeddings too.
    `retrain_head`: train a float copy of the whole head, at a tenth of the learning rate.
    `seed`: of the adapter's start, the examples' order, and the choice of held-out chats.
    """

    epochs: int | None = None
    learning_rate: float = 5e-4
    batch_size: int = 4
    rank: int = 16
    alpha: float | None = None
    targets: str | Sequence[str] | None = None
    embeddings: bool = False
    retrain_head: bool = False
    seed: int = 1234

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "rank"):
            value = getattr(self, name)
            if (type(value) is not int or value < 1) and (name, value) != ("epochs", None):
                raise InvalidInputError(
                    f"{name} must be a whole number of 1 or more, not {value!r}"
                )
        for name in ("learning_rate", "alpha"):
            value = getattr(self, name)
            is_positive = isinstance(value, int | float) and 0 < value < math.inf
            if not is_positive and (name, value) != ("alpha", None):
                raise InvalidInputError(f"{name} must be a positive number, not {value!r}")
        if type(self.seed) is not int or not 0 <= self.seed < 1 << 32:
            raise InvalidInputError(f"seed must be from 0 to {(1 << 32) - 1}, not {self.seed!r}")

    def epochs_for(self, examples: int) -> int:
        steps = math.ceil(examples / self.batch_size)
        return self.epochs or max(_EPOCHS, math.ceil(_FEWEST_STEPS / steps))
