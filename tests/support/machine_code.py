"""Reads compiled kernels, with the `cuobjdump` that comes with Triton."""

import re
import subprocess
import tempfile

import triton

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?\w+\s+)?([^;]*);")


def _dump(code, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, text=True, capture_output=True, check=True).stdout


def registers_and_spills(code):
    """A thread's registers, and the bytes that it keeps in memory for want of more."""
    if "amdgcn" in code:
        usage = dict(re.findall(r"\.(\w+):\s+(\d+)", code["amdgcn"]))
        return int(usage["vgpr_count"]), int(usage["private_segment_fixed_size"])
    usage = dict(re.findall(r"(\w+):(\d+)", _dump(code, "--dump-resource-usage")))
    return int(usage["REG"]), int(usage["STACK"]) + int(usage["LOCAL"])


def longest_loop(code):
    """The SASS instructions from the target of a branch back to that branch."""
    listing = [(int(at, 16), text) for at, text in _INSTRUCTION.findall(_dump(code, "--dump-sass"))]
    branches = [(re.match(r"BRA.* 0x(\w+)", text), at) for at, text in listing]
    loops = [(int(branch[1], 16), at) for branch, at in branches if branch]
    first, last = max(loops, key=lambda loop: loop[1] - loop[0])
    return [text for at, text in listing if first <= at <= last]
