"""The one way from messages to tokens, which every front end takes."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.hub.sources import resolve_model
from ailia_py.chat import ChatFormat, Constraint, Message, Prompt, Tool
from ailia_py.errors import ContextFullError, InvalidInputError, StateError
from ailia_py.models import Decoder
from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.projectors import Projector

from .generation import Generation
from .media import MediaEncoder
from .sampling import Sampler, Sampling
from .scheduler import Scheduler
from .speculation import MtpDrafter
from .threads import default_threads, usable_cores, using_threads

__all__ = ["Engine"]


class Engine:
    """Generates up to `parallel` replies at once. Use it from one thread at a time.

    `n_ctx` is the context of each reply; 0 means the model's own. `threads` 0 is automatic.
    `chunk` is the most prompt tokens that one step takes.
    """

    def __init__(
        self,
        model: Decoder,
        projector: Projector | None = None,
        *,
        n_ctx: int = 0,
        parallel: int = 1,
        threads: int = 0,
        chat_template: str | None = None,
        chunk: int = 512,
        cache_memory: int | str | None = None,
    ) -> None:
        if threads < 0 or chunk < 1:
            raise InvalidInputError("threads must not be negative, and chunk must be positive")
        self.model = model
        self.chat = ChatFormat(model.tokenizer, chat_template)
        self.threads = min(threads, usable_cores()) or default_threads()
        self.parallel = parallel
        self._scheduler = Scheduler(model, n_ctx, parallel, chunk, cache_memory)
        self._media = MediaEncoder(prompts=parallel)
        self.n_ctx = self._scheduler.n_ctx
        self.projector = projector

    @property
    def projector(self) -> Projector | None:
        return self._projector

    @projector.setter
    def projector(self, projector: Projector | None) -> None:
        if projector is not None and projector.width != self.model.config.width:
            raise InvalidInputError(
                f"{projector.path.name} belongs to another model: its embeddings are "
                f"{projector.width} wide, and {self.model.path.name} takes "
                f"{self.model.config.width}"
            )
        self._projector = projector
        self._media.forget()

    @property
    def assistant(self) -> Gemma4Assistant | None:
        drafter = self._scheduler.drafter
        return drafter.assistant if isinstance(drafter, MtpDrafter) else None

    def load_assistant(self, source: str | os.PathLike[str], n_draft: int = 3) -> None:
        """Turn on speculative decoding with a `gemma4-assistant` file."""
        if self.assistant is not None:
            raise StateError("an MTP assistant is already open")
        if n_draft < 1:
            raise InvalidInputError(f"n_draft must be at least 1, not {n_draft}")
        with using_threads(self.threads), torch.inference_mode(False):
            assistant = Gemma4Assistant(GGUFFile(resolve_model(source)), self.model).eval()
        self._scheduler.drafter = MtpDrafter(assistant, n_draft)

    def prompt(
        self, messages: Sequence[Message], tools: Sequence[Tool] = (), thinking: bool = False
    ) -> Prompt:
        """Render and tokenize. Runs no module, so any thread may call it."""
        layout = None if self.projector is None else self.projector.layout
        return self.chat.prompt(messages, tools, thinking, layout)

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        """Raise what `submit` would raise before it encodes anything."""
        if len(prompt.ids) >= self.n_ctx:
            raise ContextFullError(
                f"the prompt has {len(prompt.ids):,} tokens; a context of {self.n_ctx:,} "
                "must hold it and at least one more"
            )
        self._scheduler.check_fits(len(prompt.ids))
        if not prompt.ids:
            raise InvalidInputError("the prompt is empty")
        size, media = self.model.config.vocabulary, {i for m in prompt.media for i in m.positions}
        if bad := [t for i, t in enumerate(prompt.ids) if not 0 <= t < size and i not in media]:
            raise InvalidInputError(f"token id {bad[0]} is not in the vocabulary of {size:,}")
        if bad := [token for token in sampling.logit_bias if not 0 <= token < size]:
            raise InvalidInputError(f"logit_bias: {bad[0]} is not in the vocabulary of {size:,}")

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        constraint: Constraint | None = None,
        stop_ids: Collection[int] | None = None,
        top_logprobs: int | None = None,
    ) -> Generation:
        """Encode the prompt's media and queue its reply. Prefill waits for `step`.

        By default tool calls are held to their schemas, and the file's stop tokens end the reply.
        """
        sampling = sampling or Sampling()
        self.check(prompt, sampling)
        if suppressed := dict.fromkeys(self.model.tokenizer.suppressed_ids, -1e9):
            sampling = replace(sampling, logit_bias={**suppressed, **sampling.logit_bias})
        if max_tokens is not None and max_tokens < 0:
            raise InvalidInputError(f"max_tokens must not be negative, but is {max_tokens}")
        if constraint is None and prompt.tools:
            constraint = self.chat.constraint(prompt)
        with self._computing():
            media = self._media.encode(prompt, self.projector)
        stop_ids = self.model.tokenizer.stop_ids if stop_ids is None else stop_ids
        generation = Generation(
            prompt,
            media,
            Sampler(sampling),
            constraint,
            stop_ids,
            max_tokens,
            self.n_ctx,
            top_logprobs,
        )
        self._scheduler.waiting.append(generation)
        return generation

    @property
    def running(self) -> list[Generation]:
        return self._scheduler.running

    @property
    def waiting(self) -> list[Generation]:
        return [each for each in self._scheduler.waiting if each.finish is None]

    def warm_up(self) -> None:
        """On a GPU, compile and capture the steps that text replies take, so that none waits.

        Call it before the first reply. On the CPU, or while a reply runs, it does nothing.
        """
        with self._computing():
            self._scheduler.warm_up()

    def step(self) -> None:
        """One forward pass: a token for each decoding reply, and a chunk of waiting prompts.

        If it raises, the replies that were running are cancelled and the engine stays usable.
        """
        try:
            with self._computing():
                self._scheduler.step()
        except BaseException:
            for generation in self.running:
                self.cancel(generation)
            raise

    def cancel(self, generation: Generation) -> None:
        """End a reply and free its slot. What it has cached stays for the next prompt."""
        generation.finish = generation.finish or "cancelled"

    def stream(self, generation: Generation) -> Iterator[int]:
        """The reply's tokens, stepping as needed. Closing the iterator cancels the reply."""
        delivered = 0
        try:
            while delivered < len(generation.tokens) or generation.finish is None:
                if delivered == len(generation.tokens):
                    self.step()
                    continue
                delivered += 1
                yield generation.tokens[delivered - 1]
            if generation.error is not None:
                raise generation.error
        finally:
            self.cancel(generation)

    def clear_cache(self) -> None:
        """Forget every prefix and every encoded image or sound."""
        self._scheduler.clear()
        self._media.forget()

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with using_threads(self.threads), torch.inference_mode(False), torch.no_grad():
            yield
