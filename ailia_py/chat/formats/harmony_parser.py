"""Reads a Harmony reply, in which a header, not a marker, says what each message is."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING

from ailia_py.chat.formats.base import ReplyFormat
from ailia_py.chat.formats.harmony import CHANNEL, END, MESSAGE, START
from ailia_py.chat.formats.reply import ReplyParser, State
from ailia_py.chat.messages import Message
from ailia_py.chat.prompt import Prompt
from ailia_py.errors import ReplyParseError

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["HarmonyParser"]

_BETWEEN_MESSAGES = "\n\n"


class HarmonyParser(ReplyParser):
    """`analysis` is thought, and a message to a function is a call. All else is content."""

    def __init__(self, tokenizer: Tokenizer, format: ReplyFormat, prompt: Prompt) -> None:
        super().__init__(tokenizer, format, prompt)
        self.channel, self.recipient = "final", ""  # of the latest message
        self.has_ended_message = False
        # SentencePiece puts a space behind every marker, which is no part of a message.
        self.pads_markers = tokenizer.decode(tokenizer.encode(f"{END}a"), special=True) != f"{END}a"
        self._header: list[str] = []
        self._is_first_character = False
        self._gap = ""  # goes before this message's text, if it has any
        if not (prompt.raw or prompt.continued or prompt.ids[-1] == format.marker_ids[MESSAGE]):
            self.state = "header"

    def exits(self) -> dict[str, State]:
        counted = () if self._prompt.raw or self.state == "call" else self._format.marker_ids
        return dict.fromkeys(counted, "header")

    def reply(self) -> Message:
        if self.state == "header" and CHANNEL in self._header:
            raise ReplyParseError("the reply stops inside a message's header")
        return super().reply()

    def _take(self, item: str) -> None:
        if self._prompt.raw or self.state == "call":
            super()._take(item)
        elif self.state == "header":
            self._read_header(item)
        elif item in (END, START, CHANNEL):
            self._enter("header")
            self._header, self.has_ended_message = [item] * (item != END), True
        elif len(item) == 1:
            is_padding = self._is_first_character and self.pads_markers and item == " "
            self._is_first_character = False
            if not is_padding:
                for character in self._gap + item:
                    self._write(character)
                self._gap = ""

    def _read_header(self, item: str) -> None:
        header = self._header
        if item == MESSAGE:
            self._open("".join(header))
        elif item == END:
            header.clear()
        elif header or not item.isspace():
            header.append(item)
            # A model that writes no header at all is answering.
            if len(header[0]) == 1 and len(header) <= 3 and not "to=".startswith("".join(header)):
                self._open("")
                for each in header:
                    self._take(each)

    def _open(self, header: str) -> None:
        channel = re.search(rf"{re.escape(CHANNEL)}\s*([a-z]*)", header)
        self.channel, self.recipient = channel[1] if channel else "final", self._recipient(header)
        self._header, self._is_first_character = [], True
        if self.recipient and self._prompt.tools:
            self._reader.start_call(self.recipient)
            self._enter("call")
            self._gap = _BETWEEN_MESSAGES * self.has_content
        elif self.channel == "analysis":
            self._enter("thought")
            self._gap = _BETWEEN_MESSAGES * self._has_reasoning
        else:
            self._enter("content")
            self._gap = _BETWEEN_MESSAGES * self.has_content

    def _recipient(self, header: str) -> str:
        """It stands before the channel or behind it, and a content type may follow it."""
        markers = "|".join(map(re.escape, self._format.marker_ids))
        found = re.search(rf"\bto=(?:functions\.)?(.+?)(?:{markers}|\Z)", header, re.DOTALL)
        if not found:
            return ""
        text, names = found[1], {tool.name for tool in self._prompt.tools}
        readings = (text, text.removesuffix(" "), text.removesuffix(" json"))
        return next((x for x in readings if x in names), text.strip().partition(" ")[0])
