"""From what a user names as a model to a GGUF file on disk. docs/sources.md has the rules."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from ailia_kernels.cache_folder import cache_folder
from ailia_loaders.errors import AiliaError, FileAccessError, InvalidInputError
from ailia_loaders.hub.model_folder import DEFAULT_TYPE, MissingFileError, ModelFolder

__all__ = ["Source", "find_projector", "resolve_checkpoint", "resolve_model", "resolve_projector"]

Source = str | os.PathLike[str]
Result = TypeVar("Result")

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (".gguf", ".safetensors", ".qnn", ".bin")


def resolve_model(source: Source) -> Path:
    """The model's GGUF file, downloaded or converted first if need be.

    `source` is a GGUF file, or a folder or "owner/repo" with an optional ":TYPE" or ":file.gguf".
    """
    return _resolve(source, _model_in, of_file=lambda path: path)


def resolve_projector(source: Source) -> Path:
    """The projector's GGUF file: `source` itself if it is a file, else the one that it holds."""
    path = _resolve(source, _projector_in, of_file=lambda path: path)
    if path is None:
        raise FileAccessError(f"{source} has no projector (mmproj)")
    return path


def find_projector(source: Source) -> Path | None:
    """The projector in the repository or folder `source`, if any. A single file brings none."""
    return _resolve(source, _projector_in, of_file=lambda path: None)


def resolve_checkpoint(source: Source) -> Path:
    """The safetensors folder of `source`, a folder or a repository, downloaded if need be."""

    def refuse(path: Path) -> Path:
        raise InvalidInputError(f"{path} is a file; give a safetensors folder or repository")

    return _resolve(source, lambda folder, type: folder.checkpoint(), of_file=refuse)


def _resolve(
    source: Source,
    of_folder: Callable[[ModelFolder, str | None], Result],
    of_file: Callable[[Path], Result],
) -> Result:
    location, type = _parse(source)
    try:
        if isinstance(location, Path):
            return (
                of_folder(_local_folder(location), type) if location.is_dir() else of_file(location)
            )

        from ailia_loaders.hub import revisions

        for age, folder in enumerate(revisions.known_revisions(location)):
            with suppress(MissingFileError):
                result = of_folder(folder, type)
                if result is not None or age == 0:  # only the newest can say "there is none"
                    return result
        return of_folder(revisions.latest_revision(location), type)
    except AiliaError:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot prepare {source}: {error}") from error


def _parse(source: Source) -> tuple[Path | str, str | None]:
    """A path that exists or a repository's name, and the type after the colon."""
    if not isinstance(source, str | os.PathLike) or not source:
        raise InvalidInputError(f"a model source is a path or owner/repository, not {source!r}")
    text = os.fspath(source)
    # os.path, unlike pathlib, raises nothing on an unknown ~user or an overlong name.
    expand, exists = os.path.expanduser, os.path.exists
    if exists(expand(text)):
        return Path(expand(text)), None

    name, _, type = text.rpartition(":") if ":" in text else (text, "", "")
    if exists(expand(name)):
        if not Path(expand(name)).is_dir():
            raise InvalidInputError(f"{name} is a file, so its type is fixed: drop ':{type}'")
        return Path(expand(name)), type or None
    is_file_name = not type and name.lower().endswith(_FILE_SUFFIXES)
    if isinstance(source, str) and _REPOSITORY.fullmatch(name) and not is_file_name:
        return name, type or None
    if text.startswith(("http://", "https://")):
        raise FileAccessError(f"{text} is a URL; name a hub model as owner/repository:TYPE")
    raise FileAccessError(f"no such file or folder: {text}")


def _local_folder(path: Path) -> ModelFolder:
    files = {file.name: file.stat() for file in sorted(path.iterdir()) if file.is_file()}
    # A GGUF file written beside the checkpoint does not change the checkpoint.
    state = [(n, s.st_size, s.st_mtime_ns) for n, s in files.items() if not n.endswith(".gguf")]
    revision = hashlib.sha256(ascii((str(path.resolve()), state)).encode()).hexdigest()
    return ModelFolder(str(path), path, list(files), revision)


def _model_in(folder: ModelFolder, type: str | None) -> Path:
    if name := folder.gguf_model(type):
        return folder.fetch_gguf(name)
    type = (type or DEFAULT_TYPE).upper()
    output = _conversions(folder) / f"model-{type}.gguf"
    if not output.is_file():
        from ailia_loaders import convert

        convert.check_type(type)  # refuses a wrong type before gigabytes are downloaded
        checkpoint = folder.checkpoint()
        _write_once(output, lambda path: convert.convert(checkpoint, path, type))
    return output


def _projector_in(folder: ModelFolder, type: str | None) -> Path | None:
    if name := folder.gguf_projector():
        return folder.fetch_gguf(name)
    if not folder.has_checkpoint or folder.gguf_model(type):
        return None
    output = _conversions(folder) / "mmproj.gguf"
    if not output.is_file():
        from ailia_loaders import convert

        folder.fetch(["config.json"])
        if not convert.has_projector(folder.path):
            return None
        checkpoint = folder.checkpoint()
        _write_once(output, lambda path: convert.convert_projector(checkpoint, path))
    return output


def _conversions(folder: ModelFolder) -> Path:
    label = Path(folder.name).name[:40]
    return cache_folder() / "converted" / f"{label}-{folder.revision[:16]}"


def _write_once(output: Path, write: Callable[[Path], None]) -> None:
    """`output` appears whole or not at all, and of several processes only one writes it."""
    from filelock import FileLock, Timeout

    output.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(output.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print(f"Waiting for another process to write {output}", file=sys.stderr, flush=True)
        lock.acquire()
    scratch = output.with_suffix(".partial")  # a fixed name, so what a killed run left is removed
    try:
        if not output.is_file():
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            write(scratch / output.name)
            (scratch / output.name).replace(output)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()
