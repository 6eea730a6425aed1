"""The model that is calibrated, as a GGUF, and the room for what a calibration writes meanwhile."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ailia_loaders.convert import check_model, convert
from ailia_loaders.convert.checkpoint import Checkpoint
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.hub.model_folder import MissingFileError
from ailia_loaders.hub.sources import names_gguf, resolve_checkpoint, resolve_model
from ailia_loaders.termination import unwinding_on_termination
from ailia_py.errors import FileAccessError, InvalidInputError
from ailia_py.models import check_loadable

__all__ = ["Original", "find_original", "scratch_folder"]


class Original(NamedTuple):
    """Either a GGUF or a safetensors checkpoint."""

    held: GGUFFile | Checkpoint

    @property
    def is_checkpoint(self) -> bool:
        return isinstance(self.held, Checkpoint)

    def files(self) -> list[Path]:
        return self.held.files() if isinstance(self.held, Checkpoint) else self.held.paths

    def open(self, scratch: Path) -> GGUFFile:
        """The GGUF. A checkpoint becomes one in `scratch`, with the floats that it has."""
        if isinstance(self.held, GGUFFile):
            return self.held
        path = scratch / "original.gguf"
        convert(self.held.folder, path, self.held.float_type())
        return GGUFFile(path)


def find_original(source: str | os.PathLike[str]) -> Original:
    """Unlike `load_model`, this does not quantize a checkpoint."""
    if not names_gguf(source):
        with suppress(InvalidInputError, MissingFileError):  # a GGUF file, or a folder of them
            return Original(Checkpoint(resolve_checkpoint(source, check_model)))
    check_loadable(file := GGUFFile(resolve_model(source, check_loadable)))
    return Original(file)


@contextmanager
def scratch_folder(parent: Path | None) -> Iterator[Path]:
    """A hidden folder in `parent`, or among the system's temporary ones, for as long as `with`."""
    try:
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        with (
            unwinding_on_termination(),
            TemporaryDirectory(".partial", ".", parent, ignore_cleanup_errors=True) as folder,
        ):
            yield Path(folder)
    except FileAccessError:
        raise
    except OSError as error:
        place = parent or "the temporary folder"
        raise FileAccessError(f"cannot write in {place}: {error.strerror or error}") from error
