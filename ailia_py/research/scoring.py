"""How likely a model finds given continuations of a prompt."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ailia_py.chat import Prompt
from ailia_py.chat.json_input import checked_text
from ailia_py.engine import Engine, Generation, Sampling
from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder
from ailia_py.projectors import Projector

from .batches import engine_for, is_batch, naming
from .inputs import PromptSource, build_prompt, ids_of

__all__ = ["Score", "score"]


class Score(NamedTuple):
    """One continuation. Log-probabilities are natural, from the model's own logits."""

    ids: list[int]  # the tokens that were scored
    logprobs: list[float]  # of each, given all before it
    top_logprobs: list[dict[int, float]]  # at each, the likeliest ids, best first, if asked for
    is_greedy: bool  # whether each was the likeliest

    @property
    def total(self) -> float:
        """The log-probability of the whole continuation."""
        return math.fsum(self.logprobs)


def score(
    model: Decoder,
    prompt: PromptSource,
    continuations: Any,
    projector: Projector | None = None,
    *,
    top_logprobs: int = 0,
    tools: Sequence[Any] = (),
    thinking: bool = False,
    batch_size: int | None = None,
) -> Any:
    """A `Score` for one continuation of `prompt`, or a list of them for a list of continuations.

    A continuation is a text, in which special tokens may be spelled, or ids. After messages, it
    stands where the reply would. The prompt is computed once, unless the model has a hook.

    A text after a text is tokenized together with it. Where that changes the prompt's last tokens,
    as "is " does before "Paris", all continuations are scored from the first token that any
    changes, so that their totals can be compared. Messages and ids keep their tokens.

    `top_logprobs`: how many alternatives to give at each token.
    `projector`, `tools`, `thinking`, `batch_size`: as for `generate`.
    """
    if is_batch(prompt):
        raise InvalidInputError("score takes one prompt, and any number of its continuations")
    many = is_batch(continuations)
    given = list(continuations) if many else [continuations]
    if top_logprobs < 0:
        raise InvalidInputError(f"top_logprobs must not be negative, but is {top_logprobs}")
    engine, greedy = engine_for(model, projector, len(given), batch_size), Sampling(temperature=0)
    context = replace(build_prompt(engine, prompt, tools, thinking), tools=())  # so no grammar
    wholes = []
    for index, continuation in enumerate(given):
        with naming("continuations", index if many else None):
            wholes.append(replace(context, ids=_joined(engine, prompt, context.ids, continuation)))
            engine.check(wholes[-1], greedy)
    start = min(_shared_length(context.ids, whole.ids[:-1]) for whole in wholes)
    if not start:
        raise InvalidInputError(
            "the prompt ends inside the first token, which nothing predicts; give a longer one"
        )
    if len(wholes) > 1 and not model.watcher.fusion().hooked and engine.parallel > 1:
        _prefill(engine, context, start - 1)
    top = max(top_logprobs, 1)
    generations = [
        engine.submit(whole, greedy, max_tokens=0, top_logprobs=top, score_prompt=start)
        for whole in wholes
    ]
    scores = [_read(engine, each, start, top_logprobs) for each in generations]
    return scores if many else scores[0]


def _joined(engine: Engine, prompt: PromptSource, ids: list[int], continuation: Any) -> list[int]:
    """The tokens of `prompt`, which has these `ids` alone, and of one continuation."""
    if isinstance(continuation, str):
        text = checked_text(continuation, "the continuation")
        if isinstance(prompt, str):
            whole = engine.chat.raw_prompt(prompt + text).ids
        else:
            whole = ids + engine.model.tokenizer.encode_after(ids[-1], text)
    elif (own := ids_of(continuation)) is not None:
        whole = ids + own
    else:
        raise InvalidInputError(
            f"a continuation is a text or ids, or a list of either, not {continuation!r:.60}"
        )
    if whole == ids:
        raise InvalidInputError("the continuation is empty")
    return whole


def _shared_length(first: list[int], second: list[int]) -> int:
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _prefill(engine: Engine, prompt: Prompt, length: int) -> None:
    """Cache that much first. Sequences that start in one step would each compute it."""
    if length and prompt.ids[length] >= 0:
        start = replace(prompt, ids=prompt.ids[:length])
        list(engine.stream(engine.submit(start, Sampling(temperature=0), max_tokens=1)))


def _read(engine: Engine, generation: Generation, start: int, top: int) -> Score:
    list(engine.stream(generation))  # it has no tokens, but may have an error
    found = generation.prompt_logprobs
    return Score(
        generation.prompt.ids[start:],
        [each.chosen for each in found],
        [dict(each.top[:top]) for each in found],
        all(each.chosen >= each.top[0][1] for each in found),
    )
