"""The CPU's counterpart of a CUDA graph: a step is run once, then replayed without its Python.

Between the products of a decode step, Python would cost a small model as much as the products
do. A replay runs each stretch of launches in one parallel region, on the same buffers.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .launch import Launch, Program, recorder

Result = TypeVar("Result")

_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Recording(TorchDispatchMode):
    """Notes our launches, and the PyTorch operations between them."""

    def __init__(self) -> None:
        super().__init__()
        self.replayable = True
        self._steps: list[Callable[[], object]] = []
        self._launches: list[Launch] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch imports its compiler, which takes seconds

    def add_launches(self, launches: Sequence[Launch]) -> None:
        self._launches += launches

    def give_up(self) -> None:
        self.replayable = False

    def steps(self) -> list[Callable[[], object]]:
        if self._launches:
            self._steps.append(Program(self._launches))
            self._launches = []
        return self._steps

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operation = partial(func, *args, **(kwargs or {}))
        result = operation()
        if func.is_view or "empty" in func.__name__:
            return result
        if _READS_VALUES.intersection(func.tags) or not isinstance(result, torch.Tensor):
            self.give_up()
        elif func._schema.is_mutable:
            self.steps().append(operation)
        else:
            self.steps().append(lambda: result.copy_(operation()))
        return result


def capture(
    function: Callable[[], Result], beside: Iterable[Callable[[], object]] = ()
) -> tuple[Result, Callable[[], Result]]:
    """Run the function; return its result, and a callable that computes it again in place."""
    recording = _Recording()
    token = recorder.set(recording)
    try:
        with recording:
            result = function()
    finally:
        recorder.reset(token)
    if not recording.replayable:
        return result, function
    steps = recording.steps()

    def replay() -> Result:
        for step in steps:
            step()
        return result

    return result, replay


def forbid_replay() -> None:
    """For code that reads a tensor's values in Python, which a replay would not do again."""
    if recording := recorder.get():
        recording.give_up()
