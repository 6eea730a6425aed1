"""A history, and its answers streamed to the terminal: the answer on stdout, the rest on stderr."""

import sys
import time
from collections.abc import Iterable, Sequence

from ailia_loaders.media import Media
from ailia_py.chat import Content, Event, Message, Prompt, Reasoning
from ailia_py.engine import Reply
from ailia_py.errors import InvalidInputError

from .file_sampling import with_file_sampling
from .options import ModelOptions
from .terminal import console, note, printable

__all__ = ["Conversation"]


class Conversation:
    """Loads the model of `options`. `max_tokens` and the `stop` strings end each answer.

    A model with no chat template continues each text by itself, and has no history.
    """

    def __init__(
        self, options: ModelOptions, system: str, max_tokens: int | None, stop: Sequence[str] = ()
    ) -> None:
        self.engine = options.engine()
        options = with_file_sampling(options, self.engine.model)
        self.system = system
        self.history: list[Message] = []  # questions and answers, in pairs
        self.attached: list[Media] = []  # for the next question
        self._options, self._max_tokens, self._stop = options, max_tokens, stop
        if system:
            self.require_template("a system prompt")
        if not self.engine.chat.template:
            note("This model has no chat template, so it continues each text as it is given.")
        if options.thinking and not self.engine.chat.supports_thinking:
            note("This model has no way to think apart from its answer.")

    def require_template(self, purpose: str) -> None:
        if not self.engine.chat.template:
            raise InvalidInputError(
                f"the model has no chat template, which {purpose} needs; "
                "pass one with --chat-template"
            )

    def attach(self, media: Media) -> None:
        """Add `media` to the next question."""
        self.require_template("an image" if media.kind == "image" else "audio")
        self._options.require_projector(self.engine).layout(media)  # refuses a kind it cannot take
        self.attached.append(media)

    def ask(self, text: str) -> None:
        """Show the answer. The history gains the question once any of its answer has arrived."""
        media, self.attached = self.attached, []
        images = [item for item in media if item.kind == "image"]
        sounds = [item for item in media if item.kind == "audio"]
        question = Message("user", (*images, *filter(None, [text.strip()]), *sounds))
        engine, options = self.engine, self._options
        prompt = self._prompt(question) if engine.chat.template else engine.chat.raw_prompt(text)
        screen = _Screen()

        started = time.perf_counter()
        reply = engine.reply(
            prompt, options.sampling(), max_tokens=self._max_tokens, stop=self._stop
        )
        encoded, arrivals = time.perf_counter(), []
        try:
            for update in reply:
                if update.token is not None:
                    arrivals.append(time.perf_counter())
                screen.show(update.events)
        finally:
            reply.cancel()
            if arrivals and not prompt.raw:
                answer = reply.message
                self.history += [question, Message("assistant", answer.parts, answer.reasoning)]
            screen.end_line()

        arrivals = arrivals or [time.perf_counter()]
        speeds = [f"media: {encoded - started:.1f} s"] if media else []
        speeds += _speeds(reply, arrivals[0] - encoded, arrivals[-1] - arrivals[0])
        console(stderr=True).print(" | ".join(speeds), style="dim", soft_wrap=True)
        reply.raise_if_context_full()

    def _prompt(self, question: Message) -> Prompt:
        system = [Message("system", (self.system,), parse_special=True)] if self.system else []
        messages = [*system, *self.history, question]
        return self.engine.prompt(messages, thinking=self._options.thinking)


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
