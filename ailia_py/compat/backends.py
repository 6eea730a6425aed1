"""The devices that ailia calls backends: the CPU, then each CUDA device."""

import platform
from typing import NamedTuple, NoReturn

from ailia_py.errors import InvalidInputError, UnsupportedError

__all__ = ["Backend", "backend_at", "list_backends", "refuse_qnn"]


class Backend(NamedTuple):
    name: str
    description: str
    device: str


def list_backends() -> list[Backend]:
    import torch  # here, so that a handle can be made without it

    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    gpus = range(torch.cuda.device_count())
    return [
        Backend("CPU", cpu, "cpu"),
        *(Backend("CUDA", torch.cuda.get_device_name(i), f"cuda:{i}") for i in gpus),
    ]


def backend_at(index: int) -> Backend:
    """Entry `index` of `list_backends`."""
    backends = list_backends()
    if not 0 <= index < len(backends):
        raise InvalidInputError(f"there is no backend {index}; the last is {len(backends) - 1}")
    return backends[index]


def refuse_qnn() -> NoReturn:
    raise UnsupportedError("this runtime has no QNN backend; it runs GGUF files")
