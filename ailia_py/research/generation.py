"""One reply from a loaded model, with whatever hooks and adapters it has."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ailia_py.chat import Content, Event, Message
from ailia_py.engine import Engine, Generation, Sampling
from ailia_py.engine.generation import Finish
from ailia_py.models import Decoder
from ailia_py.projectors import Projector

from .inputs import PromptSource, build_prompt

__all__ = ["Reply", "generate"]


class Reply:
    """A reply so far. Iterating goes on with it, and yields the text that each token adds."""

    def __init__(self, engine: Engine, generation: Generation) -> None:
        self._generation = generation
        self._parser = engine.chat.parser(generation.prompt)
        self._texts = self._run(engine)

    def __iter__(self) -> Iterator[str]:
        return self._texts

    @property
    def ids(self) -> list[int]:
        """The generated tokens, without the stop token."""
        return self._generation.tokens

    @property
    def message(self) -> Message:
        """With the thought and the tool calls, ready to be added to the history."""
        return self._parser.partial_reply()

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def finish(self) -> Finish | None:
        """Why it ended: "stop", "length" or "context". None until then."""
        return self._generation.finish

    def __repr__(self) -> str:
        return f"Reply(text={self.text!r}, finish={self.finish!r})"

    def _run(self, engine: Engine) -> Iterator[str]:
        for token in engine.stream(self._generation):
            yield _content(self._parser.feed(token))
        if held := _content(self._parser.finish()):
            yield held


def generate(
    model: Decoder,
    prompt: PromptSource,
    projector: Projector | None = None,
    *,
    max_tokens: int | None = 256,
    sampling: Sampling | None = None,
    tools: Sequence[Any] = (),
    thinking: bool = False,
    stream: bool = False,
) -> Reply:
    """Answer a list of messages, or continue a text or token ids. Greedy unless told otherwise.

    With `stream`, no token is generated until the reply is iterated over.
    """
    engine = Engine(model, projector, threads=torch.get_num_threads())
    generation = engine.submit(
        build_prompt(engine, prompt, tools, thinking),
        sampling or Sampling(temperature=0),
        max_tokens=max_tokens,
    )
    reply = Reply(engine, generation)
    if not stream:
        list(reply)
    return reply


def _content(events: list[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, Content))
