"""What the caches hold, under the names that load it, and its removal.

A file counts only if a download or a conversion put it there. Nothing here uses the network.
"""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import (
    CachedFileInfo,
    CachedRevisionInfo,
    HFCacheInfo,
    constants,
    scan_cache_dir,
)

from ailia_kernels.cache_folder import cache_folder
from ailia_loaders.errors import FileAccessError, InvalidInputError
from ailia_loaders.hub import file_names
from ailia_loaders.hub.address import parse_address
from ailia_loaders.hub.model_folder import MissingFileError, ModelFolder
from ailia_loaders.hub.revisions import known_revisions, revisions_seen
from ailia_loaders.hub.sources import conversions_folder

__all__ = ["CachedModel", "ModelCache"]

_CONVERSION = re.compile(r"(?:model-((?:B?F|Q)\d+(?:_[01KMS])*)|mmproj)\.gguf")
_FOLDER = re.compile(r".*-[0-9a-f]{16}", re.DOTALL)
_COMMIT = re.compile(r"[0-9a-f]{7,40}")

_Revisions = tuple[str | None, ...]  # those that lead to a commit; None is the main branch


@dataclass(frozen=True)
class CachedModel:
    """A model, a projector or a checkpoint: one conversion, or the files of one download."""

    repository: str  # or, for a conversion of a local folder, its folder in the cache
    revisions: _Revisions
    commit: str
    tags: tuple[str, ...]  # what may follow the colon, the usual one first
    kind: str
    size: int
    modified: float
    conversion: Path | None = None
    downloads: tuple[CachedFileInfo, ...] = ()

    @property
    def name(self) -> str:
        revision = f"@{self.revisions[0]}" if self.revisions[0] else ""
        return f"{self.repository}{revision}:{self.tags[0]}"

    def is_in(self, repository: str, revision: str | None) -> bool:
        is_commit = revision and _COMMIT.fullmatch(revision) and self.commit.startswith(revision)
        return repository == self.repository and bool(revision in self.revisions or is_commit)


class ModelCache:
    """The hub's cache and our conversions, as they are when this is made."""

    def __init__(self) -> None:
        self._hub = _scan_hub()
        self.models = sorted(
            _cached_models(self._hub), key=lambda model: (model.name.lower(), -model.modified)
        )

    @property
    def size(self) -> int:
        """In bytes. A download that several revisions share counts once."""
        blobs = {f.blob_path: f.size_on_disk for model in self.models for f in model.downloads}
        return sum(blobs.values()) + sum(model.size for model in self.models if model.conversion)

    def named(self, name: str, everything: bool = False) -> list[CachedModel]:
        """What `name` stands for. It is never a path.

        Without a type it is all of the repository, unless that has several models and
        `everything` is not set.
        """
        if found := [model for model in self.models if model.name == name]:
            return found
        # `owner/repo:$TYPE`, with that variable unset, must not stand for the whole repository.
        if (address := parse_address(name)) and not (address.inner_path or name.endswith(":")):
            repository, revision, tag = address.repository, address.revision, address.type
        else:
            repository, revision, tag = name, None, None
        held = [model for model in self.models if model.is_in(repository, revision)]
        found = [m for m in held if tag is None or tag.lower() in map(str.lower, m.tags)]
        if not found:
            others = [model for model in self.models if model.repository == repository]
            hint = f", which has {_names(others)}" if others else "; `ailia-py list` has the names"
            raise FileAccessError(f"{name} is not in the cache{hint}")
        rivals = [model for model in found if model.kind.endswith("model")]
        if len({model.name for model in rivals}) > 1 and (tag or not everything):
            hint = "" if tag else ", or add --all"
            raise InvalidInputError(f"{name} could be any of {_names(rivals)}; name one{hint}")
        return found

    def remove(self, models: Sequence[CachedModel]) -> int:
        """Delete `models`, and return the bytes that this frees."""
        freed = 0
        for model in models:
            if model.conversion:
                _remove_conversion(model.conversion)
                freed += model.size
        # The hub's client knows which blobs other revisions and repositories still need.
        deletion = self._hub.delete_files(*(file for model in models for file in model.downloads))
        deletion.execute()
        return freed + deletion.expected_freed_size


def _names(models: Sequence[CachedModel]) -> str:
    return ", ".join(dict.fromkeys(model.name for model in models))


def _scan_hub() -> HFCacheInfo:
    if not Path(constants.HF_HUB_CACHE).expanduser().is_dir():
        return HFCacheInfo(0, frozenset(), frozenset(), [])
    return scan_cache_dir(constants.HF_HUB_CACHE)


def _cached_models(hub: HFCacheInfo) -> Iterator[CachedModel]:
    folders: dict[tuple[str, str], ModelFolder] = {}
    leading: dict[tuple[str, str], _Revisions] = defaultdict(tuple)
    for repository, revision in revisions_seen():
        for folder in known_revisions(repository, revision):
            folders[repository, folder.revision] = folder
            leading[repository, folder.revision] += (revision,)
    used = {repository for repository, _ in folders}
    for problem in hub.warnings:
        if any(f"models--{repository.replace('/', '--')}" in str(problem) for repository in used):
            warnings.warn(f"a repository's downloads are left out: {problem}", stacklevel=1)

    for repo in (repo for repo in hub.repos if repo.repo_type == "model"):
        for commit in repo.revisions:
            key = repo.repo_id, commit.commit_hash
            is_listed = key in folders
            files = _downloads(commit, folders[key].files if is_listed else ())
            if not is_listed:  # left by another program, and usable all the same
                folders[key] = ModelFolder(repo.repo_id, commit.snapshot_path, list(files), key[1])
                refs = sorted(commit.refs, key=lambda ref: (ref != "main", ref)) or [key[1]]
                leading[key] = tuple(None if ref == "main" else ref for ref in refs)
            is_ours = is_listed or conversions_folder(folders[key]).is_dir()
            yield from _downloaded(folders[key], leading[key], files, with_checkpoint=is_ours)

    origins = {conversions_folder(folder): key for key, folder in folders.items()}
    for path in cache_folder().glob("converted/*/*.gguf"):
        found = _CONVERSION.fullmatch(path.name)
        is_linked = path.is_symlink() or path.parent.is_symlink()
        if found and _FOLDER.fullmatch(path.parent.name) and path.is_file() and not is_linked:
            key, status = origins.get(path.parent, (path.parent.name, "")), path.stat()
            yield CachedModel(
                key[0],
                leading[key] or (None,),
                key[1],
                (found[1] or "mmproj",),
                "converted model" if found[1] else "converted projector",
                status.st_size,
                status.st_mtime,
                conversion=path,
            )


def _downloads(commit: CachedRevisionInfo, listed: Sequence[str]) -> dict[str, CachedFileInfo]:
    """By name, without what a user has copied or linked into the snapshot.

    A download is a link to a blob. Where links do not work, it is a file that the hub has `listed`.
    """
    snapshot = commit.snapshot_path
    files = {
        file.file_path.relative_to(snapshot).as_posix(): file
        for file in commit.files
        if file.file_path.parent.resolve().is_relative_to(snapshot.parent.resolve())
    }
    blobs = snapshot.parents[1] / "blobs"
    if linked := {name: file for name, file in files.items() if file.blob_path.parent == blobs}:
        return linked
    return {n: file for n, file in files.items() if n in listed and not file.file_path.is_symlink()}


def _downloaded(
    folder: ModelFolder,
    revisions: _Revisions,
    files: dict[str, CachedFileInfo],
    with_checkpoint: bool,
) -> Iterator[CachedModel]:
    models = file_names.models(file_names.gguf_names(folder.files))
    groups = []
    for name in file_names.gguf_names(files):
        kind = "model" if name in models else "projector" if file_names.is_projector(name) else ""
        groups.append((_tags(folder, name), f"GGUF {kind or 'file'}", file_names.parts_of(name)))
    if with_checkpoint:
        groups.append((("safetensors",), "checkpoint", folder.checkpoint_files()))
    for tags, kind, names in groups:
        if parts := tuple(files[name] for name in names if name in files):
            size = sum({part.blob_path: part.size_on_disk for part in parts}.values())
            modified = max(part.blob_last_modified for part in parts)
            yield CachedModel(
                folder.name, revisions, folder.revision, tags, kind, size, modified, downloads=parts
            )


def _tags(folder: ModelFolder, name: str) -> tuple[str, ...]:
    """The types that would load the file `name`, and then that name."""
    tags, whole = [], file_names.type_of(name)
    for type in filter(None, (whole, whole.removeprefix("UD-"))):
        with suppress(MissingFileError):
            if folder.gguf_model(type) == name:
                tags.append(type)
    return *tags, name


def _remove_conversion(path: Path) -> None:
    path.unlink(missing_ok=True)
    path.with_suffix(".json").unlink(missing_ok=True)
    if not path.with_suffix(".partial").exists():  # or another process is writing it anew
        path.with_suffix(".lock").unlink(missing_ok=True)
    with suppress(OSError):  # it holds something else
        path.parent.rmdir()
