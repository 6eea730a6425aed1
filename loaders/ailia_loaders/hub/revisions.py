"""Hugging Face repositories as model folders.

huggingface_hub does the downloading, with its own locks, resumption and progress bars. Each
revision's list of files is kept here, so that a source that is on disk needs no network.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ailia_kernels.cache_folder import cache_folder
from ailia_loaders.errors import FileAccessError
from ailia_loaders.hub.model_folder import ModelFolder

__all__ = ["known_revisions", "latest_revision"]

_TIMEOUT_SECONDS = 30


class _Repository(ModelFolder):
    """Downloads the files that it lacks."""

    def fetch(self, names: Sequence[str]) -> None:
        from huggingface_hub import hf_hub_download

        for name in names:
            if (self.path / name).is_file():
                continue
            print(f"Downloading {self.name}/{name}", file=sys.stderr, flush=True)
            try:
                hf_hub_download(self.name, name, revision=self.revision)
            except Exception as error:  # its HTTP and Xet back ends share no base class
                raise FileAccessError(
                    f"cannot download {name} from {self.name}: {_explain(error)}"
                ) from error


def known_revisions(repository: str) -> Iterator[ModelFolder]:
    """The revisions of "owner/repo" seen before, newest first. They download nothing."""
    listings = _listings(repository).glob("*.json")
    for listing in sorted(listings, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            files = json.loads(listing.read_bytes())
        except (OSError, ValueError):  # half written: the hub will be asked again
            continue
        yield ModelFolder(repository, _snapshot(repository, listing.stem), files, listing.stem)


def latest_revision(repository: str) -> ModelFolder:
    """Ask the hub for "owner/repo". Failing that, take what other programs left in its cache."""
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(repository, timeout=_TIMEOUT_SECONDS)
    except Exception as error:
        failure = (
            f"{repository} is no file or folder here, and the Hugging Face hub cannot supply it: "
            f"{_explain(error)}"
        )
        try:
            revision = (_hub_cache(repository) / "refs" / "main").read_text()
        except OSError:
            raise FileAccessError(failure) from error
        path = _snapshot(repository, revision)
        files = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        note = f" (only its cached files were searched: {_explain(error)})"
        return ModelFolder(repository, path, files, revision, note)

    revision, files = str(info.sha), [file.rfilename for file in info.siblings or ()]
    with suppress(OSError):  # with a read-only cache, the hub is asked each time
        _listings(repository).mkdir(parents=True, exist_ok=True)
        (_listings(repository) / f"{revision}.json").write_text(json.dumps(files))
    return _Repository(repository, _snapshot(repository, revision), files, revision)


def _listings(repository: str) -> Path:
    return cache_folder() / "repositories" / repository.replace("/", "--")


def _hub_cache(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{repository.replace('/', '--')}"


def _snapshot(repository: str, revision: str) -> Path:
    return _hub_cache(repository) / "snapshots" / revision


def _explain(error: Exception) -> str:
    """The hub's errors run to many lines; this is one."""
    from huggingface_hub import errors

    if isinstance(error, errors.LocalEntryNotFoundError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    if isinstance(error, errors.GatedRepoError):
        return "the repository is gated; accept its terms on the hub, then run `hf auth login`"
    if isinstance(error, errors.RepositoryNotFoundError):
        return "there is no such repository, or it is private and needs `hf auth login`"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
