"""A request's messages as ours. Media comes only from the request, and no path is read."""

from collections.abc import Sequence

from ailia_py.chat import Message, messages_from_json
from ailia_py.errors import InvalidInputError

from .requests import ChatMessage

__all__ = ["read_messages"]

MAX_MEDIA = 64


def read_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    """A request's `messages` as a history, with their media opened."""
    kinds = [part.type for message in messages for part in message.content]
    if kinds.count("image_url") + kinds.count("input_audio") > MAX_MEDIA:
        raise InvalidInputError(f"messages hold more than {MAX_MEDIA} images and recordings")
    history = [
        dict(message)
        | {"content": [part.model_dump(exclude_none=True) for part in message.content]}
        for message in messages
    ]
    return messages_from_json(history, allow_paths=False, openai=True)
