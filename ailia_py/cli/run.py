"""`ailia-py run`: one answer, or a chat."""

import os
import stat
import sys
from contextlib import suppress
from typing import Annotated

from typer import Argument, Option

from ailia_loaders.text_file import MAX_TEXT_BYTES, decode_text
from ailia_py.errors import InvalidInputError
from ailia_py.importing import importing_torch

from .options import ModelOptions, local_path, with_model_options
from .terminal import note

__all__ = ["command"]


@with_model_options()
def command(
    options: ModelOptions,
    prompt: Annotated[
        list[str] | None,
        Argument(help="Standard input, if that is piped. Beside other text, `-` stands for it."),
    ] = None,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="Goes before the text. Repeatable.")
    ] = None,
    audio: Annotated[
        list[str] | None, Option(metavar="FILE", help="Goes after the text. Repeatable.")
    ] = None,
    system: Annotated[str, Option(metavar="TEXT", help="A system prompt.")] = "",
    max_tokens: Annotated[
        int | None, Option(min=1, help="The longest answer, with its thinking.")
    ] = None,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End the answer before this. Repeatable.")
    ] = None,
    json_schema: Annotated[
        str | None,
        Option(
            "--json-schema",
            "-j",
            metavar="SCHEMA",
            help="Answer in JSON that fits this schema, or this file's. `{}` is any object.",
        ),
    ] = None,
) -> None:
    """Answer a prompt on stdout, or chat when there is none. A base model continues the text."""
    chatting = prompt is None and sys.stdin.isatty()
    text = "" if chatting else _prompt_text(prompt or ["-"])
    if not (chatting or text.strip() or image or audio):
        raise InvalidInputError("the prompt is empty; give one, or start a chat in a terminal")

    with importing_torch():
        from ailia_loaders.media import open_media

        from .conversation import Conversation
        from .dropped_files import find_mentions
        from .settings import AnswerSchema, read_schema

    schema = None if json_schema is None else AnswerSchema(read_schema(json_schema))
    files = [("image", path) for path in image or ()] + [("audio", path) for path in audio or ()]
    media = [open_media(kind, local_path(path)) for kind, path in files]
    conversation = Conversation(options, system, max_tokens, stop or (), schema)
    for item in media:
        conversation.attach(item)
    if chatting:
        from .chat import Chat

        Chat(conversation).run()
        return
    if prompt and "-" not in prompt and _has_piped_input():
        note("The piped input is not read. Add - to the prompt, where that text should stand.")
    for mention in () if media else find_mentions(" ".join(prompt or ())):
        if mention.path:
            note(f"The model gets only the name {mention.path}; --{mention.kind} gives the file.")
    conversation.ask(text)


def _has_piped_input() -> bool:
    """Without reading any, which would wait for, or use up, the input of a loop around us."""
    with suppress(OSError, ValueError, AttributeError):  # it is closed, or no real stream
        status = os.fstat(descriptor := sys.stdin.fileno())
        if stat.S_ISREG(status.st_mode):
            return os.lseek(descriptor, 0, os.SEEK_CUR) < status.st_size
        return stat.S_ISFIFO(status.st_mode)
    return False


def _prompt_text(words: list[str]) -> str:
    """With its white space, which a base model continues; but a file's last line end is dropped."""
    if words.count("-") != 1 or (len(words) > 1 and sys.stdin.isatty()):
        return " ".join(words)
    at = words.index("-")
    piped = decode_text(sys.stdin.buffer.read(MAX_TEXT_BYTES + 1), "standard input")
    pieces = " ".join(words[:at]), piped.removesuffix("\n"), " ".join(words[at + 1 :])
    return "\n\n".join(filter(None, pieces))
