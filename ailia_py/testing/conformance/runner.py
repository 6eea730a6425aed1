"""Runs checks in another process, so that a library's crash or hang fails just one of them."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Literal, NamedTuple

import psutil

from ailia_py.errors import FileAccessError
from ailia_py.testing.conformance import CHECKS
from ailia_py.testing.conformance.checks import Check, Mismatch, Skip
from ailia_py.testing.conformance.client import open_library
from ailia_py.testing.conformance.fixtures import Fixtures, Model

__all__ = ["Outcome", "run_checks"]


class Outcome(NamedTuple):
    verdict: Literal["passed", "failed", "skipped"]
    detail: str = ""


def run_checks(
    library: Path, model: Model, checks: Iterable[Check], seconds: float
) -> Iterator[tuple[Check, Outcome]]:
    """Each of `checks` and its outcome. One that takes more than `seconds` fails."""
    with TemporaryDirectory(prefix="ailia-conformance-") as folder:
        worker = None
        try:
            for check in checks:
                if worker is None or not worker.process.is_alive():
                    worker = _Worker(library.absolute(), model, Path(folder))
                    worker.wait_for_library(max(seconds, 60))
                worker.pipe.send(check.name)
                yield check, worker.outcome(seconds)
        finally:
            if worker is not None:
                worker.stop()


class _Worker:
    def __init__(self, library: Path, model: Model, folder: Path) -> None:
        context = multiprocessing.get_context("spawn")
        self.library, self.log = library, folder / "output"
        self.pipe, far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(far_end, library, model, self.log))
        self.process.start()
        far_end.close()

    def wait_for_library(self, seconds: float) -> None:
        if (loading := self.outcome(seconds)).verdict != "passed":
            raise FileAccessError(f"cannot load '{self.library}': {loading.detail}")

    def outcome(self, seconds: float) -> Outcome:
        if not self.pipe.poll(seconds):
            self.stop()
            return Outcome("failed", f"no answer within {seconds:g} s")
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            self.process.join()
        status = self.process.exitcode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        said = self.log.read_text("utf-8", "replace").splitlines()[-3:] if self.log.exists() else []
        return Outcome("failed", "\n".join([f"the process ended: {cause}", *said]))

    def stop(self) -> None:
        if self.process.is_alive():
            with suppress(psutil.NoSuchProcess):
                for host in psutil.Process(self.process.pid).children():  # a check's own
                    host.kill()
        self.process.kill()
        self.process.join()


def _serve(pipe: Connection, path: Path, model: Model, log: Path) -> None:
    with log.open("wb") as file:  # llama.cpp is talkative
        for stream in 1, 2:
            os.dup2(file.fileno(), stream)
    try:
        library = open_library(path)
        library.ailiaLLMCreate  # noqa: B018
    except (OSError, AttributeError) as error:
        pipe.send(Outcome("failed", str(error).removeprefix(f"{path}: ")))
        return
    pipe.send(Outcome("passed"))
    while True:
        check = CHECKS[pipe.recv()]
        pipe.send(_outcome(check, Fixtures(library, model, Path(mkdtemp(dir=log.parent)))))


def _outcome(check: Check, fixtures: Fixtures) -> Outcome:
    try:
        fixtures.run(check)
    except Skip as reason:
        return Outcome("skipped", str(reason))
    except Exception as error:
        cause = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if each.filename == check.function.__code__.co_filename]
        at = (own or frames)[-1]
        return Outcome("failed", f"{cause}\n{Path(at.filename).name}:{at.lineno}: {at.line}")
    return Outcome("passed")
