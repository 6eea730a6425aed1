"""Which of a processor's cores are worth computing on, as the operating system tells it."""

import ctypes
import os
import struct
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

# Arm's little cores have under half the capacity of the big ones, and its middle ones over 0.7.
_LITTLE = 0.6
_RELATION_PROCESSOR_CORE = 0


def performance_cores() -> int | None:
    """The physical cores other than efficiency cores; None if there are none of those."""
    with suppress(OSError, ValueError):
        if sys.platform == "linux":
            return linux_cores(Path("/sys/devices"), os.sched_getaffinity(0))
        if sys.platform == "darwin":
            return macos_cores(ctypes.CDLL(None))
        if sys.platform == "win32":
            return windows_cores(ctypes.WinDLL("kernel32"))
    return None


def _cpu_list(path: Path) -> set[int]:
    """A file such as `0-3,8`."""
    spans = (span.split("-") for span in path.read_text(encoding="ascii").split(","))
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def linux_cores(devices: Path, allowed: set[int]) -> int | None:
    """Among the `allowed` logical processors. `devices` is sysfs's folder of that name."""
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in allowed}
    if (intel := devices / "cpu_core/cpus").exists():
        fast = _cpu_list(intel) & allowed
    else:
        capacity = {cpu: int((at / "cpu_capacity").read_bytes()) for cpu, at in folders.items()}
        fast = {cpu for cpu in allowed if capacity[cpu] >= _LITTLE * max(capacity.values())}
    if not fast or fast == allowed:
        return None
    return len({min(_cpu_list(folders[cpu] / "topology/thread_siblings_list")) for cpu in fast})


def macos_cores(libc: ctypes.CDLL) -> int | None:
    def read(name: str) -> bytes:
        value, size = ctypes.create_string_buffer(64), ctypes.pointer(ctypes.c_size_t(64))
        libc.sysctlbyname(f"hw.{name}".encode(), value, size, None, ctypes.c_size_t(0))
        return value.raw  # zeros where the name is unknown

    def number(name: str) -> int:
        return int.from_bytes(read(name), "little")

    # By name: on an M5 Pro the slower kind is called "Performance".
    levels = [f"perflevel{level}" for level in range(number("nperflevels"))]
    fast = [level for level in levels if not read(f"{level}.name").startswith(b"Efficiency")]
    return None if fast == levels else sum(number(f"{level}.physicalcpu") for level in fast)


def windows_cores(kernel32: ctypes.CDLL) -> int | None:
    query, size = kernel32.GetLogicalProcessorInformationEx, ctypes.c_uint32()
    query(_RELATION_PROCESSOR_CORE, None, ctypes.pointer(size))
    records = ctypes.create_string_buffer(size.value)
    if not query(_RELATION_PROCESSOR_CORE, records, ctypes.pointer(size)):
        return None
    classes: Counter[int] = Counter()
    offset = 0
    while offset < size.value:  # a record for each core; a higher class is a faster one
        _, length, _, efficiency_class = struct.unpack_from("<IIBB", records, offset)
        classes[efficiency_class] += 1
        offset += length
    return classes.total() - classes[min(classes)] or None
