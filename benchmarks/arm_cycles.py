"""Modelled cycles of our Arm matmul kernels and of llama.cpp's, from any Linux machine.

    python benchmarks/arm_cycles.py LLAMA_CPP_SOURCE [--mcpu neoverse-v2] [--outputs 16]

Each kernel multiplies a matrix of 1,024 inputs under qemu, and llvm-mca prices the instructions
that it executed. That is a model of one core's pipelines: it knows no cache, memory or thread, and
neither side's quantizing of activations is counted. Exits with 1 if ours with i8mm takes longer
than llama.cpp's best. Needs qemu-user, g++-aarch64-linux-gnu and llvm-19.
"""

import argparse
import os
import re
import subprocess
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory

import arm_llama_cpp
from arm_qemu import PROCESSORS, QEMU, Emulator, emulator
from gguf import GGMLQuantizationType as Type

from ailia_kernels import ops, reference
from ailia_kernels.selfcheck import ROUNDED, Operands

TYPES = (Type.Q4_K, Type.Q6_K, Type.Q4_0, Type.Q8_0)
INPUTS, ROWS = 1024, (1, 16)

_BRANCH = re.compile(r"(b|bl|br|blr|ret|cbn?z|tbn?z|b\.\w+)(\s|$)")
_TRACE_EACH = {"QEMU_SINGLESTEP": "1", "QEMU_ONE_INSN_PER_TB": "1"}  # before qemu 8.1, and since


def _output(*command: str | Path, input: str | None = None) -> str:
    return subprocess.check_output(command, input=input, text=True)


@cache
def _instructions(program: str) -> dict[int, str]:
    """By address. A branch is a `nop`, as if it were always predicted."""
    listing = _output("llvm-objdump-19", "-d", "--no-show-raw-insn", program)
    lines = re.findall(r"^ +([0-9a-f]+): +\t([^<\n]*)", listing, re.MULTILINE)
    return {int(at, 16): "nop" if _BRANCH.match(text) else text for at, text in lines}


def executed(command: Sequence[str], function: str) -> list[str]:
    """The instructions of a qemu `command`, from the entry of `function` back to `main`."""
    with NamedTemporaryFile("r") as log:
        logging = {"QEMU_LOG": "exec,nochain", "QEMU_LOG_FILENAME": log.name, **_TRACE_EACH}
        subprocess.run(command, env=os.environ | logging, check=True)
        trace = re.findall(r"\[\w+/(\w+)/\w+/\w+\] (\S*)", log.read())
    functions = [name for _, name in trace]
    start = functions.index(function)
    instructions = _instructions(command[3])
    return [instructions[int(at, 16)] for at, _ in trace[start : functions.index("main", start)]]


def cycles(instructions: Sequence[str], mcpu: str) -> int:
    options = "-mtriple=aarch64", f"-mcpu={mcpu}", "-iterations=1", "-all-views=0", "-summary-view"
    report = _output("llvm-mca-19", *options, input="\n".join(instructions))
    return int(re.findall(r"Total Cycles: +(\d+)", report)[0])


def ours(qemu: Emulator, instructions: str, type: Type, rows: int, outputs: int) -> list[str]:
    """What `ops.project` executes, once its result has proved right."""
    make = Operands()
    x, weight = make.floats(rows, INPUTS), make.matrix(type, outputs, INPUTS)
    with qemu.using(instructions):
        [product] = ops.project(x, [weight])
    [truth] = reference.project(x, [weight])
    if not (product - truth).norm() < ROUNDED * truth.norm():
        raise SystemExit(f"{instructions} got {type.name} wrong for {rows} rows")
    return executed(qemu.runs[-1].command, "kernel")


def theirs(program: Path, candidate: arm_llama_cpp.Candidate) -> list[str]:
    """What llama.cpp executes, from the entry of its own function."""
    return executed(
        [QEMU, "-cpu", PROCESSORS["arm-i8mm"], str(program), candidate.entry], candidate.name
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("source", type=Path, help="llama.cpp's top folder, which holds ggml/")
    parser.add_argument("--mcpu", default="neoverse-v2", help="a processor with i8mm, for llvm-mca")
    parser.add_argument("--outputs", type=int, default=16, help="of the matrix; a multiple of 16")
    parser.add_argument("--compiler", default="aarch64-linux-gnu-gcc", help="for llama.cpp")
    options = parser.parse_args()
    if not (options.source / "ggml").is_dir():
        parser.error(f"{options.source} has no folder ggml")
    cases = {
        (type, rows): list(arm_llama_cpp.candidates(type, rows, options.outputs, INPUTS))
        for type in TYPES
        for rows in ROWS
    }
    is_slower = False
    with TemporaryDirectory() as folder, emulator() as qemu:
        wanted = [candidate for candidates in cases.values() for candidate in candidates]
        program = arm_llama_cpp.build(
            options.source, wanted, Path(folder), options.compiler.split()
        )
        print(
            "| Type | Rows | `arm-i8mm` | llama.cpp | Ratio | `arm-sdot` | Without i8mm | Ratio |"
        )
        print("|---" * 8 + "|")
        for (type, rows), candidates in cases.items():
            peers = {each: cycles(theirs(program, each), options.mcpu) for each in candidates}
            cells = [type.name, str(rows)]
            for name, has_i8mm in (("arm-i8mm", True), ("arm-sdot", False)):
                own = cycles(ours(qemu, name, type, rows, options.outputs), options.mcpu)
                best = min(n for each, n in peers.items() if has_i8mm or not each.needs_i8mm)
                cells += [f"{own:,}", f"{best:,}", f"{own / best:.2f}"]
                is_slower |= has_i8mm and own > best
            print("|", " | ".join(cells), "|", flush=True)
    raise SystemExit(is_slower)


if __name__ == "__main__":
    main()
