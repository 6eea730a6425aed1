"""The machine's GPUs, and for each that cannot run the kernels, the cause and the cure."""

import ctypes
import os
import re
import shutil
import sys
import sysconfig
import warnings
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch

from . import targets

__all__ = ["Gpu", "find"]

_NO_CARD = (34, 100)  # what `cuInit` gives in the toolkit's stub, and with no visible device
_FIRST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA
_BUILDS = "pytorch.org/get-started lists the builds"


class Gpu(NamedTuple):
    device: torch.device
    problem: str | None = None  # one line: the cause, then the cure
    can_compute: bool = True  # with a problem, only slowly, through `reference.py`


@cache
def find() -> tuple[Gpu, ...]:
    """Every visible GPU, whether PyTorch can use it or not. It neither raises nor warns."""
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return tuple(map(_examine, range(torch.cuda.device_count())))
    count, problem = _ask_driver()
    if count and not problem:
        said = _first_line(complaints[0].message) if complaints else "it gives no reason"
        problem = f"PyTorch cannot start CUDA ({said}); check that nvidia-smi works"
    return tuple(Gpu(torch.device("cuda", index), problem, False) for index in range(count))


def _ask_driver() -> tuple[int, str | None]:
    """How many cards NVIDIA's driver has, and what it knows of why PyTorch has none."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0, None
    if (status := driver.cuInit(0)) in _NO_CARD:
        return 0, None
    version, count = ctypes.c_int(), ctypes.c_int(1)
    driver.cuDriverGetVersion(ctypes.byref(version))
    if not status:
        driver.cuDeviceGetCount(ctypes.byref(count))
    major, minor = divmod(version.value // 10, 100)
    if torch.version.cuda is None:
        cause = f"PyTorch {torch.__version__} was built without CUDA"
        return count.value, f"{cause}; install one for CUDA {major or 13} ({_BUILDS})"
    if 0 < major < (needed := int(torch.version.cuda.partition(".")[0])):
        cause = f"the NVIDIA driver is for CUDA {major}.{minor}, and PyTorch needs {needed}"
        cure = "update the driver"
        if needed in _FIRST_DRIVERS:
            cure += f" to {_FIRST_DRIVERS[needed]} or later"
        if major in _FIRST_DRIVERS:
            cure += f", or install a PyTorch for CUDA {major} ({_BUILDS})"
        return count.value, f"{cause}; {cure}"
    if status:
        cause = f"the NVIDIA driver does not start (CUDA error {status})"
        return 1, f"{cause}; reboot if it was just updated, and check that nvidia-smi works"
    return count.value, None


def _examine(index: int) -> Gpu:
    device = torch.device("cuda", index)
    try:
        problem = _card_problem(device)
    except Exception as error:  # PyTorch has several classes for a CUDA that does not start
        problem = f"CUDA does not start ({_first_line(error)}); check that nvidia-smi works"
    if problem is None and find_spec("triton") is None:
        cure = f"pip install {'triton-windows' if sys.platform == 'win32' else 'triton'}"
        return Gpu(device, f"Triton, which compiles the GPU's kernels, is not installed; {cure}")
    problem = problem or _compiler_problem() or _triton_problem()
    return Gpu(device, problem, problem is None)


def _card_problem(device: torch.device) -> str | None:
    target, name = targets.of(device), torch.cuda.get_device_name(device)
    if target.problem:
        return f"the {name} is too old: {target.problem}; a later card is needed"
    if isinstance(arch := target.arch, int):
        built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
        # Machine code runs within its major version, and PTX on any later card.
        if built and not any(
            int(number) <= arch and (kind == "compute" or int(number) // 10 == arch // 10)
            for kind, number in built
        ):
            cause = f"PyTorch {torch.__version__} has no code for the {name} (sm_{arch})"
            return f"{cause}; install one for another version of CUDA ({_BUILDS})"
    return None


def _compiler_problem() -> str | None:
    """Triton builds its launcher from C. Left to fail, the compiler would fill the terminal."""
    if sys.platform != "linux":  # other systems' builds bring their own
        return None
    if (named := os.environ.get("CC")) is not None:
        if not shutil.which(named):
            return f"Triton needs a C compiler, and CC is {named!r}, which is none; unset CC"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler, and there is none; install gcc (apt install gcc)"
    if not (Path(sysconfig.get_path("include")) / "Python.h").exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python's headers, and they are missing; apt install {package}"
    return None


def _triton_problem() -> str | None:
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # builds the launcher, or finds it in the cache
    except Exception as error:
        cure = "check the C compiler, and that Triton is the version that PyTorch asks for"
        return f"Triton does not start ({_first_line(error)}); {cure}"
    return None


def _first_line(said: object) -> str:
    return str(said).strip().partition("\n")[0][:200]
