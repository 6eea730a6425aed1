"""Knows a model by its content."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import FileAccessError

__all__ = ["fingerprint", "may_continue"]

_PIECE_BYTES = 64 << 20
_LABELS = ("general.", "quantize.", "split.")  # keys that describe the file, and change no answer
_TEMPLATE = "tokenizer.chat_template"


def fingerprint(
    model: GGUFFile,
    adapter: Iterable[Path] = (),
    chat_template: str | None = None,
    projector: GGUFFile | None = None,
) -> str:
    """A hash of `model` with its adapter's files and its template, then one of the `projector`.

    Outputs keep it, so a change to how it is computed would stop their jobs from resuming.
    """
    hashes = [_hash(model, adapter, chat_template), *([_hash(projector)] if projector else [])]
    return "_".join(["fp", *hashes])


def may_continue(earlier: str, now: str) -> bool:
    """A projector may be added: an answer that was given without one had no media."""
    return now == earlier or now.startswith(f"{earlier}_")


def _hash(model: GGUFFile, adapter: Iterable[Path] = (), chat_template: str | None = None) -> str:
    metadata = {key: value for key, value in model.metadata.items() if not key.startswith(_LABELS)}
    if chat_template is not None:  # it replaces the named ones too
        metadata = {key: value for key, value in metadata.items() if not key.startswith(_TEMPLATE)}
        metadata[_TEMPLATE] = chat_template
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
    return digest.hexdigest()[:24]
