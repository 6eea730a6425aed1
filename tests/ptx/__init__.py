"""Executes Triton's compiled PTX on the CPU. docs/checks.md says what that shows, and what not.

    with ptx.card(89):  # `ops` now sends CPU tensors to the CUDA kernels, compiled for sm_89
        selfcheck.compare("project", (x, [weight]), torch.device("cpu"))

`parse` reads a kernel. `arithmetic`, `memory` and `collective` write each distinct instruction as a
C function, which `native` compiles and `machine` calls in the program's order. `launches` and
`graphs` stand in for Triton's launcher and for CUDA graphs. `doctor` runs the doctor's checks.
"""

from .launches import card
from .native import needs_compiler
from .parse import UnknownInstruction
from .program import Fault, Program

__all__ = ["Fault", "Program", "UnknownInstruction", "card", "needs_compiler"]
