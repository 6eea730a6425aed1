"""From what a user names as a model to a GGUF file on disk. docs/sources.md has the rules."""

import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ailia_kernels.cache_folder import cache_folder
from ailia_loaders.errors import AiliaError, FileAccessError, InvalidInputError
from ailia_loaders.hub.address import Address, parse_address
from ailia_loaders.hub.model_folder import (
    DEFAULT_TYPE,
    NAMED_TEMPLATES,
    HeaderCheck,
    MissingFileError,
    ModelFolder,
)

__all__ = [
    "Source",
    "conversions_folder",
    "find_projector",
    "names_gguf",
    "pull",
    "resolve_assistant",
    "resolve_checkpoint",
    "resolve_model",
    "resolve_projector",
]

Source = str | os.PathLike[str]
Result = TypeVar("Result")


def resolve_model(source: Source, check: HeaderCheck | None = None) -> Path:
    """The model's GGUF file, downloaded or converted first if need be.

    `source` is a GGUF file, a folder, "owner/repo" with an optional "@revision", or a link to the
    hub; all but a file may end in ":TYPE" or ":file.gguf". `check` is given a GGUF on the hub
    before its weights are downloaded, and may refuse it.
    """
    return _resolve_gguf(source, partial(_model_in, check), of_file=lambda path: path)


def resolve_assistant(source: Source) -> Path:
    """The MTP assistant's GGUF file: `source` if it is a file, else the one that it holds."""
    return _resolve(
        source,
        lambda folder, type: folder.fetch_gguf(folder.gguf_assistant(type)),
        of_file=lambda path: path,
    )


def resolve_projector(source: Source, check: HeaderCheck | None = None) -> Path:
    """The projector's GGUF file: `source` itself if it is a file, else the one that it holds.

    `check` is as for `resolve_model`.
    """
    path = _resolve_gguf(source, partial(_projector_in, check), of_file=lambda path: path)
    if path is None:
        raise FileAccessError(f"{source} has no projector (mmproj)")
    return path


def find_projector(source: Source, check: HeaderCheck | None = None) -> Path | None:
    """The projector in the repository or folder `source`, if any. A single file brings none.

    `check` is as for `resolve_model`.
    """
    return _resolve_gguf(source, partial(_projector_in, check), of_file=lambda path: None)


def resolve_checkpoint(source: Source, check: Callable[[Path], None] | None = None) -> Path:
    """The safetensors folder of `source`, a folder or a repository, downloaded if need be.

    `check` is given the folder before any weight is downloaded, and may refuse it.
    """

    def refuse(path: Path) -> Path:
        raise InvalidInputError(f"{path} is a file; give a safetensors folder or repository")

    return _resolve(source, lambda folder, type: folder.checkpoint(check), of_file=refuse)


def pull(
    source: Source, check: HeaderCheck | None = None, check_projector: HeaderCheck | None = None
) -> Iterator[Path]:
    """The model's file and then any projector's, from the revision that the hub has now.

    `check` and `check_projector` are as for `resolve_model`.
    """
    location, type = _parse(source)
    with _preparing(source):
        if isinstance(location, Address):
            from ailia_loaders.hub.revisions import latest_revision

            folder = latest_revision(location.repository, location.revision)
            if folder.note:
                raise FileAccessError(f"{source} cannot be brought up to date{folder.note}")
            folder = replace(folder, inner_path=location.inner_path)
        elif location.is_dir():
            folder = _local_folder(location)
        else:
            raise InvalidInputError(f"{location} is a file on this machine, and needs no pulling")
        yield _model_in(check, [], folder, type)
        if projector := _projector_in(check_projector, [], folder, type):
            yield projector


def names_gguf(source: Source) -> bool:
    """Whether `source` picks one GGUF, by type or by name, out of a repository or a folder."""
    return _parse(source)[1] is not None


def _resolve_gguf(
    source: Source,
    of_folder: Callable[[list[Path], ModelFolder, str | None], Result],
    of_file: Callable[[Path], Result],
) -> Result | Path:
    """An earlier converter's file serves where it cannot be made again."""
    outdated: list[Path] = []
    try:
        return _resolve(source, partial(of_folder, outdated), of_file)
    except AiliaError as error:
        if not outdated:
            raise
        message = (
            f"Using {outdated[0]}, from an earlier version, as converting again failed: {error}"
        )
        print(message, file=sys.stderr, flush=True)
        return outdated[0]


def _resolve(
    source: Source,
    of_folder: Callable[[ModelFolder, str | None], Result],
    of_file: Callable[[Path], Result],
) -> Result:
    location, type = _parse(source)
    with _preparing(source):
        if isinstance(location, Path):
            return (
                of_folder(_local_folder(location), type) if location.is_dir() else of_file(location)
            )

        from ailia_loaders.hub import revisions

        def of_revision(folder: ModelFolder) -> Result:
            return of_folder(replace(folder, inner_path=location.inner_path), type)

        name = location.repository, location.revision
        for age, folder in enumerate(revisions.known_revisions(*name)):
            with suppress(MissingFileError):
                result = of_revision(folder)
                if result is not None or age == 0:  # only the newest can say "there is none"
                    return result
        return of_revision(revisions.latest_revision(*name))


@contextmanager
def _preparing(source: Source) -> Iterator[None]:
    try:
        yield
    except AiliaError:
        raise
    except OSError as error:
        raise FileAccessError(f"cannot prepare {source}: {error}") from error


def _parse(source: Source) -> tuple[Path | Address, str | None]:
    """A path that exists or a place on the hub, and the type after the colon."""
    if not isinstance(source, str | os.PathLike) or not source:
        raise InvalidInputError(f"a model source is a path or owner/repository, not {source!r}")
    text = os.fspath(source)
    # os.path, unlike pathlib, raises nothing on an unknown ~user or an overlong name.
    expand, exists = os.path.expanduser, os.path.exists
    if exists(expand(text)):
        return Path(expand(text)), None

    name, _, type = text.rpartition(":")
    is_drive = os.path.splitdrive(text)[0] == f"{name}:"
    if exists(expand(name)) and not (is_drive or type.startswith("//")):
        if not Path(expand(name)).is_dir():
            raise InvalidInputError(f"{name} is a file, so its type is fixed: drop ':{type}'")
        return Path(expand(name)), type or None
    if isinstance(source, str) and (address := parse_address(text)):
        return address, address.type
    raise FileAccessError(f"no such file or folder: {text}")


def _local_folder(path: Path) -> ModelFolder:
    found = *sorted(path.iterdir()), *sorted(path.glob(f"{NAMED_TEMPLATES}/*.jinja"))
    files = {file.relative_to(path).as_posix(): file.stat() for file in found if file.is_file()}
    # A GGUF file written beside the checkpoint does not change the checkpoint.
    state = [(n, s.st_size, s.st_mtime_ns) for n, s in files.items() if not n.endswith(".gguf")]
    revision = hashlib.sha256(ascii((str(path.resolve()), state)).encode()).hexdigest()
    return ModelFolder(str(path), path, list(files), revision)


def _model_in(
    check: HeaderCheck | None, outdated: list[Path], folder: ModelFolder, type: str | None
) -> Path:
    if name := folder.gguf_model(type):
        return folder.fetch_gguf(name, check)
    from ailia_loaders import convert
    from ailia_loaders.hub.conversions import CachedConversion

    type = (type or DEFAULT_TYPE).upper()
    convert.check_type(type)  # refuses a wrong type before gigabytes are downloaded
    cached = CachedConversion(conversions_folder(folder) / f"model-{type}.gguf")
    if not cached.is_current():
        outdated += [cached.path] if cached.version() else []
        checkpoint = folder.checkpoint(convert.check_model)
        cached.write(lambda path: convert.convert(checkpoint, path, type))
    return cached.path


def _projector_in(
    check: HeaderCheck | None, outdated: list[Path], folder: ModelFolder, type: str | None
) -> Path | None:
    if name := folder.gguf_projector(type):
        return folder.fetch_gguf(name, check)
    if not folder.has_checkpoint or folder.gguf_model(type):
        return None
    from ailia_loaders import convert
    from ailia_loaders.hub.conversions import CachedConversion

    cached = CachedConversion(conversions_folder(folder) / "mmproj.gguf")
    if not cached.is_current():
        outdated += [cached.path] if cached.version() else []
        folder.fetch(["config.json"])
        if not convert.has_projector(folder.path):
            return None
        checkpoint = folder.checkpoint(convert.check_projector)
        cached.write(lambda path: convert.convert_projector(checkpoint, path))
    return cached.path


def conversions_folder(folder: ModelFolder) -> Path:
    """Where the conversions of this revision of `folder` are kept."""
    label = Path(folder.name).name[:40]
    return cache_folder() / "converted" / f"{label}-{folder.revision[:16]}"
