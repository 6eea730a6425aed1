"""A job's output file, which is also its only record of what is done."""

import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import zip_longest
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from ailia_loaders.convert.writer import replacing
from ailia_py.errors import FileAccessError, InvalidInputError, StateError
from ailia_py.models.fingerprint import may_continue

from .answering import Result
from .lines import ID_PREFIX, Line, read_lines, texts_of

__all__ = ["Batch"]

_RESULT_START = f'{{"id": "{ID_PREFIX}'.encode()
_FINGERPRINT = "system_fingerprint"  # OpenAI's field for what stood behind a model's name


class Batch:
    """The file `requests`, and the `output` that has its results from the model named `model`.

    A context manager. Entering it refuses, and leaves untouched, another job's output. Leaving it
    raises `StateError` if something else has changed either file meanwhile.

    `identify` returns a fingerprint of the model, which answers then carry, and by which they are
    known in place of the name. `retry_failed` removes the output's failures on entering.
    """

    def __init__(
        self,
        requests: Path,
        output: Path,
        model: str,
        identify: Callable[[], str] | None = None,
        retry_failed: bool = False,
    ) -> None:
        self._requests, self._output, self._model = requests, output, model
        self._identify, self._retry_failed = identify, retry_failed
        self._ids = [id for id, _, _ in texts_of(requests)]
        self._open, self._input_changed = set(self._ids), False
        self.total, self.failed = len(self._open), 0
        if not self.total:
            raise InvalidInputError(f"{requests} has no requests")

    @property
    def done(self) -> int:
        return self.total - len(self._open)

    def __enter__(self) -> Self:
        output = self._output
        if output.exists() and not output.is_file():
            raise FileAccessError(f"{output} is not a regular file, so no job could resume from it")
        with ExitStack() as stack:
            try:
                self._file = stack.enter_context(output.open("a+b"))
                stack.enter_context(FileLock(f"{output.resolve()}.lock", blocking=False))
            except Timeout:
                raise StateError(f"another job is writing {output}") from None
            except OSError as error:
                raise FileAccessError(f"cannot write {output}: {error.strerror}") from error
            self._fingerprint = self._identify() if self._identify else None
            if failures := self._resume():
                self._remove(failures)
                self._file = stack.enter_context(output.open("a+b"))
            self._size = self._file.seek(0, os.SEEK_END)
            self._held = stack.pop_all()
        return self

    def __exit__(self, error_class: object = None, *_: object) -> None:
        with self._held:
            if error_class is None:
                self._check_output()
                self._check_input()

    def remaining(self) -> Iterator[Line]:
        """The lines that have no result yet. They end early where the input has changed."""
        for id, line in zip_longest(self._ids, read_lines(self._requests)):
            if line is None or line.id != id:
                self._input_changed = True  # raised later, so that running replies are kept
                return
            if id in self._open:
                yield line

    def write(self, result: Result) -> None:
        """Append `result` to the output at once, so that a killed job keeps it."""
        if self._fingerprint and not result["error"]:
            result["response"]["body"][_FINGERPRINT] = self._fingerprint
        self._check_output()
        self._size += self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._count(result)

    def _count(self, result: Result) -> None:
        self._open.remove(result["id"])
        self.failed += result["error"] is not None

    def _check_input(self) -> None:
        """Reads it once more: it may have changed behind the reader, or been replaced."""
        if self._input_changed or (
            self._requests.exists() and self._ids != [id for id, _, _ in texts_of(self._requests)]
        ):
            raise StateError(
                f"{self._requests} changed during the job; {self._output} has results for "
                f"{self.done:,} of the {self.total:,} lines that it had. "
                "With those lines in it, the job can be resumed"
            )

    def _check_output(self) -> None:
        ours = os.fstat(self._file.fileno())
        is_in_place = self._output.exists() and os.path.samestat(ours, self._output.stat())
        if not is_in_place or ours.st_size != self._size:
            raise StateError(
                f"{self._output} was moved or changed during the job. Run the job again to resume"
            )

    def _resume(self) -> set[int]:
        """Count the results that are kept, and return the line numbers of those to be run again."""
        self._file.seek(0)
        data = b"\n"
        failures: set[int] = set()
        for number, data in enumerate(self._file, 1):
            if not data.strip():
                continue
            try:
                result = json.loads(data)
                is_ours = result["id"] in self._open
                other_model = None if result["error"] else self._other_model(result)
            except (ValueError, LookupError, TypeError, RecursionError):
                if not data.endswith(b"\n") and _RESULT_START.startswith(
                    data[: len(_RESULT_START)]
                ):
                    self._file.truncate(self._file.tell() - len(data))  # cut off by a kill
                    return failures
                raise self._foreign(number, "is not a batch result") from None
            if self._retry_failed and result["error"] and str(result["id"]).startswith(ID_PREFIX):
                failures.add(number)  # even if its request has been corrected, and so has a new id
                continue
            if not is_ours:
                advice = " (--retry-failed would remove it)" if result["error"] else ""
                cause = f"answers no line of {self._requests}, or repeats one{advice}"
                raise self._foreign(number, cause)
            if other_model:
                raise self._foreign(number, f"was answered by {other_model}")
            self._count(result)
        if not data.endswith(b"\n"):
            self._file.write(b"\n")
        return failures

    def _other_model(self, result: Result) -> str | None:
        """Which model gave the answer, if not ours. Without a fingerprint, its name must do."""
        body = result["response"]["body"]
        name, fingerprint = body["model"], body.get(_FINGERPRINT)
        if not (fingerprint and self._fingerprint):
            return None if name == self._model else f"{name}, not by {self._model}"
        if may_continue(fingerprint, self._fingerprint):
            return None
        return f"{name}, with other weights, metadata, adapter, chat template or projector"

    def _remove(self, numbers: set[int]) -> None:
        """The output is replaced whole, so a kill loses no answer."""
        output = self._output.resolve()
        self._file.close()  # Windows cannot replace an open file
        with replacing(output, ()) as partial, output.open("rb") as old, partial.open("wb") as new:
            shutil.copymode(output, partial)
            new.writelines(data for number, data in enumerate(old, 1) if number not in numbers)
            new.flush()
            os.fsync(new.fileno())

    def _foreign(self, number: int, cause: str) -> InvalidInputError:
        return InvalidInputError(
            f"cannot resume {self._output}: its line {number} {cause}. "
            "Name another output, or delete that line"
        )
