"""The CPU's counterpart of a CUDA graph: a step is run once, then replayed without its Python.

Between the products of a decode step, Python would cost a small model as much as the products
do. A replay runs each stretch of launches in one parallel region, on the same buffers.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..torch_internals import DispatchMode, mutates, tree_leaves
from .launch import Launch, Program, recorder

Result = TypeVar("Result")

# A replay would keep the first run's values or shapes, or change a shape once more.
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}
# These can reach a tensor's memory without running an operator that `_Recording` sees.
_READ_MEMORY = {
    Tensor.__array__,
    Tensor.__deepcopy__,
    Tensor.__dlpack__,
    Tensor.__float__,
    Tensor.__format__,
    Tensor.__index__,
    Tensor.__int__,
    Tensor.__reduce_ex__,
    Tensor.__repr__,
    Tensor.apply_,
    Tensor.map2_,
    Tensor.map_,
    Tensor.numpy,
    Tensor.storage,
    Tensor.tolist,
    Tensor.untyped_storage,
}
# So do these, for a tensor that stands where numbers may: in a list, or after the first argument.
_READ_NUMBERS = {
    torch.as_tensor,
    torch.asarray,
    torch.tensor,
    torch.tensor_split,
    Tensor.new,
    Tensor.new_tensor,
    Tensor.tensor_split,
}


class _HostReads(TorchFunctionMode):
    """Notices the reads that `_Recording` cannot see."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_MEMORY:
            forbid_replay()
        elif func in _READ_NUMBERS:
            numbers = args[1:] if args and isinstance(args[0], Tensor) else args
            if any(isinstance(leaf, Tensor) for leaf in tree_leaves((numbers, kwargs))):
                forbid_replay()
        return func(*args, **(kwargs or {}))


class _Recording(DispatchMode):
    """Notes our launches, and the PyTorch operations between them."""

    def __init__(self) -> None:
        super().__init__()
        self.replayable = True
        self._steps: list[Callable[[], object]] = []
        self._launches: list[Launch] = []
        self._constants: set[torch.UntypedStorage] = set()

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
        kwargs = kwargs or {}
        if torch.is_inference_mode_enabled():
            # Operators then arrive whole, and a "view" such as `reshape` may hide a copy.
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        operation = partial(func, *args, **kwargs)
        result = operation()
        if (
            func is torch.ops.aten.lift_fresh.default
        ):  # made from Python's values, which no replay has
            self._constants |= _storages(result)
        elif func.is_view or "empty" in func.__name__:
            pass
        elif _UNREPEATABLE.intersection(func.tags) or not isinstance(result, Tensor):
            self.give_up()
        elif mutates(func):
            if self._constants & _storages((args[:1], kwargs)):
                self.give_up()
            self.steps().append(operation)
        else:
            self.steps().append(lambda: result.copy_(operation()))
        return result


def _storages(tree: Any) -> set[torch.UntypedStorage]:
    return {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}


def capture(
    function: Callable[[], Result], beside: Iterable[Callable[[], object]] = ()
) -> tuple[Result, Callable[[], Result]]:
    """Run the function; return its result, and a callable that computes it again in place.

    If the function reads a tensor's values in Python, that callable is the function itself.
    `beside` is for back ends whose replays share memory; these do not.
    """
    recording = _Recording()
    token = recorder.set(recording)
    try:
        with _HostReads(), recording:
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
    """For code that reads a tensor's values unseen, such as through its address."""
    if recording := recorder.get():
        recording.give_up()
