"""Hugging Face repositories as model folders.

huggingface_hub does the downloading, with its own locks and retries. Each revision's list of files
is kept here, so that a source that is on disk needs no network.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote, unquote

from huggingface_hub import constants

from ailia_kernels.cache_folder import cache_folder
from ailia_loaders.errors import BrokenFileError, FileAccessError, UnsupportedError
from ailia_loaders.hub.model_folder import HeaderCheck, ModelFolder
from ailia_loaders.termination import unwinding_on_termination

__all__ = ["known_revisions", "latest_revision", "revisions_seen"]

_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class _Repository(ModelFolder):
    """Downloads the files that it lacks."""

    sizes: Mapping[str, int | None] = field(default_factory=dict)

    def fetch(self, names: Sequence[str]) -> None:
        from huggingface_hub import hf_hub_download

        from ailia_loaders.hub.progress import download_progress

        if not (names := self._absent(names)):
            return
        title = f"Downloading {self.name}/{names[0]}"
        title += f" and {len(names) - 1} more" if names[1:] else ""
        n_bytes = sum(self.sizes.get(name) or 0 for name in names) or None
        are_weights = names[0].lower().endswith((".gguf", ".safetensors"))
        with unwinding_on_termination(), download_progress(title, n_bytes, are_weights) as bar:
            for name in names:
                try:
                    hf_hub_download(self.name, name, revision=self.revision, tqdm_class=bar)
                except Exception as error:  # its HTTP and Xet back ends share no base class
                    raise self._failure(name, error) from error

    def _check_header(self, parts: Sequence[str], check: HeaderCheck) -> None:
        from ailia_loaders.hub.remote_header import WeightlessGGUF

        try:
            check(WeightlessGGUF(parts, self._read))
        except FileAccessError:
            pass  # no verdict on the file; the download retries, and reports
        except (BrokenFileError, UnsupportedError) as error:
            raise type(error)(f"{self.name}/{parts[0]} was not downloaded: {error}") from None

    def _read(self, name: str, start: int, stop: int) -> bytes:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        if start == self.sizes.get(name):
            return b""
        url = hf_hub_url(self.name, name, revision=self.revision)
        headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET", url, headers=build_hf_headers(headers=headers), timeout=_TIMEOUT_SECONDS
            ) as response:
                response.raise_for_status()
                data = next(response.iter_bytes(stop), b"")
                is_range = response.status_code == HTTPStatus.PARTIAL_CONTENT
                return data if is_range else data[start:]  # a mirror may send the whole file
        except Exception as error:
            raise self._failure(name, error) from error

    def _failure(self, name: str, error: Exception) -> FileAccessError:
        return FileAccessError(f"cannot download {name} from {self.name}: {_explain(error)}")


def known_revisions(repository: str, revision: str | None = None) -> Iterator[ModelFolder]:
    """The commits of "owner/repo" seen before, newest first. They download nothing.

    `revision` is a branch, a tag or a commit. None is the main branch.
    """
    listings = _listings(repository, revision).glob("*.json")
    for listing in sorted(listings, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            files = json.loads(listing.read_bytes())
        except (OSError, ValueError):  # half written: the hub will be asked again
            continue
        yield ModelFolder(repository, _snapshot(repository, listing.stem), files, listing.stem)


def revisions_seen() -> Iterator[tuple[str, str | None]]:
    """Each pair of arguments for which `known_revisions` may have something."""
    for folder in sorted(cache_folder().glob("repositories/*--*")):
        repository = folder.name.replace("--", "/", 1)
        yield repository, None
        yield from ((repository, unquote(pinned.name[1:])) for pinned in sorted(folder.glob("@*")))


def latest_revision(repository: str, revision: str | None = None) -> ModelFolder:
    """Ask the hub for "owner/repo". Failing that, take what other programs left in its cache.

    `revision` is as for `known_revisions`.
    """
    from huggingface_hub import HfApi

    try:
        info = HfApi().model_info(
            repository, revision=revision, timeout=_TIMEOUT_SECONDS, files_metadata=True
        )
    except Exception as error:
        commit = revision or "main"
        with suppress(OSError):
            commit = (_hub_cache(repository) / "refs" / commit).read_text()
        if not (path := _snapshot(repository, commit)).is_dir():
            raise FileAccessError(
                f"{repository}{f'@{revision}' if revision else ''} is no file or folder here, "
                f"and the Hugging Face hub cannot supply it: {_explain(error)}"
            ) from error
        files = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
        note = f" (only its cached files were searched: {_explain(error)})"
        return ModelFolder(repository, path, files, commit, note)

    commit, sizes = str(info.sha), {file.rfilename: file.size for file in info.siblings or ()}
    with suppress(OSError):  # with a read-only cache, the hub is asked each time
        (listings := _listings(repository, revision)).mkdir(parents=True, exist_ok=True)
        (listings / f"{commit}.json").write_text(json.dumps(list(sizes)))
    return _Repository(repository, _snapshot(repository, commit), list(sizes), commit, sizes=sizes)


def _listings(repository: str, revision: str | None) -> Path:
    """Each revision has its own, or a pinned one would pass for the main branch."""
    main = cache_folder() / "repositories" / repository.replace("/", "--")
    return main / f"@{quote(revision, safe='')}" if revision else main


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
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such branch, tag or commit"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError):
        return f"the hub answered {error.response.status_code} {error.response.reason_phrase}"
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
