"""One reply from a loaded model, with whatever hooks and adapters it has."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from ailia_py.chat import Message
from ailia_py.engine import Engine, Generation, Sampling
from ailia_py.engine import Reply as EngineReply
from ailia_py.engine.generation import Finish
from ailia_py.models import Decoder
from ailia_py.projectors import Projector

from .inputs import PromptSource, build_prompt

__all__ = ["Reply", "generate"]


class Reply:
    """A reply so far. Iterating goes on with it, and yields the text that each token adds."""

    def __init__(
        self, engine: Engine, generation: Generation, stop: str | Iterable[str] = ()
    ) -> None:
        self._reply = EngineReply(engine, generation, stop)
        self._texts = (each.text for each in self._reply if each.finish is None or each.text)

    def __iter__(self) -> Iterator[str]:
        return self._texts

    @property
    def ids(self) -> list[int]:
        """The generated tokens, without the stop token."""
        return self._reply.tokens

    @property
    def message(self) -> Message:
        """With the thought and the tool calls, ready to be added to the history."""
        return self._reply.message

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def finish(self) -> Finish | None:
        """Why it ended: "stop", "length" or "context". None until then."""
        return self._reply.finish or self._reply.generation.finish

    def __repr__(self) -> str:
        return f"Reply(text={self.text!r}, finish={self.finish!r})"


def generate(
    model: Decoder,
    prompt: PromptSource,
    projector: Projector | None = None,
    *,
    max_tokens: int | None = 256,
    stop: str | Iterable[str] = (),
    sampling: Sampling | None = None,
    tools: Sequence[Any] = (),
    thinking: bool = False,
    stream: bool = False,
) -> Reply:
    """Let `model` answer a `prompt` of messages, or continue one that is a text or token ids.

    Several threads may call it on one model; they take turns a step at a time.

    `projector`: encodes the images and audio in the messages.
    `max_tokens`: the longest reply; None is the rest of the context.
    `stop`: one string or several. The text ends before the first that it spells.
    `sampling`: how tokens are drawn; greedy by default. Calls with one seed, as the default
    `Sampling` has, give one text; with `seed=None` they differ, and follow `torch.manual_seed`.
    `tools`, `thinking`: OpenAI-style tool definitions, and whether the model may think first.
    `stream`: generate no token until the reply is iterated over.
    """
    engine = Engine(model, projector, threads=torch.get_num_threads())
    generation = engine.submit(
        build_prompt(engine, prompt, tools, thinking),
        sampling or Sampling(temperature=0),
        max_tokens=max_tokens,
    )
    reply = Reply(engine, generation, stop)
    if not stream:
        list(reply)
    return reply
