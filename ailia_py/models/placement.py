"""What happens when a device cannot take the weights."""

import gc
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from ailia_py.errors import InvalidInputError

__all__ = ["WORKING_ROOM", "build_on"]

Module = TypeVar("Module")

WORKING_ROOM = 512 << 20  # bytes, for one chunk's activations


def build_on(
    build: Callable[[torch.device], Module],
    device: torch.device,
    chosen: bool,
    name: str,
    cache_bytes: int = 0,
) -> Module:
    """Build on the device. If that is a GPU which is too small, and was not chosen, on the CPU."""
    _check_instruction_set()
    if device.type != "cuda":
        return build(device)
    try:
        return _with_room(build, device, WORKING_ROOM + (0 if chosen else cache_bytes))
    except RuntimeError as error:  # until this clause ends, it holds the half-built module
        # On a card too full for CUDA to start, the error is not an OutOfMemoryError.
        if "out of memory" not in str(error):
            raise
    gc.collect()
    torch.cuda.empty_cache()
    problem = f"{name} does not fit the free memory of the GPU ({device})"
    if chosen:
        raise torch.OutOfMemoryError(f"out of memory: {problem}")
    warnings.warn(f"{problem}, so it runs on the CPU", RuntimeWarning, stacklevel=2)
    return build(torch.device("cpu"))


def _check_instruction_set() -> None:
    from ailia_kernels.cpu import isa  # loads LLVM

    try:
        isa.selected()
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


def _with_room(build: Callable[[torch.device], Module], device: torch.device, room: int) -> Module:
    module = build(device)
    torch.empty(room, dtype=torch.uint8, device=device)
    return module
