"""Links the shared library for Apple silicon, from Linux, and examines it. Nothing is run.

    python tests/platforms/cross_build.py PYTHON_FOR_MACOS ZIG...

zig brings macOS's headers and the list of what libSystem exports, so a call that macOS lacks
fails here. The first argument is the prefix of a Python for macOS, for its `Python.h`.
"""

import re
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from ailia_py.compat.capi.library import build_library
from ailia_py.compat.capi.signatures import SIGNATURES
from ailia_py.compat.capi.toolchain import Toolchain, jni_include

MACH_O_64, ARM64, DYLIB = 0xFEEDFACF, 0x0100000C, 6


def listing(option, path):
    objdump = shutil.which("llvm-objdump") or "llvm-objdump-19"
    return subprocess.check_output([objdump, "--macho", option, path], text=True)


def main(python, *zig):
    compiler = [*zig, "cc", "-target", "aarch64-macos", "-Wall", "-Werror", "-Wno-missing-braces"]
    includes = [*Path(python).glob("include/python3*")]
    if jni := jni_include():
        includes.append(jni / "linux")  # its jni_md.h serves any 64-bit Unix
    toolchain = Toolchain("darwin", compiler, includes, Path(python, "lib/libpython.dylib"))
    with tempfile.TemporaryDirectory() as folder:
        library, _ = build_library(folder, toolchain)
        magic, processor, _, kind = struct.unpack("<4I", library.read_bytes()[:16])
        assert (library.name, magic, processor, kind) == (
            "libailia_llm.dylib",
            MACH_O_64,
            ARM64,
            DYLIB,
        )
        exported = re.findall(r"(?m)^0x\w+ +_([A-Za-z]\w+)", listing("--exports-trie", library))
        ours = sorted(name for name in exported if not name.startswith("Java_"))
        assert ours == sorted(each.name for each in SIGNATURES), ours
        assert len(exported) - len(ours) == (29 if jni else 0)

        host, source = Path(folder, "host"), Path(__file__).with_name("host.c")
        options = [f"-I{folder}", f"-L{folder}", "-lailia_llm", "-o", host]
        subprocess.run([*compiler, source, *options], check=True)
        needs = {
            path.name: re.findall(r"(?m)^\t(\S+)", listing("--dylibs-used", path))
            for path in (library, host)
        }
        expected = ["@rpath/libailia_llm.dylib", "/usr/lib/libSystem.B.dylib"]
        assert all(sorted(found) == sorted(expected) for found in needs.values()), needs
    print(f"{library.name} links, exports {len(exported)} functions, and needs only libSystem")


if __name__ == "__main__":
    main(*sys.argv[1:])
