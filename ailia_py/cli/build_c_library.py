"""`ailia-py build-c-library`."""

from pathlib import Path
from typing import Annotated

import typer

from .options import local_path

__all__ = ["command"]


def command(
    folder: Annotated[
        Path, typer.Argument(parser=local_path, metavar="DIR", help="Created if it is missing.")
    ],
) -> None:
    """Write the shared library and ailia_llm.h, for C, C++ and C# programs. Needs a C compiler.

    It is libailia_llm.so, libailia_llm.dylib or ailia_llm.dll. It runs this Python environment,
    so build it again if that moves.
    """
    from ailia_py.compat.capi.library import build_library

    print(*build_library(folder), sep="\n")
