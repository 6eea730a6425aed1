"""Finds a model's files: on disk, or on the Hugging Face hub."""

from importlib import import_module
from typing import Any

__all__ = ["known_revisions", "latest_revision"]


def __getattr__(name: str) -> Any:
    """The hub's client takes long to import, and a local file does not need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.revisions"), name)
