"""Every error that the package raises for a user's input."""

from ailia_loaders.errors import (
    AiliaError,
    BrokenFileError,
    FileAccessError,
    InvalidInputError,
    MediaBufferError,
    UnsupportedError,
)

__all__ = [
    "AiliaError",
    "BrokenFileError",
    "ContextFullError",
    "FileAccessError",
    "InvalidInputError",
    "MediaBufferError",
    "ReplyParseError",
    "StateError",
    "UnsupportedError",
]


class StateError(AiliaError):
    """A prerequisite is missing: a model, a projector, a prompt."""


class ContextFullError(AiliaError):
    """The tokens do not fit the context."""


class ReplyParseError(AiliaError):
    """The reply stops inside a tool call or a thought, or its call cannot be read."""
