"""A step of fixed shapes as a CUDA graph: one call to the driver in place of hundreds."""

import gc
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ..torch_internals import tree_leaves

Result = TypeVar("Result")

_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024)

_capturable = ContextVar("capturable", default=True)


def forbid_capture() -> None:
    """For code that reads a tensor's values on the host, which a graph would not do again."""
    _capturable.set(False)


@contextmanager
def _without_collection() -> Iterator[None]:
    """The collector might free an abandoned engine's graphs, which CUDA forbids mid-capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def captured_shape(tokens: int, wanted: int) -> tuple[int, int] | None:
    """Any step is padded to one of a few sizes: Python takes ten times as long as a replay."""
    if tokens > _SIZES[-1]:
        return None
    return _SIZES[bisect_left(_SIZES, tokens)], wanted and _SIZES[bisect_left(_SIZES, wanted)]


@dataclass(frozen=True)
class _Replay(Generic[Result]):
    graph: torch.cuda.CUDAGraph
    stream: torch.cuda.Stream  # of the capture: PyTorch reuses memory only within a stream
    result: Result

    def __call__(self) -> Result:
        self.graph.replay()
        return self.result


def capture(
    function: Callable[[], Result], beside: Iterable[Callable[[], object]] = ()
) -> tuple[Result, Callable[[], Result]]:
    """Run the function; return its result, and a callable that computes it again in place."""
    _capturable.set(True)
    result = function()  # compiles and loads the kernels, which must not happen while capturing
    if not _capturable.get():
        return result, function

    other = next((each for each in beside if isinstance(each, _Replay)), None)
    device = next(leaf.device for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
    with torch.cuda.device(device), _without_collection():
        pool, stream = (other.graph.pool(), other.stream) if other else (None, torch.cuda.Stream())
        graph = torch.cuda.CUDAGraph()
        # By default, any other thread's use of the GPU would break the capture.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            replay = _Replay(graph, stream, function())
    return replay(), replay
