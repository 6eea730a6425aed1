"""The folder in which an unfinished run keeps what it needs to go on."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ailia_loaders.convert.writer import replacing
from ailia_py.errors import FileAccessError, InvalidInputError, StateError

__all__ = ["Workspace", "open_workspace"]

_LOCK, _RECORD = "lock", "run.json"
_FINDERS = ".DS_Store", "._"  # macOS leaves these in any folder
_FORMAT, _VERSION = "ailia-py training", 1


class Workspace:
    """Its record names the one checkpoint that is known to be whole, and the run that made it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.step = 0  # of that checkpoint
        self.finished = False
        self._run: dict[str, Any] = {}

    @property
    def checkpoint(self) -> Path:
        return self.folder / f"checkpoint-{self.step}"  # the Trainer's name for it

    def begin(self, run: Mapping[str, Any], restart: bool) -> None:
        """Go on from the checkpoint, if `run` describes the same data and settings."""
        self._run = json.loads(json.dumps(run))
        record = {} if restart else self._read()
        step, earlier = record.get("step", 0), record.get("run", {})
        if step and (changes := list(_changes(earlier, self._run))):
            raise StateError(
                f"{self.folder} holds {step:,} steps of another run: {'; '.join(changes)}. "
                "Undo that to resume it, or discard it with --restart"
            )
        self.commit(step)
        if step and not self.checkpoint.is_dir():
            raise StateError(f"{self.checkpoint} is missing; begin again with --restart")

    def commit(self, step: int) -> None:
        """The checkpoint of `step` is whole. Any other is older, or was cut short."""
        record = {"format": _FORMAT, "version": _VERSION, "step": step, "run": self._run}
        with replacing(self.folder / _RECORD, ()) as partial:
            partial.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
        self.step = step
        for each in self.folder.glob("checkpoint-*"):
            if not step or each != self.checkpoint:
                shutil.rmtree(each)

    def is_worth_keeping(self) -> bool:
        if self.finished:
            return False
        return any(self.folder.glob("checkpoint-*")) or any(self.folder.glob("media-*/*"))

    def clear(self) -> None:
        for pattern in ("checkpoint-*", "media-*", "*.partial", _RECORD):
            for each in self.folder.glob(pattern):
                if each.is_dir():
                    shutil.rmtree(each, ignore_errors=True)
                else:
                    each.unlink()

    def _read(self) -> dict[str, Any]:
        try:
            record = json.loads((self.folder / _RECORD).read_bytes())
        except FileNotFoundError:
            return {}
        except ValueError:
            record = None
        match record:
            case {"version": version, "step": int(), "run": dict()} if version == _VERSION:
                return record
        raise StateError(f"{self.folder / _RECORD} cannot be read; begin again with --restart")


def _changes(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> Iterator[str]:
    for key in now:
        if earlier.get(key) != now[key]:
            is_digest = key.startswith("the ")
            yield f"{key} changed" if is_digest else f"{key} was {earlier.get(key)}, not {now[key]}"


@contextmanager
def open_workspace(output: Path) -> Iterator[Workspace]:
    """Beside `output`, for one process. It is removed unless it holds unfinished work."""
    folder = output.with_name(f"{output.name}.training")
    try:
        if folder.exists() and not _is_ours(folder):
            raise InvalidInputError(f"{folder} is needed for checkpoints, and holds other files")
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / _LOCK)
        lock.acquire(blocking=False)
    except Timeout:
        raise StateError(f"another process is training {output}") from None
    except OSError as error:
        raise FileAccessError(f"cannot make {folder}: {error.strerror or error}") from error
    workspace = Workspace(folder)
    try:
        yield workspace
    finally:
        if is_done := not workspace.is_worth_keeping():
            workspace.clear()
        lock.release()
        if is_done:
            with suppress(OSError):  # someone has put a file of their own there
                (folder / _LOCK).unlink(missing_ok=True)
                folder.rmdir()


def _is_ours(folder: Path) -> bool:
    if (folder / _RECORD).is_file():
        return _FORMAT.encode() in (folder / _RECORD).read_bytes()
    names = (each.name for each in folder.iterdir() if not each.name.startswith(_FINDERS))
    return all(name == _LOCK or name.endswith(".partial") for name in names)
