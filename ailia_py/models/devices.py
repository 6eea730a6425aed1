"""Which devices a user means, whether they can be used, and how tensors reach them."""

import warnings
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from ailia_kernels import gpus
from ailia_py.errors import InvalidInputError, UnsupportedError

__all__ = [
    "CPU",
    "Device",
    "check_supported",
    "in_host_memory",
    "moved",
    "pick_device",
    "pick_devices",
    "usable_gpus",
]

Device: TypeAlias = str | torch.device
Value = TypeVar("Value")

CPU = torch.device("cpu")


def usable_gpus() -> list[torch.device]:
    """Those that run the kernels. It warns once for each reason why others do not."""
    found = gpus.find()
    usable = [gpu.device for gpu in found if gpu.problem is None]
    for problem in dict.fromkeys(gpu.problem for gpu in found if gpu.problem):
        outcome = "a GPU is left unused" if usable else "running on the CPU"
        warnings.warn(f"{outcome}: {problem}", RuntimeWarning, stacklevel=1)
    return usable


def pick_devices(device: Device | None) -> list[torch.device]:
    """The device asked for, or the GPUs in a list such as "cuda:0,cuda:1".

    With none, every usable GPU, the current one first; or else the CPU.
    """
    if device is None:
        usable = usable_gpus()
        return sorted(usable, key=lambda each: each.index != torch.cuda.current_device()) or [CPU]
    if not isinstance(device, str) or "," not in device:
        return [_checked(device)]
    named = [_checked(name.strip()) for name in device.split(",")]
    if any(each.type != "cuda" or each.index is None for each in named):
        raise InvalidInputError(
            f"a list of devices holds GPUs, as in cuda:0,cuda:1, not {device!r:.60}; "
            "gpu_layers (--gpu-layers) leaves layers on the CPU"
        )
    return list(dict.fromkeys(named))


def pick_device(device: Device | None) -> torch.device:
    """The first of `pick_devices`."""
    return pick_devices(device)[0]


def check_supported(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda", "meta"):
        raise UnsupportedError(
            f"there are no kernels for {device.type} devices; use cpu, or cuda for NVIDIA and AMD"
        )


def moved(value: Value, device: torch.device) -> Value:
    """A tensor, or the tensors of a named tuple, on the device. Anything else as it is."""
    result: Any = value
    if isinstance(value, Tensor):
        result = value.to(device)
    elif isinstance(value, tuple) and hasattr(value, "_make"):
        result = value._make(moved(each, device) for each in value)
    return result


def in_host_memory(data: Tensor, gpu: torch.device) -> Tensor:
    """A copy of these bytes that counts as the GPU's, but stays in pinned host memory.

    Both have one address space, so kernels read it over the bus, within a graph too.
    """
    with torch.cuda.device(gpu):
        return torch.as_tensor(_CudaArray(data.pin_memory()), device=gpu)


class _CudaArray:
    """The tensor that is made from it keeps it, and so the memory."""

    def __init__(self, pinned: Tensor) -> None:
        self._pinned = pinned
        self.__cuda_array_interface__ = {
            "shape": tuple(pinned.shape),
            "typestr": "|u1",
            "data": (pinned.data_ptr(), False),
            "version": 2,
        }


def _checked(name: Device) -> torch.device:
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InvalidInputError(f"unknown device {name!r:.60}; use cpu, cuda or cuda:N") from None
    check_supported(device)
    if device.type != "cuda":
        return device
    found = gpus.find()
    index = device.index
    if index is None:
        index = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    if not 0 <= index < len(found):
        raise UnsupportedError(f"no {device}: PyTorch sees {len(found)} GPUs")
    if not (gpu := found[index]).can_compute:
        raise UnsupportedError(f"cannot use {device}: {gpu.problem}")
    if gpu.problem:
        warnings.warn(f"{device} runs slowly: {gpu.problem}", RuntimeWarning, stacklevel=1)
    return device
