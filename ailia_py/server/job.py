"""A checked request on its way through the engine."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .choice import Choice, Delta
from .errors import ApiError
from .requests import Request
from .writer import Json, Writer

if TYPE_CHECKING:
    from ailia_py.engine import Engine, Generation

__all__ = ["Job"]

# Sending takes a core from the kernels for a moment, so a fast model's deltas go out in groups.
_SECONDS_BETWEEN_WAKES = 0.05


@dataclass(eq=False)
class Job:
    """The dispatcher's thread writes it. Another may read it, and set `abandoned`.

    `deltas` only grows, and is complete once `done` is set.
    """

    request: Request
    shape: Writer
    choices: list[Choice]  # `request.n` in a row for each prompt
    prompt_field: str
    max_tokens: int | None
    top_logprobs: int | None

    deltas: list[Delta] = field(default_factory=list)
    error: ApiError | None = None
    done: bool = False
    abandoned: bool = False
    first_token_time: float | None = None
    wake: Callable[[], object] = lambda: None  # called when done, and when a stream has more

    running: dict[Choice, Generation] = field(default_factory=dict)
    _started: int = 0
    _notified: int = 0  # of the deltas
    _next_wake: float = 0

    ignored: list[str] = field(default_factory=list, kw_only=True)  # of the request's fields
    adapter: str | None = field(default=None, kw_only=True)  # one of the engine's

    @property
    def wants_slot(self) -> bool:
        return self._started < len(self.choices) and not self.done

    @property
    def has_media(self) -> bool:
        return any(choice.prompt.media for choice in self.choices)

    def start(self, engine: Engine, free_slots: int) -> int:
        """Submit the next choices to `engine`, at most `free_slots`, and return how many."""
        before = self._started
        for choice in self.choices[before : before + free_slots]:
            first = self.choices[choice.index - choice.index % self.request.n]
            if choice is not first and not (first.tokens or first.finish):
                break  # soon the prompt is cached, and can be copied rather than computed again
            self.running[choice] = engine.submit(
                choice.prompt,
                choice.sampling,
                max_tokens=self.max_tokens,
                constraint=choice.constraint,
                top_logprobs=self.top_logprobs,
                score_prompt=bool(choice.echo_offsets),
                adapter=self.adapter,
            )
            self._started += 1
            self.deltas += choice.start()
        if self._started and not before:
            self._notify()
        return self._started - before

    def collect(self, engine: Engine) -> None:
        """Read what the last step of `engine` has added."""
        for choice, generation in list(self.running.items()):
            if generation.tokens and self.first_token_time is None:
                self.first_token_time = time.monotonic()
            self.deltas += choice.read(generation)
            if choice.finish:
                del self.running[choice]
        if not self.running and self._started == len(self.choices):
            self.end(engine)
        elif len(self.deltas) > self._notified and (now := time.monotonic()) >= self._next_wake:
            self._next_wake = now + _SECONDS_BETWEEN_WAKES
            self._notify()

    def end(self, engine: Engine, error: ApiError | None = None) -> None:
        """Free the job's slots in `engine`, and mark it done; as failed, with an `error`."""
        for generation in self.running.values():
            engine.cancel(generation)
        self.running.clear()
        self.error, self.done = error and self.shape.reworded(error), True
        self.wake()

    def usage(self) -> Json:
        """As OpenAI counts it: each prompt once, however many choices it has."""
        firsts = self.choices[: self._started : self.request.n]
        prompt = sum(len(choice.prompt.ids) for choice in firsts)
        cached = sum(choice.usage.cached_tokens for choice in firsts)
        completion = sum(choice.tokens for choice in self.choices)
        reasoning = sum(choice.reasoning_tokens for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        }

    def response(self) -> Any:
        """The whole response of a job that is done. Raises the error of one that failed."""
        if self.error is not None:
            raise self.error
        return self.shape.response(self)

    def _notify(self) -> None:
        self._notified = len(self.deltas)
        if self.request.stream:
            self.wake()
