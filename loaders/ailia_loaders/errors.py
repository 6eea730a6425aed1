"""What can go wrong with a user's files and arguments. Each message names the cause."""

__all__ = [
    "AiliaError",
    "BrokenFileError",
    "FileAccessError",
    "InvalidInputError",
    "MediaBufferError",
    "UnsupportedError",
]


class AiliaError(Exception):
    """Base of every error that a front end reports without a traceback."""


class InvalidInputError(AiliaError, ValueError):
    """An argument, message or schema is wrong, or past a stated limit."""


class FileAccessError(AiliaError, OSError):
    """A file is missing or unreadable, or a media file cannot be decoded."""


class BrokenFileError(AiliaError):
    """A model file is damaged, or is not the kind of file that was asked for."""


class UnsupportedError(AiliaError):
    """A sound file, or this environment, needs something that is not implemented."""


class MediaBufferError(AiliaError, ValueError):
    """Media given in memory has a bad format or size."""
