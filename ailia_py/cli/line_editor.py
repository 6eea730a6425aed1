"""Reads the chat's messages, of one line or several, and remembers them between runs."""

import os
import re
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prompt_toolkit import PromptSession
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.utils import is_dumb_terminal

from .terminal import note

__all__ = ["Entry", "LineEditor"]

_QUOTES = '"""'
_BLOCK = re.compile(rf"\s*(/(?:set\s+)?\w+\s+)?{_QUOTES}")
_HISTORY_BYTES = 1 << 20  # the file is cut back to this when it has twice as much


class Entry(NamedTuple):
    text: str
    is_quoted: bool = False  # all of it stood in triple quotes


class LineEditor:
    def __init__(self) -> None:
        self.history = _History()
        self._session = _open_session(self.history)

    def read(self) -> Entry:
        """The next message. Ctrl-C and Ctrl-D raise what they do in `input`."""
        lines = [self._read_line("> ")]
        block = _BLOCK.match(lines[0])
        if block and _QUOTES in lines[0][block.end() :].rstrip().removesuffix(_QUOTES):
            block = None  # pasted code that begins with a docstring
        if block:
            last = lines[0][block.end() :]
            while not last.rstrip().endswith(_QUOTES):
                lines.append(last := self._read_line(". "))
        else:
            while lines[-1].endswith("\\"):
                lines[-1:] = [lines[-1][:-1], self._read_line(". ")]
        text = "\n".join(lines)
        if self._session:
            self.history.remember(text)
        if not block:
            return Entry(text)
        inner = text[block.end() :].rstrip().removesuffix(_QUOTES).strip("\n")
        return Entry(block[1] + (inner or '""')) if block[1] else Entry(inner, is_quoted=True)

    def _read_line(self, prompt: str) -> str:
        if self._session:
            return self._session.prompt(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
        return input()


class _History(FileHistory):
    """Whole messages, in a file that only its owner reads. The chat goes on without that file."""

    def __init__(self) -> None:
        state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")  # noqa: PTH111
        self.path = Path(state) / "ailia-py" / "history"
        self.is_stored = not os.environ.get("AILIA_PY_NO_HISTORY")
        super().__init__(self.path)

    def append_string(self, string: str) -> None:
        """The editor offers each line of a message by itself."""

    def remember(self, message: str) -> None:
        if message.strip() and self.get_strings()[-1:] != [message]:
            super().append_string(message)

    def load_history_strings(self) -> Iterable[str]:
        with suppress(OSError):
            return super().load_history_strings()
        return []

    def store_string(self, string: str) -> None:
        if not self.is_stored:
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch(0o600)
            if self.path.stat().st_size > 2 * _HISTORY_BYTES:
                _, start, newest = self.path.read_bytes()[-_HISTORY_BYTES:].partition(b"\n# ")
                self.path.write_bytes(start + newest)
            super().store_string(string)
        except OSError as error:
            self.is_stored = False
            note(f"What you type is not kept for the next run: {error}")


def _open_session(history: _History) -> PromptSession[str] | None:
    """None where there is no screen to edit on."""
    screen = next((stream for stream in (sys.stdout, sys.stderr) if stream.isatty()), None)
    if screen is None or not sys.stdin.isatty() or is_dumb_terminal():
        return None
    output = create_output(screen)
    if isinstance(output, Vt100_Output):
        output.enable_cpr = False  # only menus need it, and `expect` would never answer
    keys = KeyBindings()
    keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
    return PromptSession(history=history, output=output, key_bindings=keys, enable_suspend=True)
