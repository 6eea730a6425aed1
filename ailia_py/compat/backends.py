"""The devices that ailia calls backends: the CPU, then each CUDA device."""

import platform
from typing import NamedTuple, NoReturn

from ailia_py.errors import InvalidInputError, UnsupportedError
from ailia_py.importing import importing_torch

__all__ = ["Backend", "backend_at", "list_backends", "refuse_qnn"]


class Backend(NamedTuple):
    name: str
    description: str
    device: str


def list_backends() -> list[Backend]:
    """It warns of each GPU that cannot run the kernels, with the cause and the cure."""
    with importing_torch():
        from ailia_py.models.devices import usable_gpus

    usable_gpus()
    return _backends()


def _backends() -> list[Backend]:
    with importing_torch():
        import torch  # here, so that a handle can be made without it

    from ailia_kernels import gpus

    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    devices = [gpu.device for gpu in gpus.find() if gpu.can_compute]
    return [
        Backend("CPU", cpu, "cpu"),
        *(Backend("CUDA", torch.cuda.get_device_name(each), str(each)) for each in devices),
    ]


def backend_at(index: int) -> Backend:
    """Entry `index` of `list_backends`, without its warnings."""
    backends = _backends()
    if not 0 <= index < len(backends):
        from ailia_kernels import gpus

        why = next((f", since {gpu.problem}" for gpu in gpus.find() if not gpu.can_compute), "")
        raise InvalidInputError(
            f"there is no backend {index}; the last is {len(backends) - 1}{why}"
        )
    return backends[index]


def refuse_qnn() -> NoReturn:
    raise UnsupportedError("this runtime has no QNN backend; it runs GGUF files")
