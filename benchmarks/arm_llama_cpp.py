"""Builds llama.cpp's Arm matmul kernels from its source, for `arm_cycles.py`."""

import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type

# The interleavings that it has for `sdot` and for i8mm, and the type of the activations.
_REPACKED = {
    Type.Q4_0: ("4x4", "4x8", "q8_0"),
    Type.Q8_0: ("4x4", "4x8", "q8_0"),
    Type.Q4_K: ("8x4", "8x8", "q8_K"),
    Type.Q6_K: ("8x4", "8x8", "q8_K"),
}
_FLAGS = "-O3 -DNDEBUG -D_GNU_SOURCE -march=armv8.6-a+dotprod+i8mm -ffunction-sections"

# No kernel branches on its data, so that may be zeros.
_HEAD = """
#include <string.h>
static char weights[1 << 20] __attribute__((aligned(64))), x[1 << 20] __attribute__((aligned(64)));
static float out[1 << 12];
typedef void Repacked(int, float *, size_t, const void *, const void *, int, int);
typedef void VecDot(int, float *, size_t, const void *, size_t, const void *, size_t, int);
"""


class Candidate(NamedTuple):
    """One of llama.cpp's ways to a product, which the program's function `entry` takes."""

    type: Type
    rows: int
    name: str
    needs_i8mm: bool
    code: str

    @property
    def entry(self) -> str:
        return f"{self.name}_for_{self.rows}"


def candidates(type: Type, rows: int, outputs: int, inputs: int) -> Iterator[Candidate]:
    """Its kernels for repacked weights, and those for weights as the file has them."""
    *layouts, x_type = _REPACKED[type]
    weight_type = "q" + type.name[1:]
    for layout in layouts:
        name = f"ggml_{'gemv' if rows == 1 else 'gemm'}_{weight_type}_{layout}_{x_type}"
        call = f"{name}({inputs}, out, {outputs}, weights, x, {rows}, {outputs});"
        needs_i8mm = rows > 1 and layout.endswith("8")
        yield Candidate(type, rows, name, needs_i8mm, f"Repacked {name}; {call}")
    name = f"ggml_vec_dot_{weight_type}_{x_type}"
    sizes = GGML_QUANT_SIZES[type], GGML_QUANT_SIZES[Type[x_type.upper()]]
    w, x = (inputs // block_size * block_bytes for block_size, block_bytes in sizes)
    n = min(rows, 2)  # with i8mm, it takes two rows of each at once
    operands = f"weights + o * {w}, {w}, x + r * {x}, {x}"
    call = f"{name}({inputs}, out + r * {outputs} + o, {outputs}, {operands}, {n});"
    loops = f"for (int r = 0; r < {rows}; r += {n}) for (int o = 0; o < {outputs}; o += {n})"
    yield Candidate(type, rows, name, n > 1, f"VecDot {name}; {loops} {call}")


def build(source: Path, wanted: Sequence[Candidate], folder: Path, compiler: Sequence[str]) -> Path:
    """A program that runs the candidate whose `entry` is its argument.

    `source` is llama.cpp's top folder, and `compiler` a command that compiles C and C++ for Arm.
    """
    ggml = source / "ggml"
    cpu = ggml / "src" / "ggml-cpu"
    functions = [f"__attribute__((noinline)) void {c.entry}(void) {{ {c.code} }}" for c in wanted]
    calls = [f'if (!strcmp(argv[1], "{c.entry}")) {c.entry}();' for c in wanted]
    main = ["int main(int argc, char **argv) {", *calls, "}"]
    (folder / "llama.c").write_text("\n".join([_HEAD, *functions, *main]), encoding="utf-8")
    sources = folder / "llama.c", cpu / "arch/arm/repack.cpp", cpu / "arch/arm/quants.c"
    includes = [f"-I{path}" for path in (ggml / "include", ggml / "src", cpu)]
    program = folder / "llama"
    linking = "-static", "-Wl,--gc-sections", "-lm", "-o", program
    subprocess.run([*compiler, *_FLAGS.split(), *includes, *sources, *linking], check=True)
    return program
