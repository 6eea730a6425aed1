"""A model's way of chatting: the prompt for a history, and its reply's parser and constraint."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats import ReplyFormat, pick_format
from ailia_py.chat.formats.reply import ReplyParser
from ailia_py.chat.grammar.constraint import Constraint
from ailia_py.chat.grammar.grammars import Grammars
from ailia_py.chat.json_input import checked_text
from ailia_py.chat.messages import Message
from ailia_py.chat.prompt import MEDIA_ID, Layout, PlacedMedia, Prompt
from ailia_py.chat.templates.renderer import Renderer
from ailia_py.chat.tools import ResponseFormat, Tool
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError

if TYPE_CHECKING:
    from ailia_loaders.media import Media
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["ChatFormat"]

_LARGE_GRAMMAR = 50_000  # characters


class ChatFormat:
    """`template` is Jinja source that replaces the file's own. Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = tokenizer.chat_template if template is None else template
        self.format: ReplyFormat = pick_format(self.template or "", tokenizer)
        self._grammars = Grammars(tokenizer, self.format)
        self._checked_tools: tuple[Tool, ...] = ()

    @property
    def supports_thinking(self) -> bool:
        return self.format.thought is not None

    @cached_property
    def _renderer(self) -> Renderer:
        if not self.template:
            raise UnsupportedError(
                "the model file has no chat template; pass one with --chat-template"
            )
        return Renderer(self.template, self.tokenizer, self.format)

    def check_tools(self, tools: Sequence[Tool]) -> None:
        """Refuse tools that are sound one by one, but together too large for one grammar."""
        if tools and tuple(tools) != self._checked_tools:
            grammar = self.format.call_grammar(tools, several=True)
            if len(grammar) > _LARGE_GRAMMAR:  # only compiling it tells
                self._grammars.matcher(grammar)
            self._checked_tools = tuple(tools)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        thinking: bool = False,
        layout: Layout | None = None,
    ) -> Prompt:
        """The prompt for the reply to `messages`, offering `tools`, with `thinking` on or off.

        `layout` is the projector's, if one is open.
        """
        if not messages:
            raise InvalidInputError("messages must not be empty")
        self.check_tools(tools)
        media = _lay_out(messages, layout)
        renderer = self._renderer
        text = renderer.render(messages, tools, thinking)
        pending, *pieces = re.split(renderer.media_pattern, text)
        if sorted(map(int, pieces[::2])) != list(range(len(media))):
            raise InvalidInputError("the chat template drops or repeats a message that has media")

        ids: list[int] = []
        placed = []
        for index, after in zip(pieces[::2], pieces[1::2], strict=True):
            item, entries, where = media[int(index)]
            positions: list[int] = []
            for entry in entries:
                if isinstance(entry, str):
                    pending += entry
                else:
                    self._extend(ids, pending)
                    positions += range(len(ids), len(ids) + entry)
                    ids += [MEDIA_ID] * entry
                    pending = ""
            placed.append(PlacedMedia(item, positions, where))
            pending += after
        self._extend(ids, pending)
        if not ids:
            raise InvalidInputError("the chat template writes nothing for these messages")
        return Prompt(ids, placed, tuple(tools), thinking, self.format.opens_thought(text))

    def raw_prompt(self, source: str | Sequence[int], add_bos: bool = True) -> Prompt:
        """`source`, a text or ids, to be continued without the template.

        Spellings of special tokens count. `add_bos` puts BOS first if the model wants one.
        """
        if isinstance(source, str):
            ids = self.tokenizer.encode(checked_text(source, "the prompt"))
        else:
            ids = [int(token) for token in source]
            size = len(self.tokenizer)
            if bad := [token for token in ids if not 0 <= token < size]:
                raise InvalidInputError(f"token id {bad[0]} is not in the vocabulary of {size:,}")
        if add_bos:
            ids = self._one_bos(ids, wanted="bos_token" in (self.template or ""))
        if not ids:
            raise InvalidInputError("the prompt is empty")
        return Prompt(ids, raw=True)

    def parser(self, prompt: Prompt) -> ReplyParser:
        """A new parser for one reply to `prompt`."""
        return ReplyParser(self.tokenizer, self.format, prompt)

    def constraint(
        self,
        prompt: Prompt,
        tool_choice: Any = "auto",
        parallel_calls: bool = True,
        response_format: ResponseFormat | None = None,
    ) -> Constraint:
        """A new constraint for one reply to `prompt`.

        `tool_choice` is written as for OpenAI. Without `parallel_calls`, a reply has at most one
        call. `response_format` holds the answer to a JSON schema.
        """
        return Constraint(self._grammars, prompt, tool_choice, parallel_calls, response_format)

    def _extend(self, ids: list[int], text: str) -> None:
        new = self.tokenizer.encode_segments(self._renderer.shield.segments(text))
        ids += new if ids else self._one_bos(new)

    def _one_bos(self, ids: list[int], wanted: bool = False) -> list[int]:
        bos = self.tokenizer.bos_id
        written = next((i for i, token in enumerate(ids) if token != bos), len(ids))
        if bos is not None and (written or wanted or self.tokenizer.add_bos):
            return [bos, *ids[written:]]
        return ids


def _lay_out(
    messages: Sequence[Message], layout: Layout | None
) -> list[tuple[Media, Sequence[str | int], str]]:
    media = []
    for index, message in enumerate(messages):
        for number, item in enumerate(message.media):
            where = f"messages[{index}], media item {number}"
            if layout is None:
                raise StateError(f"{where}: {item.kind} needs a multimodal projector; none is open")
            try:
                media.append((item, layout(item), where))
            except (StateError, InvalidInputError) as error:
                raise type(error)(f"{where}: {error}") from error
    return media
