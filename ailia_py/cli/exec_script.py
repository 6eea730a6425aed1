"""`ailia-py exec`."""

import atexit
import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from ailia_py.compat.drop_in import install_drop_in
from ailia_py.errors import FileAccessError

__all__ = ["SETTINGS", "command"]

SETTINGS = {"context_settings": {"allow_interspersed_args": False}}  # options after it are its own

_FOR_CHILDREN = "import sys, ailia_py\ndel sys.modules[__name__]\nailia_py.install_drop_in()\n"


def command(
    script: Annotated[str, typer.Argument(metavar="SCRIPT.py")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")] = None,
) -> None:
    """Run a Python script with `import ailia_llm` served by ailia-py, and exit with its status."""
    if not Path(script).is_file():
        raise FileAccessError(f"cannot run '{script}': there is no such file")
    install_drop_in()
    _serve_child_processes()
    sys.argv = [script, *(arguments or ())]
    sys.path.insert(0, str(Path(script).resolve().parent))
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        # The script's failure is shown as Python would show it, without our frames.
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        raise typer.Exit(1) from None


def _serve_child_processes() -> None:
    """Python processes that the script starts, such as multiprocessing's, import it anew."""
    folder = tempfile.mkdtemp(prefix="ailia-py-exec-")

    @atexit.register
    def remove(owner: int = os.getpid()) -> None:
        if os.getpid() == owner:  # a forked child must not remove it
            shutil.rmtree(folder, ignore_errors=True)

    Path(folder, "ailia_llm.py").write_text(_FOR_CHILDREN)
    sys.path.insert(0, folder)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
