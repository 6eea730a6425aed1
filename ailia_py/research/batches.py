"""What `generate` and `score` share when they are given several things at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from ailia_py.engine import Engine
from ailia_py.errors import AiliaError, InvalidInputError
from ailia_py.models import Decoder
from ailia_py.projectors import Projector

__all__ = ["engine_for", "is_batch", "naming"]

_BATCH_SIZE = 16  # the largest step that a CPU replays


def is_batch(source: object) -> bool:
    """Whether it is a list of texts and lists. One prompt is a list of numbers or of messages."""
    if isinstance(source, np.ndarray) and source.dtype.kind in "UO":
        source = source.tolist()
    if isinstance(source, str) or not isinstance(source, Sequence) or not source:
        return False
    return all(isinstance(each, Sequence) or getattr(each, "ndim", 0) for each in source)


def engine_for(
    model: Decoder, projector: Projector | None, count: int, batch_size: int | None
) -> Engine:
    """A new engine for `count` sequences.

    A hook would see a batch as one run of tokens, and might edit the wrong ones in silence. So a
    hooked model takes one sequence at a time, unless the caller gives a `batch_size`.
    """
    if batch_size is None:
        batch_size = 1 if model.watcher.fusion().hooked else _BATCH_SIZE
    elif not isinstance(batch_size, int) or batch_size < 1:
        raise InvalidInputError(f"batch_size must be a whole number above 0, not {batch_size!r}")
    parallel, threads = min(count, batch_size), torch.get_num_threads()
    return Engine(model, projector, parallel=parallel, threads=threads, reuse_exact=parallel > 1)


@contextmanager
def naming(argument: str, index: int | None) -> Iterator[None]:
    """Within `with`, an error says which item of a batch it is about. None is for no batch."""
    try:
        yield
    except AiliaError as error:
        if index is None:
            raise
        raise type(error)(f"{argument}[{index}]: {error}") from error
