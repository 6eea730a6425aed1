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
    "ScriptError",
    "StateError",
    "UnsupportedError",
]


class StateError(AiliaError):
    """A prerequisite is missing: a model, a projector, a prompt."""


class ContextFullError(AiliaError):
    """The tokens do not fit the context."""


class ReplyParseError(AiliaError):
    """The reply stops inside a tool call or a thought, or its call cannot be read."""


class ScriptError(AiliaError):
    """A test's script, trace or model map cannot be used, or has no answer to a prompt."""
