"""A history, and its answers streamed to the terminal: the answer on stdout, the rest on stderr."""

import secrets
import sys
import time
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from ailia_loaders.media import Media
from ailia_py.chat import Content, Event, Message, Prompt, Reasoning
from ailia_py.engine import Reply, Sampling
from ailia_py.errors import InvalidInputError, ReplyParseError

from .file_sampling import with_file_sampling
from .media_progress import showing_media_progress
from .options import ModelOptions
from .settings import AnswerSchema, Settings
from .terminal import console, note, printable

__all__ = ["Conversation"]

_MOST_RESERVED = 2048  # tokens for an answer; a small context gives it a quarter


class Conversation:
    """Loads the model of `options`. `max_tokens` and the `stop` strings end each answer.

    `json_schema` is what each answer is held to. A model with no chat template continues each
    text by itself, and has no history.
    """

    def __init__(
        self,
        options: ModelOptions,
        system: str,
        max_tokens: int | None,
        stop: Sequence[str] = (),
        json_schema: AnswerSchema | None = None,
    ) -> None:
        self.engine = options.engine()
        self.options = options = with_file_sampling(options, self.engine.model)
        self.system = system
        self.settings = Settings(
            options.sampling(), max_tokens, tuple(stop), options.thinking, json_schema
        )
        self.history: list[Message] = []  # questions and answers, in pairs
        self.dropped = 0  # of its oldest messages, which the model is no longer shown
        self.attached: list[Media] = []  # for the next question
        self.shows_speeds = True
        self._unanswered: Message | None = None  # the last question, if the history lacks it
        self._cut_off_at = 0  # tokens, if the last answer filled the context
        if system:
            self.require_template("a system prompt")
        if not self.engine.chat.template:
            note("This model has no chat template, so it continues each text as it is given.")
        self.note_if_thinking_is_lacking()

    def require_template(self, purpose: str) -> None:
        if not self.engine.chat.template:
            raise InvalidInputError(
                f"the model has no chat template, which {purpose} needs; "
                "pass one with --chat-template"
            )

    def note_if_thinking_is_lacking(self) -> None:
        if self.settings.thinking and not self.engine.chat.supports_thinking:
            note("This model has no way to think apart from its answer.")

    def takes(self, kind: str) -> bool:
        """Whether the model can be given an "image", or "audio"."""
        self.options.open_projector(self.engine)
        if not (self.engine.chat.template and (projector := self.engine.projector)):
            return False
        return projector.has_vision if kind == "image" else projector.has_audio

    def check(self, media: Media) -> None:
        """Refuse `media` if the model cannot take it."""
        self.require_template("an image" if media.kind == "image" else "audio")
        self.options.require_projector(self.engine).layout(media)

    def attach(self, media: Media) -> None:
        """Add `media` to the next question."""
        self.check(media)
        self.attached.append(media)

    def set_history(self, history: list[Message]) -> None:
        """Go on from `history`. The next question finds out how much of it fits."""
        self.history, self.dropped = history, 0
        self._unanswered, self._cut_off_at = None, 0

    def ask(self, text: str) -> None:
        """Show the answer. The history gains the question once any of its answer has arrived."""
        media, self.attached = self.attached, []
        images = [item for item in media if item.kind == "image"]
        sounds = [item for item in media if item.kind == "audio"]
        text = text.strip() if self.engine.chat.template else text
        question = Message("user", (*images, *filter(None, [text]), *sounds))
        self._unanswered, self._cut_off_at = question, 0
        self._answer(self.history, question, self.settings.sampling)

    def retry(self) -> None:
        """Answer the last question with a new seed. An old answer stays until a new one begins."""
        if self._unanswered:
            earlier, question = self.history, self._unanswered
        elif self.history:
            earlier, question = self.history[:-2], self.history[-2]
        else:
            raise InvalidInputError("there is no question to answer again")
        sampling = replace(self.settings.sampling, seed=secrets.randbelow(1 << 31))
        if sampling.temperature <= 0 or sampling.top_k == 1:
            note("No seed changes an answer at temperature 0 or top_k 1; see /set.")
        else:
            note(f"Again, with seed {sampling.seed}.")
        self._answer(earlier, question, sampling)

    def _answer(self, earlier: list[Message], question: Message, sampling: Sampling) -> None:
        engine, settings, screen = self.engine, self.settings, _Screen()
        answer_format = settings.answer_format
        if engine.chat.template:
            prompt, dropped = self._fitting_prompt(earlier, question)
        else:
            prompt, dropped = engine.chat.raw_prompt(question.text), 0
        constraint = None
        if answer_format:
            constraint = engine.chat.constraint(prompt, response_format=answer_format)

        started = time.perf_counter()
        with showing_media_progress():
            reply = engine.reply(
                prompt,
                sampling,
                max_tokens=settings.max_tokens,
                stop=settings.stop,
                constraint=constraint,
            )
        encoded, arrivals = time.perf_counter(), []
        try:
            if dropped > self.dropped:
                turns = f"{dropped // 2:,} of {len(earlier) // 2:,}"
                note(f"The context is full, so the oldest turns are dropped: {turns}.")
            for update in reply:
                if update.token is not None:
                    arrivals.append(time.perf_counter())
                screen.show(update.events)
        finally:
            reply.cancel()
            if arrivals and not prompt.raw:
                answer = Message("assistant", reply.message.parts, reply.message.reasoning)
                self.set_history([*earlier, question, answer])
                self.dropped = dropped
            screen.end_line()

        if self.shows_speeds:
            arrivals = arrivals or [time.perf_counter()]
            speeds = [f"media: {encoded - started:.1f} s"] if question.media else []
            speeds += _speeds(reply, arrivals[0] - encoded, arrivals[-1] - arrivals[0])
            console(stderr=True).print(" | ".join(speeds), style="dim", soft_wrap=True)
        if reply.finish == "context":
            self._cut_off_at = reply.usage.completion_tokens
        reply.raise_if_context_full()
        if answer_format and (reply.finish == "length" or reply.stop_string is not None):
            limit = "--max-tokens" if reply.finish == "length" else "--stop"
            raise ReplyParseError(f"the JSON was cut off by {limit}")

    def _fitting_prompt(self, earlier: list[Message], question: Message) -> tuple[Prompt, int]:
        """A prompt that leaves room for an answer, and how many of `earlier` it leaves out."""
        settings, limit = self.settings, self.engine.longest_prompt
        system = [Message("system", (self.system,), parse_special=True)] if self.system else []

        @cache
        def without(dropped: int) -> Prompt:
            messages = [*system, *earlier[dropped:], question]
            return self.engine.prompt(
                messages, thinking=settings.thinking, response_format=settings.answer_format
            )

        reserved = max(min(limit // 4, _MOST_RESERVED), 2 * self._cut_off_at)
        room = limit - min(reserved, settings.max_tokens or reserved)
        dropped, end = min(self.dropped, len(earlier)), len(earlier)
        if dropped < end and len(without(dropped).ids) > room:
            # A new start means a new prefill, so half of the history's room is freed at once.
            target = (len(without(end).ids) + room) // 2
            starts = range(dropped + 2, end, 2)
            dropped += 2 + 2 * bisect_left(
                starts, True, key=lambda n: len(without(n).ids) <= target
            )
            if dropped == end and len(without(end - 2).ids) <= room:
                dropped -= 2  # the last turn is worth more than that
        return without(dropped), dropped


class _Screen:
    def __init__(self) -> None:
        self._stderr = console(stderr=True)
        self._kind: type[Event] | None = None  # of the line that is open

    def show(self, events: Iterable[Event]) -> None:
        for event in events:
            if not isinstance(event, Content | Reasoning):
                continue
            if type(event) is not self._kind:
                self.end_line()
                self._kind = type(event)
                if isinstance(event, Reasoning):
                    self._write("Thinking: ")
            self._write(event.text)

    def end_line(self) -> None:
        if self._kind is not None:
            self._write("\n\n" if self._kind is Reasoning else "\n")
        self._kind = None

    def _write(self, text: str) -> None:
        if self._kind is Reasoning:
            self._stderr.out(printable(text), style="dim italic", end="")
        else:
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)


def _speeds(reply: Reply, prefill_seconds: float, decode_seconds: float) -> list[str]:
    usage, generation = reply.usage, reply.generation
    new, count = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    prompt = f"prompt: {new:,} tokens, {new / prefill_seconds:,.1f} tokens/s"
    if usage.cached_tokens:
        prompt += f", after {usage.cached_tokens:,} cached"
    answer = f"answer: {count:,} tokens"
    if decode_seconds:  # the first token came with the prompt
        answer += f", {(count - 1) / decode_seconds:,.1f} tokens/s"
    if generation.drafted:
        answer += f", {generation.accepted / generation.drafted:.0%} of drafts kept"
    if reply.finish == "length":
        answer += ", stopped by --max-tokens"
    return [prompt, answer]
