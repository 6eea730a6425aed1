"""What a reply format says: how tools reach the model, and how its calls are written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.call_reader import CallReader, Reading
from ailia_py.chat.grammar.lark import literal
from ailia_py.chat.templates.shield import Shield
from ailia_py.chat.tools import Tool

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["HIGH_EFFORTS", "ReplyFormat", "Turn", "one_call_a_turn"]

Turn = dict[str, Any]  # a message as a template sees it
HIGH_EFFORTS = ("high", "xhigh", "max")


class ReplyFormat(ABC):
    name: str
    call: tuple[str, str]  # the markers around a call; "" where the call's own syntax ends it
    other_openers: tuple[str, ...] = ()  # texts that the same stretch may follow
    inner_markers: tuple[str, ...] = ()  # tokens inside a call
    call_is_whole_reply = False  # one call at most, and none after content
    call_ends_reply = False  # so a reply has one call at most
    call_ends_thought = False  # a call's opener counts inside a thought
    thought: tuple[str, str] | None = None
    thought_label = ""  # follows a thought's opener, and is no part of the thought
    thought_padding = ("", "", "")  # what models write before a thought, behind it, and once closed
    efforts: Mapping[str, str] = {}  # the template's word for each of OpenAI's reasoning efforts
    quote: str | None = None  # the token around raw strings
    markers_count_anywhere = False  # also with no tools set, and after content or inside a thought
    tools_variable = "tools"  # what the template calls them
    typed_media = True  # whether images go to the template as typed parts, if it takes them
    result: tuple[str, str] | None = None  # the markers around a result that its media follow

    def __init__(self, template: str, tokenizer: Tokenizer) -> None:
        markers = [*self.call, *(self.thought or ()), *self.inner_markers, self.quote]
        self.marker_ids = {
            text: token
            for text in filter(None, markers)
            if (token := tokenizer.token_id(text)) is not None
        }

    @staticmethod
    @abstractmethod
    def fits(template: str, tokenizer: Tokenizer) -> bool: ...

    @abstractmethod
    def adapt(
        self, turns: list[Turn], tools: Sequence[Tool], shield: Shield
    ) -> tuple[list[Turn], list[Any]]:
        """The template's `messages` and `tools`. The turns are shielded already; tools are not."""

    @abstractmethod
    def repair(self, text: str, thinking: bool) -> str:
        """The rendered prompt, with the template's known slips put right."""

    @abstractmethod
    def read_calls(self, reader: CallReader, tools: Sequence[Tool]) -> Reading[None]:
        """Read what follows a call's opener, up to and including its closer."""

    @abstractmethod
    def call_grammar(self, tools: Sequence[Tool], several: bool) -> str:
        """The same stretch as a Lark grammar. `several` says whether more calls may follow."""

    def opens_thought(self, prompt: str) -> bool:
        if self.thought is None:
            return False
        return prompt.rstrip().endswith((self.thought[0] + self.thought_label).rstrip())

    def written_thought(self, text: str) -> str:
        """The thought `text` as the model writes it, up to where its answer begins."""
        assert self.thought is not None
        (opener, closer), (before, behind, after) = self.thought, self.thought_padding
        return f"{opener}{self.thought_label}{before}{text}{behind}{closer}{after}"

    def symbol(self, marker: str) -> str:
        """A marker, in Lark."""
        return f"<[{self.marker_ids[marker]}]>" if marker in self.marker_ids else literal(marker)


def one_call_a_turn(turns: list[Turn]) -> list[Turn]:
    """For templates that show a turn's first call only: calls alternate with their results."""
    adapted: list[Turn] = []
    unanswered: dict[str, Turn] = {}
    for turn in turns:
        if turn["role"] == "tool":
            if (asking := unanswered.pop(turn["tool_call_id"], None)) is not None:
                adapted.append(asking)
        else:
            adapted += unanswered.values()
            unanswered = {
                call["id"]: ({"role": "assistant", "content": ""} if index else turn)
                | {"tool_calls": [call]}
                for index, call in enumerate(turn.get("tool_calls", ()))
            }
        if "tool_calls" not in turn:
            adapted.append(turn)
    return [*adapted, *unanswered.values()]
