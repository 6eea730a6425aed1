"""The embeddings of images and sounds, on disk: the encoder is slow, and is not trained."""

from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from ailia_loaders.convert.writer import replacing
from ailia_loaders.media import Media
from ailia_py.projectors import Projector

__all__ = ["MediaCache", "media_key"]


def media_key(media: Media) -> str:
    return f"{media.kind}-{media.digest[:32]}"


class MediaCache:
    """`folder` must be used with one projector, and one size of image."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, key: str) -> bool:
        return self._path(key).is_file()

    def add(self, media: Media, projector: Projector) -> None:
        with torch.no_grad():
            rows = projector.encode(media).cpu().contiguous()
        with replacing(self._path(media_key(media)), ()) as partial:
            partial.write_bytes(safetensors.torch.save({"embeddings": rows}))

    def read(self, key: str) -> Tensor:
        return safetensors.torch.load(self._path(key).read_bytes())["embeddings"]

    def _path(self, key: str) -> Path:
        return self._folder / f"{key}.safetensors"
