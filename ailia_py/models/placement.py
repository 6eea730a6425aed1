"""Builds a module where there is room for it."""

import gc
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import TypeVar

import torch

from ailia_py.errors import InvalidInputError

from .devices import CPU

__all__ = [
    "WORKING_ROOM",
    "build_on",
    "build_with_room",
    "check_instruction_set",
    "describe_misfit",
    "free_gpu_memory",
]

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
    check_instruction_set()
    if device.type != "cuda":
        return build(device)
    room = WORKING_ROOM + (0 if chosen else cache_bytes)
    if (module := build_with_room(partial(build, device), [(device, room)])) is not None:
        return module
    problem = describe_misfit(name, [device])
    if chosen:
        raise torch.OutOfMemoryError(f"out of memory: {problem}")
    warnings.warn(f"{problem}, so it runs on the CPU", RuntimeWarning, stacklevel=2)
    return build(CPU)


def build_with_room(
    build: Callable[[], Module], rooms: Iterable[tuple[torch.device, int]]
) -> Module | None:
    """The module, if it leaves so many bytes free on these GPUs. If not, its memory is freed."""
    try:
        return _with_room(build, rooms)
    except RuntimeError as error:  # until this clause ends, it holds the half-built module
        if not _is_out_of_memory(error):
            raise
    gc.collect()
    torch.cuda.empty_cache()
    return None


def describe_misfit(name: str, gpus: Iterable[torch.device]) -> str:
    return f"{name} does not fit the free memory of the GPU ({', '.join(map(str, gpus))})"


def free_gpu_memory(device: torch.device) -> int:
    """With what PyTorch holds and does not use. Asking starts CUDA there, which takes some."""
    try:
        free, _ = torch.cuda.mem_get_info(device)
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        return 0
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _is_out_of_memory(error: RuntimeError) -> bool:
    """On a card too full for CUDA to start, the error is not an OutOfMemoryError."""
    return "out of memory" in str(error)


def check_instruction_set() -> None:
    from ailia_kernels.cpu import isa  # loads LLVM

    try:
        isa.selected()
    except ValueError as error:
        raise InvalidInputError(str(error)) from None


def _with_room(build: Callable[[], Module], rooms: Iterable[tuple[torch.device, int]]) -> Module:
    module = build()
    for device, room in rooms:
        torch.empty(room, dtype=torch.uint8, device=device)
    return module
