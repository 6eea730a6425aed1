"""`ailia-py conformance`."""

from collections import Counter
from typing import Annotated

import typer

from ailia_py.errors import FileAccessError, InvalidInputError

from .options import SOURCE_HELP, local_path
from .terminal import print_table, printable

__all__ = ["command"]

_VERDICTS = "passed", "failed", "skipped"


def command(
    library: Annotated[str, typer.Argument(metavar="LIBRARY", help="Any ailia LLM library.")],
    model: Annotated[str, typer.Option("--model", "-m", metavar="SOURCE", help=SOURCE_HELP)],
    mmproj: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="A projector, for the checks of media.")
    ] = None,
    mtp: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="An assistant, for those of speculation.")
    ] = None,
    choices: Annotated[
        bool,
        typer.Option(
            "--choices", help="Also require what ailia-py does where the vendor is silent."
        ),
    ] = False,
    only: Annotated[
        list[str] | None,
        typer.Option("--only", "-k", metavar="TEXT", help="Only checks with this in their name."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=86_400, help="Seconds that one check may take.")
    ] = 600,
) -> None:
    """Check a library against the ailia API, and exit with status 1 if a check fails."""
    from ailia_loaders.hub.sources import resolve_assistant, resolve_model, resolve_projector
    from ailia_py.testing.conformance import CHECKS
    from ailia_py.testing.conformance.checks import Kind
    from ailia_py.testing.conformance.fixtures import Model
    from ailia_py.testing.conformance.runner import run_checks

    if not (path := local_path(library)).is_file():
        raise FileAccessError(f"'{path}' is not a file; `ailia-py build-c-library DIR` makes ours")
    offered = [each for each in CHECKS.values() if choices or each.kind is not Kind.CHOICE]
    for text in only or ():
        if not any(text in each.name for each in offered):
            hint = "" if choices else "; some run only with --choices"
            raise InvalidInputError(f"no check has {text!r} in its name{hint}")
    checks = [each for each in offered if any(text in each.name for text in only or [""])]
    files = Model.read(
        resolve_model(model),
        resolve_projector(mmproj) if mmproj else None,
        resolve_assistant(mtp) if mtp else None,
    )
    counts: dict[Kind, Counter[str]] = {each.kind: Counter() for each in checks}
    for check, (verdict, detail) in run_checks(path, files, checks, timeout):
        counts[check.kind][verdict] += 1
        shown = verdict.upper() if verdict == "failed" else verdict
        lines = [f"{shown:8}{check.kind:11}{check.name}", *detail.splitlines()]
        print(*map(printable, lines), sep="\n" + " " * 21, flush=True)
    print()
    rows = [[kind, *(str(count[each]) for each in _VERDICTS)] for kind, count in counts.items()]
    print_table(["Checks", *map(str.title, _VERDICTS)], rows, right=3)
    if any(count["failed"] for count in counts.values()):
        raise typer.Exit(1)
