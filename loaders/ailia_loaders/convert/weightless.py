"""A checkpoint whose weights have not been downloaded, to find out whether they are worth it."""

from functools import cached_property
from pathlib import Path

from ailia_loaders.convert.checkpoint import Checkpoint
from ailia_loaders.convert.writer import TensorSource

__all__ = ["WeightlessCheckpoint"]

_MOST_LAYERS = 1024


class WeightlessCheckpoint(Checkpoint):
    """Has every tensor that its configuration implies, as a shape with no values."""

    def _find(self, name: str) -> str | None:
        return None if name == "lm_head.weight" else name  # an untied one is implied all the same

    def _tensor(self, wanted: str, shape: tuple[int, ...]) -> TensorSource:
        return TensorSource(shape or (1,), list)

    @cached_property
    def _locations(self) -> dict[str, Path]:
        """Only their number is read, as a bound on the number of layers."""
        return dict.fromkeys(map(str, range(_MOST_LAYERS)), self.folder)
