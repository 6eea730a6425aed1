"""Chats as ids and labels: each reply behind the very prompt that the runtime builds for it."""

import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ailia_loaders.media import Media
from ailia_py.chat import ChatFormat, Layout, Message, Tool
from ailia_py.chat.formats import ReplyFormat
from ailia_py.errors import AiliaError, ContextFullError, InvalidInputError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.projectors import Projector

from .chat_files import ChatSource, Entry, read_entries
from .layouts import Chat, Turn, read_chat, read_tools

__all__ = ["IGNORED", "Example", "Labeller", "label_chats"]

IGNORED = -100  # PyTorch's `ignore_index`
_PROBLEMS_SHOWN = 5
_INLINE_THOUGHT = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)


class Example(NamedTuple):
    """One sequence to learn from. As in transformers, a label stands at its own token's place."""

    input_ids: list[int]  # negative at media
    labels: list[int]  # -100 wherever the model generates nothing
    media: list[Media]  # in the order of their embeddings
    where: str  # its chat: "chats.jsonl, line 7"


def label_chats(
    model: Decoder,
    chats: ChatSource,
    projector: Projector | None = None,
    *,
    tools: Sequence[Any] = (),
    thinking: bool | None = None,
    chat_template: str | None = None,
    n_ctx: int = 0,
    skip_bad: bool = False,
) -> list[Example]:
    """The ids and labels with which `model` learns every reply of the assistant in `chats`.

    A reply's labels are the tokens that the model must generate after the runtime's prompt for it,
    with the one that stops it. A chat gives one example, or more where the template rewrites
    earlier turns.

    `chats`: a JSONL or JSON file, a list of chats, or one list of messages.
    `projector`: lays out images and audio. It encodes none.
    `tools`: offered in every chat that has none of its own.
    `thinking`: on or off for all replies; off leaves their thoughts out. None follows the chats.
    `chat_template`: Jinja source, in place of the file's own.
    `n_ctx`: the most tokens in an example; 0 is the model's context. Nothing is ever cut.
    `skip_bad`: warn of a chat that cannot be used and leave it out, instead of raising.
    """
    labeller = Labeller(model, projector, tools, thinking, chat_template, n_ctx)
    labelled = labeller.label_all(read_entries(chats), skip_bad)
    return [example for _, _, examples in labelled for example in examples]


class Labeller:
    def __init__(
        self,
        model: Decoder,
        projector: Projector | None,
        tools: Sequence[Any],
        thinking: bool | None,
        chat_template: str | None,
        n_ctx: int,
    ) -> None:
        self.chat = ChatFormat(model.tokenizer, chat_template)
        self.chat.template_variables()  # a missing or broken template is no chat's fault
        if thinking and not self.chat.supports_thinking:
            raise UnsupportedError(f"{model.path.name} has no way of writing a thought")
        if n_ctx < 0:
            raise InvalidInputError(f"n_ctx must not be negative: {n_ctx}")
        if projector is not None:
            projector.check_suits(model)
        self._layout: Layout | None = None if projector is None else projector.layout
        self._tools, self._thinking = read_tools(tools), thinking
        self._n_ctx = n_ctx or model.config.context_length

    def label_all(
        self, entries: Iterable[Entry], skip_bad: bool
    ) -> Iterator[tuple[Entry, Chat, list[Example]]]:
        """Raises at the end, so that one run names all the chats that need mending."""
        problems: list[str] = []
        usable = False
        for entry in entries:
            try:
                if entry.problem:
                    raise InvalidInputError(entry.problem)
                chat = self.complete(read_chat(entry.value, entry.folder))
                examples = self.label(chat, entry.where)
            except AiliaError as error:
                problems.append(f"{entry.where}: {error}")
            else:
                usable = True
                yield entry, chat, examples
        if problems and not (skip_bad and usable):
            raise InvalidInputError(_summary(problems, usable))
        for problem in problems:
            warnings.warn(f"left out {problem}", stacklevel=2)

    def complete(self, chat: Chat) -> Chat:
        """`chat` with what the caller has set for all."""
        thinking = chat.thinking if self._thinking is None else self._thinking
        return replace(chat, tools=chat.tools or self._tools, thinking=thinking)

    def label(self, chat: Chat, where: str) -> list[Example]:
        format = self.chat.reply_format(chat.tools)
        turns = [_with_thought(turn, format, chat.thinking) for turn in chat.turns]
        turns = _one_call_a_reply(turns) if format.call_ends_reply else turns
        messages = [turn.message for turn in turns]
        examples: list[Example] = []
        for index, turn in enumerate(turns):
            if not turn.trained:
                continue
            thinking = _round_thinks(messages, index) if chat.thinking is None else chat.thinking
            prompt = self.chat.prompt(
                messages[:index] or [Message("user")],  # a greeting answers an empty question
                chat.tools,
                thinking and format.thought is not None,
                self._layout,
                template_kwargs=chat.template_kwargs,
            )
            _check_reply(turn, format, chat.tools)
            try:
                reply = self.chat.reply_ids(prompt, turn.message)
            except InvalidInputError as error:
                raise InvalidInputError(f"{turn.where}: {error}") from None
            if len(ids := prompt.ids + reply) > self._n_ctx:
                raise ContextFullError(
                    f"it has {len(ids):,} tokens by the end of {turn.where}, "
                    f"and the limit (n_ctx) is {self._n_ctx:,}"
                )
            media = [placed.media for placed in prompt.media]
            known = (
                examples.pop().labels
                if examples and _goes_on(examples[-1], prompt.ids, media)
                else []
            )
            labels = known + [IGNORED] * (len(prompt.ids) - len(known)) + reply
            examples.append(Example(ids, labels, media, where))
        if not examples:
            raise InvalidInputError("it has no reply of the assistant's to learn")
        return examples


def _goes_on(earlier: Example, ids: list[int], media: list[Media]) -> bool:
    """Whether a prompt begins with all of `earlier`, so that one pass serves both."""
    return (
        ids[: len(earlier.input_ids)] == earlier.input_ids
        and media[: len(earlier.media)] == earlier.media
    )


def _with_thought(turn: Turn, format: ReplyFormat, thinking: bool | None) -> Turn:
    """Data sets write `<think>` in the text, whatever marks a thought for this model."""
    message = turn.message
    if message.role != "assistant":
        return turn
    found = _INLINE_THOUGHT.match(message.text)
    if found and (format.thought or thinking is False) and not message.media:
        thought = "\n\n".join(filter(None, [message.reasoning, found[1].strip()]))
        message = replace(message, parts=(message.text[found.end() :],), reasoning=thought)
    if thinking is False or not message.reasoning.strip():
        message = replace(message, reasoning="")
    return replace(turn, message=message)


def _round_thinks(messages: Sequence[Message], index: int) -> bool:
    """Thinking is set with a question, and holds through all the calls that answer it."""
    for others in (reversed(messages[:index]), messages[index:]):
        for message in others:
            if message.role == "user":
                break
            if message.reasoning:
                return True
    return False


def _check_reply(turn: Turn, format: ReplyFormat, tools: Sequence[Tool]) -> None:
    message = turn.message
    if not (message.text.strip() or message.tool_calls or message.media):
        problem = "it has no text and no call; give it a weight of 0, or remove it"
    elif message.reasoning and format.thought is None:
        problem = "it has a thought, and this model writes none; turn thinking off to leave it out"
    elif message.tool_calls and not tools:
        problem = "it calls a function, and the chat has no `tools`"
    else:
        return
    raise InvalidInputError(f"{turn.where}: {problem}")


def _one_call_a_reply(turns: Sequence[Turn]) -> list[Turn]:
    """Parallel calls become a reply each, behind the result of the one before."""
    spread: list[Turn] = []
    for index, turn in enumerate(turns):
        message = turn.message
        if message.role == "tool":
            continue
        if not message.tool_calls:
            spread.append(turn)
            continue
        results = {}
        for later in turns[index + 1 :]:
            if later.message.role == "assistant":
                break
            results[later.message.tool_call_id] = later
        for number, call in enumerate(message.tool_calls):
            single = replace(Message("assistant") if number else message, tool_calls=(call,))
            spread.append(replace(turn, message=single))
            if call.id in results:
                spread.append(results[call.id])
            elif turn.trained and number + 1 < len(message.tool_calls):
                raise InvalidInputError(
                    f"{turn.where}: this model makes one call at a time, "
                    f"so the result of {call.name!r:.80} is needed before its next"
                )
    return spread


def _summary(problems: list[str], usable: bool) -> str:
    shown = "\n".join(f"{problem.rstrip('.')}." for problem in problems[:_PROBLEMS_SHOWN])
    more = len(problems) - _PROBLEMS_SHOWN
    lines = [shown, *([f"And {more:,} more."] if more > 0 else [])]
    if usable:
        which = "it" if len(problems) == 1 else f"these {len(problems):,} chats"
        lines.append(f"Mend {which}, or leave {which.split()[0]} out with --skip-bad.")
    return "\n".join(lines)
