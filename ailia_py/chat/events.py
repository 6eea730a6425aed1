"""What a reply parser reports, and the fold that turns those reports into a whole reply."""

from collections.abc import Iterable
from dataclasses import dataclass

from ailia_py.chat.messages import Message, ToolCall

__all__ = ["CallArguments", "CallStart", "Content", "Event", "Reasoning", "fold"]


@dataclass(frozen=True)
class Content:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class CallStart:
    index: int
    name: str


@dataclass(frozen=True)
class CallArguments:
    index: int
    text: str  # the next fragment of the call's JSON object


Event = Content | Reasoning | CallStart | CallArguments


def fold(events: Iterable[Event]) -> Message:
    """The assistant message that the events spell, whether or not it is finished."""
    content: list[str] = []
    reasoning: list[str] = []
    calls: list[tuple[str, list[str]]] = []
    for event in events:
        if isinstance(event, CallStart):
            calls.append((event.name, []))
        elif isinstance(event, CallArguments):
            calls[event.index][1].append(event.text)
        else:
            (content if isinstance(event, Content) else reasoning).append(event.text)
    tool_calls = tuple(
        ToolCall(f"call_{index}", name, "".join(fragments))
        for index, (name, fragments) in enumerate(calls)
    )
    return Message("assistant", ("".join(content),), "".join(reasoning), tool_calls)
