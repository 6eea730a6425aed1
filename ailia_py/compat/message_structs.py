"""Messages from ailia's message structs, which the C functions and `AiliaLLM.generate` take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ailia_py.chat.history import MAX_MESSAGES
from ailia_py.chat.messages import Message, message_from_struct
from ailia_py.errors import AiliaError, InvalidInputError

if TYPE_CHECKING:
    from ailia_loaders.media import Media

__all__ = ["StructMedia", "StructMessage", "messages_from_structs"]


class StructMedia(NamedTuple):
    media_type: str = "image"
    file_path: Any = None
    data: Any = None
    width: int = 0
    height: int = 0


class StructMessage(NamedTuple):
    role: str
    content: str
    media: Sequence[StructMedia] = ()


def messages_from_structs(structs: Sequence[StructMessage]) -> list[Message]:
    """Check the history in `structs`, and open its media."""
    if len(structs) > MAX_MESSAGES:
        raise InvalidInputError(f"messages has more than {MAX_MESSAGES:,} entries")
    messages = []
    for index, (role, content, entries) in enumerate(structs):
        media: list[Media] = []
        try:
            for entry in entries:
                media.append(_open(entry))
        except AiliaError as error:
            raise type(error)(f"messages[{index}], media item {len(media)}: {error}") from error
        messages.append(message_from_struct(role, content, media, index))
    return messages


def _open(entry: StructMedia) -> Media:
    from ailia_loaders.media import open_media, raw_rgb  # here, so that text needs no NumPy

    kind, path, data, width, height = entry
    if data is None and path is None:
        raise InvalidInputError("it has neither file_path nor data")
    if isinstance(data, bytes | bytearray | memoryview) and (width or height):
        if kind != "image":
            raise InvalidInputError(f"data with a width or height is raw RGB, so not {kind!r}")
        return raw_rgb(data, width, height)
    return open_media(kind, path if data is None else data)
