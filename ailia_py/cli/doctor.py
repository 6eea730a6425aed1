"""`ailia-py doctor`: versions, devices, and every kernel checked against its reference."""

import platform
import sys
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from .terminal import note, print_table, size

if TYPE_CHECKING:
    import torch

__all__ = ["command"]

_TRITON = "triton-windows" if sys.platform == "win32" else "triton"
_PACKAGES = ("ailia-py", "torch", _TRITON, "llvmlite", "gguf", "tokenizers", "llguidance")


def command(
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N. By default, the CPU and every GPU.")
    ] = None,
) -> None:
    """Show versions and devices, and check every kernel against plain PyTorch."""
    import torch

    from ailia_kernels import gpus
    from ailia_py.models.devices import CPU, pick_devices

    found = gpus.find()
    usable = [CPU, *(gpu.device for gpu in found if gpu.problem is None)]
    devices = usable if device is None else pick_devices(device)
    versions = [("Python", platform.python_version()), *map(_version, _PACKAGES)]
    runtime = ("ROCm", torch.version.hip) if torch.version.hip else ("CUDA", torch.version.cuda)
    print_table(["Package", "Version"], [*versions, (runtime[0], runtime[1] or "not built in")])
    rows = [(str(each), _describe(each)) for each in usable]
    rows += [(str(gpu.device), f"not used: {gpu.problem}") for gpu in found if gpu.problem]
    print_table(["Device", ""], rows)
    if sum(map(_check, devices)):
        raise Exit(1)


def _version(package: str) -> tuple[str, str]:
    try:
        return package, version(package)
    except PackageNotFoundError:
        return package, "not installed"


def _describe(device: "torch.device") -> str:
    import torch

    from ailia_kernels import targets
    from ailia_kernels.cpu import isa, openmp
    from ailia_py.engine.threads import default_threads

    if device.type == "cpu":
        threads = f"{default_threads()} threads on {openmp.pool().name}"
        return f"{platform.machine()}, {isa.selected().name} kernels, {threads}"
    gpu, arch = torch.cuda.get_device_properties(device), targets.of(device).arch
    family = f"sm_{arch}" if isinstance(arch, int) else arch
    return f"{gpu.name}, {family}, {size(gpu.total_memory)}"


def _check(device: "torch.device") -> int:
    """Print a row for each check, and return how many failed."""
    from ailia_kernels.selfcheck import checks

    note(f"Checking the kernels on {device}. The first time, each one is compiled.")
    rows = []
    for check in checks(device):
        try:
            error = check.error(device)
            found, verdict = f"{error:.1e}", "ok" if error < check.tolerance else "FAILED"
        except Exception as fault:  # a kernel that cannot be built or launched is a finding too
            found, verdict = "", f"FAILED: {type(fault).__name__}: {str(fault)[-300:]}"
        rows.append((check.operation, check.case, found, f"{check.tolerance:.0e}", verdict))
    print_table(["Operation", "Case", "Error", "Limit", str(device)], rows)
    failed = sum(row[-1] != "ok" for row in rows)
    print(f"{device}: {len(rows) - failed} of {len(rows)} checks passed")
    return failed
