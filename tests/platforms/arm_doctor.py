"""`ailia-py doctor` on small operands, for an emulated Arm Python.

    python tests/platforms/arm_doctor.py               run it
    python tests/platforms/arm_doctor.py TRIPLE ISA    natively, fill the cache with its kernels

Under qemu, both the full sizes and compiling every kernel would take most of an hour.
"""

import sys
from unittest.mock import patch

import torch
from llvmlite import binding

from ailia_kernels import selfcheck
from ailia_kernels.cpu import compiler, isa, launch
from ailia_py.cli import execute


def cross_compile(triple, name):
    """Goes through the checks, with launches that are compiled and never run."""
    with (
        patch.object(binding, "get_process_triple", lambda: triple),
        patch.object(isa, "selected", lambda: isa.INSTRUCTION_SETS[name]),
        patch.object(launch, "entry_point", lambda each: len(compiler._cached_machine_code(each))),
        patch.object(launch.Program, "__call__", lambda program: None),
    ):
        for check in selfcheck.checks(torch.device("cpu")):
            check.error(torch.device("cpu"))


if __name__ == "__main__":
    selfcheck._WIDTH, selfcheck._MLP, selfcheck._VOCABULARY = 512, 512, 4096
    selfcheck._TOKENS, selfcheck._LENGTHS = (1, 4, 12), (100, 30)
    if sys.argv[1:]:
        cross_compile(*sys.argv[1:])
    else:
        sys.exit(execute(["doctor"]))
