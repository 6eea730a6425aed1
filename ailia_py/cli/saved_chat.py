"""A conversation as one JSON file, with its media. docs/chat.md has the format."""

import base64
import json
from pathlib import Path
from typing import Any

from ailia_loaders.convert.writer import replacing
from ailia_loaders.media import Media
from ailia_loaders.text_file import read_text
from ailia_py.chat import Message, messages_from_json
from ailia_py.chat.history import MAX_MESSAGES
from ailia_py.chat.json_input import checked_text, field, load_json
from ailia_py.errors import AiliaError, FileAccessError, InvalidInputError, UnsupportedError

from .conversation import Conversation
from .terminal import note

__all__ = ["load_chat", "save_chat"]

FORMAT, VERSION = "ailia-py chat", 1
MAX_BYTES = 256 << 20


def save_chat(conversation: Conversation, path: Path, insists: bool) -> None:
    """The file appears whole or not at all, and replaces nothing but a saved chat.

    One with questions that `conversation` lacks is replaced only if the user `insists`.
    """
    messages = [_message_json(message) for message in conversation.history]
    if path.exists():
        try:
            questions = field(_read(path), "messages", list, path.name)[::2]
        except AiliaError as error:
            raise InvalidInputError(f"{error}. It is left as it is; choose another name") from None
        if not insists and questions != messages[::2][: len(questions)]:
            raise InvalidInputError(
                f"{path} has turns that this chat lacks; repeat the command to replace it"
            )
    document = {
        "format": FORMAT,
        "version": VERSION,
        "model": conversation.options.model,
        "system": conversation.system,
        "settings": conversation.settings.to_json(),
        "messages": messages,
    }
    text = json.dumps(document, ensure_ascii=False, indent=2)
    data = checked_text(f"{text}\n", "the chat").encode()
    if len(data) > MAX_BYTES or len(conversation.history) > MAX_MESSAGES:
        raise InvalidInputError(
            f"a saved chat holds at most {MAX_BYTES >> 20} MiB and {MAX_MESSAGES:,} messages"
        )
    with replacing(path.resolve(), ()) as partial:
        if path.exists():
            partial.touch(path.stat().st_mode & 0o777)
        partial.write_bytes(data)


def load_chat(conversation: Conversation, path: Path) -> None:
    """Take the history, the system prompt and the settings. After an error nothing has changed."""
    document, where = _read(path), path.name
    system = checked_text(field(document, "system", str, where, required=False) or "", "system")
    settings = conversation.settings
    for name, value in (field(document, "settings", dict, where, required=False) or {}).items():
        settings = settings.with_value(name, value)
    entries = field(document, "messages", list, where)
    history = messages_from_json(entries, allow_paths=False) if entries else []
    if [message.role for message in history] != ["user", "assistant"] * (len(history) // 2):
        raise InvalidInputError(f"{path}: messages must be pairs of the user's and the assistant's")
    if history or system:
        conversation.require_template("a saved chat")
    for message in history:
        for media in message.media:
            conversation.check(media)

    if (model := document.get("model")) and model != conversation.options.model:
        note(f"That chat was with {model}.")
    conversation.system, conversation.settings = system, settings
    conversation.set_history(history)


def _read(path: Path) -> dict[str, Any]:
    if path.exists() and not path.is_file():  # a pipe might never end
        raise FileAccessError(f"{path} is not a regular file")
    document = load_json(read_text(path, MAX_BYTES), str(path))
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidInputError(f"{path} is not a chat that /save wrote")
    if (version := field(document, "version", int, path.name)) != VERSION:
        raise UnsupportedError(
            f"{path} has format version {version}, and this release reads version {VERSION}"
        )
    return document


def _message_json(message: Message) -> dict[str, Any]:
    parts = {"content": [_part_json(part) for part in message.parts]} if message.media else {}
    return message.to_json() | parts


def _part_json(part: str | Media) -> dict[str, str]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if part.content is None:
        raise InvalidInputError(f"{part.kind} data that came from no file cannot be saved")
    return {"type": part.kind, "data": base64.b64encode(part.content.data).decode()}
