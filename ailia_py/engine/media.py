"""Runs the encoders, and keeps their outputs for the next prompt."""

import hashlib
from collections import deque
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor

from ailia_py import progress
from ailia_py.chat import Prompt
from ailia_py.errors import AiliaError, StateError
from ailia_py.models.survey import Watcher
from ailia_py.projectors import Projector

__all__ = ["Encoded", "MediaEncoder"]


class Encoded(NamedTuple):
    embeddings: Tensor
    key: int  # negative, so never a token; equal only for equal embeddings


def _keyed(embeddings: Tensor) -> Encoded:
    """By their digest, so that an item that is encoded again still finds its prefix."""
    digest = hashlib.sha256(embeddings.float().cpu().contiguous().numpy().data).digest()
    return Encoded(embeddings, -1 - int.from_bytes(digest))


class MediaEncoder:
    """Knows media by content, and remembers that of the last `prompts` prompts."""

    def __init__(self, prompts: int) -> None:
        self._recent: deque[dict[object, Encoded]] = deque(maxlen=prompts)
        self._fingerprint: list[int] = []
        self._watchers: WeakKeyDictionary[Projector, Watcher] = WeakKeyDictionary()

    def forget(self) -> None:
        self._recent.clear()

    def encode(self, prompt: Prompt, projector: Projector | None) -> list[Encoded]:
        """The embeddings of each media item of `prompt`; `projector` computes the new ones."""
        if not prompt.media:
            self._recent.append({})
            return []
        if projector is None:
            raise StateError("media needs a multimodal projector; none is open")
        if (watcher := self._watchers.get(projector)) is None:
            watcher = self._watchers[projector] = Watcher(projector)
        before = watcher.survey()
        if before.hooked or before.fingerprint != self._fingerprint:
            self.forget()
        known = {digest: found for earlier in self._recent for digest, found in earlier.items()}
        digests = [(placed.media.kind, placed.media.digest) for placed in prompt.media]
        new = [digest for digest in dict.fromkeys(digests) if digest not in known]
        for index, digest in enumerate(new):
            placed = prompt.media[digests.index(digest)]
            try:
                with progress.part(index, len(new)):
                    known[digest] = _keyed(projector.encode(placed.media))
            except AiliaError as error:
                raise type(error)(f"{placed.where}: {error}") from error
        if not before.hooked:
            self._recent.append({digest: known[digest] for digest in digests})
        self._fingerprint = watcher.survey().fingerprint  # a tower may have just been loaded
        return [known[digest] for digest in digests]
