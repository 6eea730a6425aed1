"""A model's way of chatting: the prompt for a history, and its reply's parser and constraint."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats import ReplyFormat, pick_format
from ailia_py.chat.formats.harmony import Harmony
from ailia_py.chat.formats.reply import ReplyParser
from ailia_py.chat.grammar.constraint import Constraint
from ailia_py.chat.grammar.grammars import Grammars
from ailia_py.chat.grammar.harmony_constraint import HarmonyConstraint
from ailia_py.chat.json_input import checked_text, plain_json
from ailia_py.chat.messages import Message
from ailia_py.chat.prompt import MEDIA_ID, Layout, PlacedMedia, Prompt
from ailia_py.chat.reply_writer import ReplyWriter
from ailia_py.chat.templates.renderer import Renderer
from ailia_py.chat.tools import ResponseFormat, Tool
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError

if TYPE_CHECKING:
    from ailia_loaders.media import Media
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["ChatFormat"]

_LARGE_GRAMMAR = 50_000  # characters
_NO_CALLS = "Answer in plain words. No function can be called now."


class ChatFormat:
    """`template` is Jinja source that replaces the file's own. Safe to share between threads.

    A file's `tool_use` template, and its reply format, serve the prompts that offer tools.
    """

    def __init__(self, tokenizer: Tokenizer, template: str | None = None) -> None:
        self.tokenizer = tokenizer
        self.template = tokenizer.chat_template if template is None else template
        self.format: ReplyFormat = pick_format(self.template or "", tokenizer)
        self._grammars = Grammars(tokenizer, self.format)
        self._constraint = HarmonyConstraint if isinstance(self.format, Harmony) else Constraint
        self._checked_tools: tuple[Tool, ...] = ()
        tool_use = tokenizer.chat_templates.get("tool_use") if template is None else None
        self._tool_use = ChatFormat(tokenizer, tool_use) if tool_use else None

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

    def template_variables(self, tools: Sequence[Tool] = ()) -> frozenset[str]:
        """What `template_kwargs` can set in a prompt that offers `tools`."""
        return self._for_tools(tools)._renderer.variables

    def check_tools(self, tools: Sequence[Tool]) -> None:
        """Refuse tools that are sound one by one, but together too large for one grammar."""
        if tools and self._tool_use:
            self._tool_use.check_tools(tools)
        elif tools and tuple(tools) != self._checked_tools:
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
        *,
        tool_choice: Any = "auto",
        response_format: ResponseFormat | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """The prompt for the reply to `messages`, offering `tools`, with `thinking` on or off.

        `layout` is the projector's, if one is open. `tool_choice` and `response_format` are those
        that `constraint` will get: the model is shown the format, and no tools if it may call none.
        With `continue_final_message`, the reply goes on from the assistant's last message.
        `reasoning_effort`, in OpenAI's words, says how long to think if the template has levels.
        `template_kwargs` are further variables for the template, as JSON values.
        """
        if not messages:
            raise InvalidInputError("messages must not be empty")
        note = "" if response_format is None else _described(response_format)
        if tool_choice == "none":  # shown tools, a model writes call syntax as its answer
            tools = ()
            if not note and any(message.tool_calls for message in messages):
                note = _NO_CALLS
        last = _final_message(messages) if continue_final_message else None
        if last and not (any(last.parts) or last.reasoning):  # the reply begins as any other
            messages, last = messages[:-1] or [Message("user")], None
        variables = plain_json(template_kwargs or {}, "template_kwargs")
        return self._for_tools(tools)._prompt(
            messages, tools, thinking, layout, note, last is not None, reasoning_effort, variables
        )

    def _prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        thinking: bool,
        layout: Layout | None,
        note: str,
        continuing: bool,
        effort: str | None,
        variables: Mapping[str, Any],
    ) -> Prompt:
        self.check_tools(tools)
        media = _lay_out(messages, layout)
        renderer = self._renderer
        text = renderer.render(messages, tools, thinking, note, continuing, effort, variables)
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
                    run = [MEDIA_ID] * entry if isinstance(entry, int) else entry
                    positions += range(len(ids), len(ids) + len(run))
                    ids += run
                    pending = ""
            placed.append(PlacedMedia(item, positions, where))
            pending += after
        self._extend(ids, pending)
        if not ids:
            raise InvalidInputError("the chat template writes nothing for these messages")
        if continuing:
            return Prompt(ids, placed, tuple(tools), thinking, continued=messages[-1].text)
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
            ids = self.with_bos(ids)
        if not ids:
            raise InvalidInputError("the prompt is empty")
        return Prompt(ids, raw=True)

    def with_bos(self, ids: list[int]) -> list[int]:
        """`ids`, behind one BOS if the model wants it."""
        return self._one_bos(ids, wanted="bos_token" in (self.template or ""))

    def parser(self, prompt: Prompt) -> ReplyParser:
        """A new parser for one reply to `prompt`."""
        chat = self._for_tools(prompt.tools)
        return chat._constraint.parser_type(self.tokenizer, chat.format, prompt)

    def reply_ids(self, prompt: Prompt, reply: Message) -> list[int]:
        """The tokens that the model must generate after `prompt` to give `reply`, and its stop.

        Raises `InvalidInputError` if `parser` would read something else from them.
        """
        chat = self._for_tools(prompt.tools)
        writer = ReplyWriter(self.tokenizer, chat.format, chat._renderer, prompt)
        return writer.ids(reply, partial(self.parser, prompt))

    def reply_format(self, tools: Sequence[Tool] = ()) -> ReplyFormat:
        """The format of a reply to a prompt that offers `tools`."""
        return self._for_tools(tools).format

    def constraint(
        self,
        prompt: Prompt,
        tool_choice: Any = "auto",
        parallel_calls: bool = True,
        response_format: ResponseFormat | None = None,
        thinking_budget: int | None = None,
    ) -> Constraint:
        """A new constraint for one reply to `prompt`.

        `tool_choice` is written as for OpenAI. Without `parallel_calls`, a reply has at most one
        call. `response_format` holds the answer to a JSON schema; give it to `prompt` as well.
        After `thinking_budget` tokens of thought, the thought is closed and the answer begins.
        """
        if thinking_budget is not None and thinking_budget < 0:
            raise InvalidInputError(f"thinking_budget must not be negative: {thinking_budget}")
        if response_format is not None and response_format.rules and prompt.tools:
            raise InvalidInputError(
                "a grammar says all that a reply may be, so it can call no tool"
            )
        chat = self._for_tools(prompt.tools)
        make = partial(chat._constraint, chat._grammars, prompt, thinking_budget=thinking_budget)
        if not prompt.continued or response_format is None:
            return make(tool_choice, parallel_calls, response_format)
        if tool_choice not in (None, "auto", "none"):
            raise InvalidInputError("tool_choice asks for a call, but a JSON answer is continued")
        # The answer has begun, so the grammar starts where its text ends.
        constraint = make("none", parallel_calls, response_format)
        for token in self.tokenizer.encode_segments([(prompt.continued, False)]):
            if (allowed := constraint.allowed()) is not None and not allowed[token]:
                wanted = "the grammar" if response_format.rules else "response_format"
                raise InvalidInputError(f"the message to continue does not fit {wanted}")
            constraint.accept(token)
        return constraint

    def _for_tools(self, tools: Sequence[Tool]) -> ChatFormat:
        return self._tool_use if tools and self._tool_use else self

    def _extend(self, ids: list[int], text: str) -> None:
        new = self.tokenizer.encode_segments(self._renderer.shield.segments(text))
        ids += new if ids else self._one_bos(new)

    def _one_bos(self, ids: list[int], wanted: bool = False) -> list[int]:
        bos = self.tokenizer.bos_id
        written = next((i for i, token in enumerate(ids) if token != bos), len(ids))
        if bos is not None and (written or wanted or self.tokenizer.add_bos):
            return [bos, *ids[written:]]
        return ids


def _described(answer: ResponseFormat) -> str:
    if answer.rules:
        return ""
    if answer.schema is None:
        return "Write your answer as a JSON object."
    schema = json.dumps(answer.schema, ensure_ascii=False)
    return f"Write your answer as JSON that fits this schema:\n{schema}"


def _final_message(messages: Sequence[Message]) -> Message:
    if (last := messages[-1]).role != "assistant" or last.tool_calls:
        raise InvalidInputError(
            f"messages[{len(messages) - 1}] cannot be continued: "
            "it must be the assistant's, and have no tool calls"
        )
    return last


def _lay_out(
    messages: Sequence[Message], layout: Layout | None
) -> list[tuple[Media, Sequence[str | int | list[int]], str]]:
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
