"""A step of fixed shapes as a CUDA graph: one call to the driver in place of hundreds."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")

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


def capture(function: Callable[[], Result]) -> tuple[Result, Callable[[], Result]]:
    """Run the function; return its result, and a callable that computes it again in place."""
    _capturable.set(True)
    result = function()  # compiles and loads the kernels, which must not happen while capturing
    if not _capturable.get():
        return result, function

    device = next(leaf.device for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
    with torch.cuda.device(device), _without_collection():
        graph = torch.cuda.CUDAGraph()
        # By default, any other thread's use of the GPU would break the capture.
        with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
            result = function()

    def replay() -> Result:
        graph.replay()
        return result

    return replay(), replay
