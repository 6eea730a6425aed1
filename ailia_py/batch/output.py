"""A job's output file, which is also its only record of what is done."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from ailia_py.errors import FileAccessError, InvalidInputError, StateError

from .answering import Result
from .lines import ID_PREFIX, Line, read_lines, texts_of

__all__ = ["Batch"]

_RESULT_START = f'{{"id": "{ID_PREFIX}'.encode()


class Batch:
    """The file `requests`, and the `output` that has its results from the model named `model`.

    A context manager. Entering it refuses, and leaves untouched, another job's output.
    """

    def __init__(self, requests: Path, output: Path, model: str) -> None:
        self._requests, self._output, self._model = requests, output, model
        self._open = {id for id, _, _ in texts_of(requests)}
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
            self._resume()
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def remaining(self) -> Iterator[Line]:
        """The lines that have no result yet."""
        return (line for line in read_lines(self._requests) if line.id in self._open)

    def write(self, result: Result) -> None:
        """Append `result` to the output at once, so that a killed job keeps it."""
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._count(result)

    def _count(self, result: Result) -> None:
        self._open.remove(result["id"])
        self.failed += result["error"] is not None

    def _resume(self) -> None:
        self._file.seek(0)
        data = b"\n"
        for number, data in enumerate(self._file, 1):
            if not data.strip():
                continue
            try:
                result = json.loads(data)
                is_ours = result["id"] in self._open
                model = self._model if result["error"] else result["response"]["body"]["model"]
            except (ValueError, LookupError, TypeError, RecursionError):
                if not data.endswith(b"\n") and _RESULT_START.startswith(
                    data[: len(_RESULT_START)]
                ):
                    self._file.truncate(self._file.tell() - len(data))  # cut off by a kill
                    return
                raise self._foreign(number, "is not a batch result") from None
            if not is_ours:
                raise self._foreign(number, f"answers no line of {self._requests}, or repeats one")
            if model != self._model:
                raise self._foreign(number, f"was answered by {model}, not by {self._model}")
            self._count(result)
        if not data.endswith(b"\n"):
            self._file.write(b"\n")

    def _foreign(self, number: int, cause: str) -> InvalidInputError:
        return InvalidInputError(
            f"cannot resume {self._output}: its line {number} {cause}. "
            "Name another output, or delete that line"
        )
