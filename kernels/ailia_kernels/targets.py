"""What differs between GPUs. Kernels and their callers ask here, and test no card by name."""

from dataclasses import dataclass
from functools import cache

import torch

__all__ = ["Target", "of"]

_OLDEST = 75
_AMD_FAMILIES = ("gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")  # those with matrix cores
_SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}


@dataclass(frozen=True)
class Target:
    """What Triton compiles for. `arch` is NVIDIA's compute capability, as 89, or AMD's "gfx942"."""

    arch: int | str
    interpreted: bool = False  # by Triton, on CPU tensors

    @property
    def backend(self) -> str:
        return "cuda" if isinstance(self.arch, int) else "hip"

    @property
    def problem(self) -> str | None:
        """Why the kernels cannot run here, or None if they can."""
        if isinstance(self.arch, int):
            if self.arch >= _OLDEST:
                return None
            return f"its compute capability is {self.arch / 10}, below {_OLDEST / 10}"
        if self.arch.startswith(_AMD_FAMILIES):
            return None
        return f"it is a {self.arch}, and the kernels need CDNA 2, RDNA 3 or later"

    @property
    def warp_size(self) -> int:
        return 64 if str(self.arch).startswith("gfx9") else 32

    @property
    def shared_memory(self) -> int:
        """The bytes that one program may have."""
        return (_SHARED_KIB.get(self.arch, 99) if isinstance(self.arch, int) else 64) << 10

    @property
    def needs_small_tiles(self) -> bool:
        return self.shared_memory <= 64 << 10

    @property
    def has_ptx(self) -> bool:
        return self.backend == "cuda" and not self.interpreted

    @property
    def has_bfloat16(self) -> bool:
        """Where the tensor cores lack it, as on a T4, Triton does not use them at all."""
        return not isinstance(self.arch, int) or self.arch >= 80

    @property
    def has_tf32(self) -> bool:
        return isinstance(self.arch, int) and self.arch >= 80

    @property
    def multiplies_from_shared(self) -> bool:
        """Whether the tensor cores read shared memory themselves, which spares registers."""
        return isinstance(self.arch, int) and 90 <= self.arch < 120

    @property
    def doubles_operands(self) -> bool:
        """Whether both halves of a warp hold the matrix cores' operands, as on RDNA 3."""
        return str(self.arch).startswith("gfx11")

    @property
    def unpacks_ahead(self) -> bool:
        """Whether the compiler holds all the weights of a loop's step at once, as AMD's does."""
        return self.backend == "hip"

    @property
    def rations_registers(self) -> bool:
        """Whether the assembler spills a matmul's registers to fit in more programs."""
        return isinstance(self.arch, int) and self.arch >= 100

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start while the one before runs; see `cuda/overlap.py`."""
        return isinstance(self.arch, int) and self.arch >= 90 and not self.interpreted


@cache
def of(device: torch.device) -> Target:
    """The target of a GPU. For any other `device`, that of Triton's interpreter."""
    if device.type != "cuda":
        return Target(80, interpreted=True)
    if torch.version.hip:
        return Target(torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0])
    major, minor = torch.cuda.get_device_capability(device)
    return Target(10 * major + minor)
