"""The chat of `ailia-py run`: reads lines, obeys the few commands, and survives every mistake."""

import os
import re
import shlex
import sys
from contextlib import suppress
from urllib.parse import urlsplit
from urllib.request import url2pathname

from ailia_loaders.media import open_media
from ailia_py.errors import ContextFullError, InvalidInputError

from .conversation import Conversation
from .options import local_path
from .terminal import describe, note

__all__ = ["Chat", "pasted_paths"]

_HELP = """\
/image FILE...  attach images to the next message
/audio FILE...  attach audio to the next message
/system TEXT    set the system prompt; with no text, remove it
/undo           drop what is attached, or else the last question and answer
/clear          forget the conversation
/exit           leave, as Ctrl-D does
Ctrl-C stops an answer. End a line with \\ to continue the message on the next."""

_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_EXITS = ("exit", "quit", "bye")


class Chat:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation

    def run(self) -> None:
        with suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline

            readline.parse_and_bind("set enable-bracketed-paste on")  # a paste is one message
        note(f"Chatting with {self._conversation.engine.model.path.name}. /help lists commands.")
        interrupted = False
        while True:
            try:  # around the whole loop and its own report, because Ctrl-C can land anywhere
                if interrupted:
                    note(" (stopped; /exit or Ctrl-D leaves)")
                while True:
                    self._turn()
            except KeyboardInterrupt:
                interrupted = True
            except EOFError:
                note("")
                return

    def _turn(self) -> None:
        try:
            self._take(_read_message())
        except UnicodeDecodeError as error:
            note(f"error: that line is not {error.encoding} text")
        except ContextFullError as error:
            note(f"error: {error}; /undo and /clear make room")
        except Exception as error:
            if isinstance(error, BrokenPipeError) or (cause := describe(error)) is None:
                raise
            note(f"error: {cause}")

    def _take(self, line: str) -> None:
        if command := _COMMAND.fullmatch(line):
            self._obey(command[1].lower(), (command[2] or "").strip())
        elif line.strip() or self._conversation.attached:
            self._conversation.ask(line)

    def _obey(self, name: str, argument: str) -> None:
        conversation = self._conversation
        if name in ("image", "audio"):
            if not argument:
                raise InvalidInputError(f"/{name} needs a file")
            for path in pasted_paths(argument):
                conversation.attach(open_media(name, path))
                note(f"Attached {path}")
        elif name == "system":
            if argument:
                conversation.require_template("a system prompt")
            conversation.system = argument
            note("The system prompt is set." if argument else "There is now no system prompt.")
        elif name == "undo" and conversation.attached:
            conversation.attached.clear()
            note("Nothing is attached now.")
        elif name == "undo":
            note("Forgot the last question." if conversation.history else "Nothing to undo.")
            del conversation.history[-2:]
        elif name == "clear":
            conversation.history.clear()
            conversation.attached.clear()
            note("Forgot the conversation.")
        elif name in ("help", "?"):
            print(_HELP, file=sys.stderr)
        elif name in _EXITS:
            raise EOFError
        else:
            raise InvalidInputError(
                f"/{name} is no command; see /help, or start with a space to send it as text"
            )


def pasted_paths(text: str) -> list[str]:
    """Paths as they are typed, or dropped on a terminal: quoted, escaped, or as file URLs."""
    try:
        words = shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError:  # a lone apostrophe
        words = []
    whole, paths = _local(text), [_local(word) for word in words]
    exists = os.path.exists  # unlike pathlib's, it raises nothing on an overlong name
    is_split = len(paths) == 1 or any(map(exists, paths))
    return paths if is_split and not exists(whole) else [whole]


def _local(path: str) -> str:
    if path.startswith("file:///"):
        return url2pathname(urlsplit(path).path)
    return str(local_path(path))


def _read_message() -> str:
    lines = [_read_line("> ")]
    while lines[-1].endswith("\\"):
        lines[-1:] = [lines[-1][:-1], _read_line(". ")]
    return "\n".join(lines)


def _read_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
    return input()
