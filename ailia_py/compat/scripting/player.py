"""Answers prompts from a script, through the chat format and reply parser that a model's take."""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from ailia_py.chat import ChatFormat, Prompt
from ailia_py.compat.runtime import Capabilities
from ailia_py.compat.scripting.calls import Question
from ailia_py.compat.scripting.lines import ReplyLine
from ailia_py.compat.scripting.script import Script
from ailia_py.compat.scripting.vocabulary import Piece, Vocabulary
from ailia_py.errors import AiliaError, ContextFullError, ScriptError, StateError

if TYPE_CHECKING:
    from ailia_loaders.media import Media
    from ailia_loaders.tokenizer import Tokenizer

__all__ = ["Playback", "check_room", "render", "scripted_chat", "take_line", "vocabulary"]

_IMAGE_TOKENS, _AUDIO_TOKENS_A_SECOND = 256, 25

vocabulary = cache(Vocabulary)


@cache
def scripted_chat() -> ChatFormat:
    return ChatFormat(cast("Tokenizer", vocabulary()))


def render(question: Question, capabilities: Capabilities | None, **options: Any) -> Prompt:
    """The prompt for `question`, with its media checked as a projector of `capabilities` would.

    `options` go to `ChatFormat.prompt`.
    """

    def layout(media: Media) -> Sequence[str | int]:
        tower = "vision" if media.kind == "image" else "audio"
        if not getattr(capabilities, tower):
            raise StateError(f"the scripted projector has no {tower} encoder")
        if media.kind == "image":
            return ["<|image>", _IMAGE_TOKENS]
        return ["<|audio>", math.ceil(media.seconds * _AUDIO_TOKENS_A_SECOND)]

    messages, tools, thinking = question.messages, question.tools, question.thinking
    prompt = scripted_chat().prompt(messages, tools, thinking, capabilities and layout, **options)
    for placed in prompt.media:
        try:
            if placed.media.kind == "image":  # opening it has read only the header
                placed.media.decode()
        except AiliaError as error:
            raise type(error)(f"{placed.where}: {error}") from error
    return prompt


def check_room(tokens: int, n_ctx: int) -> None:
    if tokens >= n_ctx:
        raise ContextFullError(
            f"the prompt has {tokens:,} tokens; a context of {n_ctx:,} "
            "must hold it and at least one more"
        )


def take_line(script: Script, question: Question, tokens: int, n_ctx: int) -> ReplyLine:
    """Use the line that answers `question`, whose prompt is guessed to have `tokens`.

    Raises what the prompt's setter is to fail with.
    """
    with script.lock:
        line = script.find(question)
        if line is None or (line.prompt_tokens is None and line.recording is None):
            check_room(tokens, n_ctx)
        if line is None:
            raise script.unanswered(question)
        script.use(line)
    try:
        check_room(line.prompt_tokens or 0, n_ctx)
        if line.pieces is None and line.failure:
            time.sleep(line.delay)
            raise line.failure.error()
    except AiliaError:
        script.finish(line)
        raise
    return line


class Playback:
    """One play of `line` of `script`, as tokens. `pieces` are those to say, if not its own."""

    def __init__(
        self, script: Script, line: ReplyLine, pieces: Sequence[Piece] | None = None
    ) -> None:
        self.line = line
        self.pause = line.delay + line.token_delay  # before the next token, in seconds
        self._script: Script | None = script
        pieces = (line.pieces or ()) if pieces is None else pieces
        self._pieces: Iterator[Piece] = itertools.cycle(pieces) if line.endless else iter(pieces)

    def next_token(self) -> int | None:
        """None at the end, unless the line ends in a failure."""
        line = self.line
        if (piece := next(self._pieces, None)) is not None:
            self.pause = line.token_delay
            return vocabulary().id_of(piece)
        self.close()
        if line.failure:
            raise line.failure.error()
        if line.recording and not line.recording.finished:
            raise ScriptError(
                f"{line.where}: the recorded app stopped reading this reply after "
                f"{len(line.pieces or ())} tokens, so the rest is unknown"
            )
        return None

    def close(self) -> None:
        script, self._script, self.pause = self._script, None, 0
        if script is not None:
            script.finish(self.line)
