"""The `ailia-py` program: its table of commands, and the one place that reports their errors.

A command is a typer function named `command` in its own module, and its docstring is its help.
It imports PyTorch inside that function, so that `--help` answers at once. It fails by raising an
`AiliaError`, or with a status of its choice by raising `typer.Exit`.
"""

import os
import signal
import sys
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperCommand

from .terminal import describe, is_closed_pipe, note, prepare_streams

__all__ = ["COMMANDS", "execute", "main"]

# A module may also define SETTINGS: more arguments for `typer.Typer.command`.
COMMANDS = {
    "run": "run",
    "serve": "serve",
    "batch": "batch",
    "list": "list_cached",
    "pull": "pull",
    "rm": "remove_cached",
    "inspect": "inspect",
    "doctor": "doctor",
    "convert": "convert",
    "train": "train",
    "imatrix": "imatrix",
    "merge-lora": "merge_lora",
    "eval": "evaluate",
    "exec": "exec_script",
    "build-c-library": "build_c_library",
    "conformance": "conformance",
}

_INTERRUPTED = 128 + signal.SIGINT
_PIPE_CLOSED = 141  # what a shell reports for SIGPIPE
# Whoever gives two files or patterns means both, while a second number overrides the first.
_MEANT_TO_ADD = {"FILE", "FILE|SHARE", "PATH", "PATTERNS"}


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not option.multiple and option.metavar in _MEANT_TO_ADD:
                name = max(option.opts, key=len)
                warnings.warn(f"only the last of {count} {name} options counts", stacklevel=1)
        return super().parse_args(ctx, args)


def main() -> NoReturn:
    if sys.argv[1:2] != ["exec"]:  # whose script has the streams that Python would give it
        prepare_streams()
    note_once = cache(note)
    warnings.showwarning = lambda message, *_, **__: note_once(f"ailia-py: {message}")
    sys.exit(execute(sys.argv[1:]))


def execute(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        status = _invoke(list(arguments) or ["--help"])
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        note("ailia-py: interrupted")
        return _INTERRUPTED
    except typer.TyperException as error:
        note(f"ailia-py: {' '.join(error.format_message().split())} (see --help)")
        return 2
    except Exception as error:
        if is_closed_pipe(error):
            # The reader has all it wants. Python flushes stdout once more as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _PIPE_CLOSED
        if (cause := describe(error)) is None:
            raise  # a fault of ours, for which the traceback is the useful report
        note(f"ailia-py: {cause}")
        return 1


def _invoke(arguments: list[str]) -> int:
    program = typer.main.get_command(_app(arguments[:1] if arguments[0] in COMMANDS else COMMANDS))
    try:
        with program.make_context("ailia-py", arguments) as context:
            program.invoke(context)
    except typer.Exit as ending:
        return ending.exit_code
    return 0


def _app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_program)
    for name in names:
        module = import_module(f"{__name__}.{COMMANDS[name]}")
        app.command(name, cls=_Command, **getattr(module, "SETTINGS", {}))(module.command)
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"ailia-py {version('ailia-py')}")
        raise typer.Exit


def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run GGUF language models, with images and audio, on PyTorch."""
