"""Runs Arm kernels from a native Python: each is cross-compiled, and only it runs under qemu.

Needs `qemu-aarch64` and `aarch64-linux-gnu-gcc`. A launch's tasks run in turn, on one thread.
"""

import shutil
import subprocess
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import torch

from ailia_kernels.cpu import isa, launch
from ailia_kernels.cpu.compiler import Specialization, machine_code

GCC, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
MISSING = [tool for tool in (GCC, QEMU) if not shutil.which(tool)]

# For each instruction set, a processor that has no more than it needs.
PROCESSORS = {"portable": "cortex-a53", "arm-sdot": "neoverse-n1", "arm-i8mm": "max,pauth=off"}

# The file that it is given starts with the number of tasks and the kernel's arguments.
_ADDRESS, _HEADER_BYTES = 1 << 36, 4096
_MAIN = f"""
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
void kernel(long *arguments, long task, long tasks);
int main(int argc, char **argv) {{
    int file = open(argv[1], O_RDWR), flags = MAP_SHARED | MAP_FIXED;
    long size = lseek(file, 0, SEEK_END);
    long *words = mmap((void *) {_ADDRESS}, size, PROT_READ | PROT_WRITE, flags, file, 0);
    for (long task = 0; task < words[0]; task++) kernel(words + 1, task, words[0]);
}}
"""


class Run(NamedTuple):
    """A launch that has run, and the command that runs it again."""

    kernel: Specialization
    command: list[str]


class Emulator:
    """Builds and runs kernels in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.runs: list[Run] = []
        self._folder = folder
        self._kernels: list[Specialization] = []
        self._executable = cache(self._link)
        main = [GCC, "-O1", "-c", "-x", "c", "-", "-o", folder / "main.o"]
        subprocess.run(main, input=_MAIN, text=True, check=True)

    @contextmanager
    def using(self, name: str) -> Iterator[None]:
        """Meanwhile the CPU's operations run on the instruction set `name`."""
        with (
            patch.object(isa, "selected", lambda: isa.INSTRUCTION_SETS[name]),
            patch.object(launch, "entry_point", self._number),
            patch.object(launch, "Program", lambda launches: lambda: self._run(launches)),
        ):
            yield

    def _number(self, kernel: Specialization) -> int:
        if kernel not in self._kernels:
            self._kernels.append(kernel)
        return self._kernels.index(kernel)

    def _link(self, number: int) -> str:
        code, program = self._folder / f"{number}.o", self._folder / str(number)
        code.write_bytes(machine_code(self._kernels[number], "aarch64-linux-gnu"))
        subprocess.run([GCC, "-static", self._folder / "main.o", code, "-o", program], check=True)
        return str(program)

    def _run(self, launches: Sequence[launch.Launch]) -> None:
        for each in launches:
            kernel, words = self._kernels[each.code], array("q", [each.tasks, *each.words])
            image, places = bytearray(_HEADER_BYTES), {}
            for index, tensor in enumerate(each.tensors, 1):
                if isinstance(tensor, torch.Tensor):
                    storage = tensor.untyped_storage()
                    if storage.data_ptr() not in places:
                        memory = torch.empty(0, dtype=torch.uint8).set_(storage).numpy()
                        places[storage.data_ptr()] = len(image), memory
                        image += memory.tobytes() + bytes(-len(memory) % 64)
                    words[index] += _ADDRESS + places[storage.data_ptr()][0] - storage.data_ptr()
            image[: 8 * len(words)] = words.tobytes()
            path = self._folder / "memory"
            path.write_bytes(image)
            program = self._executable(each.code)
            command = [QEMU, "-cpu", PROCESSORS[kernel.isa], program, str(path)]
            subprocess.run(command, check=True)
            self.runs.append(Run(kernel, command))
            after = memoryview(path.read_bytes())
            for start, memory in places.values():
                memory[:] = after[start : start + len(memory)]


@contextmanager
def emulator() -> Iterator[Emulator]:
    """An `Emulator` in a temporary folder."""
    with TemporaryDirectory() as folder:
        yield Emulator(Path(folder))
