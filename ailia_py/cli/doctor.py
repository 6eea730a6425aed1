"""`ailia-py doctor`: versions, devices, and every kernel checked against its reference."""

import platform
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from .terminal import note, print_table, size

if TYPE_CHECKING:
    import torch

__all__ = ["command"]

_PACKAGES = ("ailia-py", "torch", "triton", "llvmlite", "gguf", "tokenizers", "llguidance")


def command(
    device: Annotated[
        str | None, Option(help="cpu, cuda or cuda:N. By default, the CPU and every GPU.")
    ] = None,
) -> None:
    """Show versions and devices, and check every kernel against plain PyTorch."""
    import torch

    from ailia_py.models.weights import pick_device

    present = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    devices = [pick_device(name) for name in (present if device is None else [device])]
    versions = [("Python", platform.python_version()), *map(_version, _PACKAGES)]
    print_table(["Package", "Version"], [*versions, ("CUDA", torch.version.cuda or "not built in")])
    print_table(["Device", ""], [(name, _describe(torch.device(name))) for name in present])
    if sum(map(_check, devices)):
        raise Exit(1)


def _version(package: str) -> tuple[str, str]:
    try:
        return package, version(package)
    except PackageNotFoundError:
        return package, "not installed"


def _describe(device: "torch.device") -> str:
    import torch

    if device.type == "cpu":
        vectors = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()}, {vectors}, {torch.get_num_threads()} threads"
    gpu = torch.cuda.get_device_properties(device)
    return f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size(gpu.total_memory)}"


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
