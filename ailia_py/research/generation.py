"""Replies from a loaded model, with whatever hooks and adapters it has."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ailia_py.chat import Message
from ailia_py.engine import Engine, Generation, Sampling
from ailia_py.engine import Reply as EngineReply
from ailia_py.engine.generation import Finish
from ailia_py.engine.stop_strings import StopFilter
from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder
from ailia_py.projectors import Projector

from .batches import engine_for, is_batch, naming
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
    def logprobs(self) -> list[float]:
        """The natural log-probability of each of `ids`, if asked for.

        They are from the model's own logits, before any bias, penalty, mask or temperature.
        """
        return [each.chosen for each in self._reply.generation.logprobs[: len(self.ids)]]

    @property
    def top_logprobs(self) -> list[dict[int, float]]:
        """At each of `ids`, the likeliest ids with their log-probabilities, best first."""
        return [dict(each.top) for each in self._reply.generation.logprobs[: len(self.ids)]]

    @property
    def stop_logprob(self) -> float | None:
        """That of the stop token, if one has ended the reply and `logprobs` were asked for."""
        found = self._reply.generation.stop_logprobs
        ended = self._reply.finish and self._reply.stop_string is None
        return found[1].chosen if found and ended else None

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
    sampling: Sampling | Sequence[Sampling] | None = None,
    tools: Sequence[Any] = (),
    thinking: bool = False,
    stream: bool = False,
    logprobs: bool = False,
    top_logprobs: int = 0,
    batch_size: int | None = None,
) -> Any:
    """Let `model` answer a `prompt` of messages, or continue one that is a text or token ids.

    Returns a `Reply`. A list of prompts is a batch, and gives a list of the replies that each
    would get alone. Several threads may call it on one model; they take turns a step at a time.

    `projector`: encodes the images and audio in the messages.
    `max_tokens`: the longest reply; None is the rest of the context.
    `stop`: one string or several. The text ends before the first that it spells.
    `sampling`: how tokens are drawn, for all prompts or as a list for each; greedy by default.
    Replies with one seed, as the default `Sampling` has, give one text for one prompt; with
    `seed=None` they differ, and follow `torch.manual_seed`.
    `tools`, `thinking`: OpenAI-style tool definitions, and whether the model may think first.
    `stream`: generate no token until a reply is iterated over.
    `logprobs`, `top_logprobs`: keep each token's log-probability; and so many alternatives too.
    `batch_size`: how many replies share a step; by default 16, or 1 while the model has a hook.
    """
    many = is_batch(prompt)
    sources = list(prompt) if many else [prompt]
    samplings = _for_each(sampling or Sampling(temperature=0), len(sources))
    if logprobs not in (False, True):
        raise InvalidInputError(f"logprobs is True or False; did you mean top_logprobs={logprobs}?")
    stops = StopFilter(stop).stops  # an iterator would serve only the first reply
    engine = engine_for(model, projector, len(sources), batch_size)
    top = top_logprobs if logprobs or top_logprobs else None
    replies = []
    for index, (source, own) in enumerate(zip(sources, samplings, strict=True)):
        with naming("prompt", index if many else None):
            built = build_prompt(engine, source, tools, thinking)
            generation = engine.submit(built, own, max_tokens=max_tokens, top_logprobs=top)
        replies.append(Reply(engine, generation, stops))
    if not stream:
        _read_together(engine, [each._reply for each in replies])
        engine.clear_cache()  # the replies keep the engine alive
    return replies if many else replies[0]


def _for_each(sampling: Sampling | Sequence[Sampling], count: int) -> Sequence[Sampling]:
    if isinstance(sampling, Sampling):
        return [sampling] * count
    if not isinstance(sampling, Sequence) or len(sampling) != count:
        raise InvalidInputError(f"sampling must be a Sampling, or a list of {count}: one a prompt")
    return sampling


def _read_together(engine: Engine, replies: list[EngineReply]) -> None:
    """All that are running are read after each step, since only that finds their stop strings."""
    readers = {reply.generation: reply for reply in replies}
    for reply in replies:
        while reply.finish is None:
            reply.read()
            for generation in engine.running:
                readers[generation].poll()
