"""Knows a model by its content."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import FileAccessError

__all__ = ["fingerprint"]

_PIECE_BYTES = 64 << 20
_LABELS = ("general.", "quantize.", "split.")  # keys that describe the file, and change no answer


def fingerprint(model: GGUFFile, adapter: Iterable[Path] = ()) -> str:
    """A hash of the metadata and tensors of `model`, and of the files of its `adapter`.

    Outputs keep it, so a change to how it is computed would stop their jobs from resuming.
    """
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(_LABELS)}
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name, tensor in sorted(model.tensors.items()):
        digest.update(json.dumps([name, tensor.shape, int(tensor.type)]).encode())
        for piece in tensor.data.split(_PIECE_BYTES):
            digest.update(piece.numpy().data)
            model.release(name)
    for path in adapter:
        try:
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        except OSError as error:
            raise FileAccessError(f"cannot read the adapter {path}: {error.strerror}") from error
    return f"fp_{digest.hexdigest()[:24]}"
