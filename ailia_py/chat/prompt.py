"""What the decoder is given: token ids, and the places that media embeddings fill."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ailia_py.chat.tools import Tool

if TYPE_CHECKING:
    from ailia_loaders.media import Media

__all__ = ["MEDIA_ID", "Layout", "PlacedMedia", "Prompt"]

MEDIA_ID = -1
# Marker text, and runs of embeddings: their count, or their own negative ids.
Layout = Callable[["Media"], Sequence[str | int | list[int]]]


@dataclass(frozen=True)
class PlacedMedia:
    media: Media
    positions: list[int]  # where in the prompt each of its embeddings goes
    where: str  # the message and the item, for errors


@dataclass(frozen=True)
class Prompt:
    ids: list[int]  # negative where an embedding goes: MEDIA_ID, or with M-RoPE its place's id
    media: list[PlacedMedia] = field(default_factory=list)
    tools: tuple[Tool, ...] = ()
    thinking: bool = False
    in_thought: bool = False  # the template has already opened a thought
    raw: bool = False  # made without the template, so its reply is all content
    continued: str = ""  # the assistant's text that ends the prompt, for the reply to go on from
