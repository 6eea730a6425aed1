"""The one way from messages to tokens, which every front end takes."""

import os
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.hub.sources import resolve_assistant
from ailia_py.chat import MEDIA_ID, ChatFormat, Constraint, Message, Prompt, Tool
from ailia_py.errors import ContextFullError, InvalidInputError, StateError
from ailia_py.models import Decoder, load_model
from ailia_py.models.adapted import Factors
from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.models.qwen35 import Qwen35
from ailia_py.models.qwen35_assistant import Qwen35Assistant
from ailia_py.projectors import Projector

from .cache import CacheType
from .drafting import DraftModel, Guesser, may_guess
from .generation import Generation
from .locks import device_lock
from .media import MediaEncoder
from .reply import Reply
from .sampling import Sampler, Sampling
from .scheduler import Scheduler
from .speculation import Assistant, Drafter
from .stop_strings import StopFilter
from .threads import thread_count, using_threads

__all__ = ["Engine"]


class Engine:
    """Generates replies with `model`, whose images and audio `projector` encodes.

    Any thread may call it. Threads take turns a step at a time, and each step serves all of them.

    `n_ctx`: the context of each reply, in tokens; 0 is the model's own.
    `parallel`: how many replies are generated at once. Others wait in order of arrival.
    `threads`: CPU threads; 0 is automatic.
    `chat_template`: Jinja source, in place of the file's own.
    `chunk`: the most prompt tokens that one step takes.
    `cache_memory`: the KV cache's budget, in bytes or as "4GB"; None follows the free memory.
    `reuse_exact`: let an exact model reuse prefixes while it has no hook. A hook that does nothing
    may then change the last bits.
    `lookup`: draft the tokens that repeat earlier text or that a grammar forces. It may be changed.
    `cache_type`: "q8" rounds keys and values to 8 bits, on the CPU. "auto" holds them in float16
    with packed weights, and otherwise in the weights' type.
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
        reuse_exact: bool = False,
        lookup: bool = True,
        cache_type: CacheType = "auto",
    ) -> None:
        if threads < 0 or chunk < 1:
            raise InvalidInputError("threads must not be negative, and chunk must be positive")
        self.model = model
        self._lock = device_lock(*model.devices)
        self.chat = ChatFormat(model.tokenizer, chat_template)
        self.threads = thread_count(threads)
        self.parallel = parallel
        self._scheduler = Scheduler(model, n_ctx, parallel, chunk, cache_memory, cache_type)
        self._scheduler.reuse_exact = reuse_exact
        self._scheduler.drafter = self._guesser = Guesser(lookup)
        self._media = MediaEncoder(prompts=parallel)
        self.n_ctx = self._scheduler.n_ctx
        self.projector = projector

    @property
    def projector(self) -> Projector | None:
        return self._projector

    @projector.setter
    def projector(self, projector: Projector | None) -> None:
        if projector is not None:
            projector.check_suits(self.model)
        with self._lock:
            self._projector = projector
            self._media.forget()

    @property
    def lookup(self) -> bool:
        return self._guesser.lookup

    @lookup.setter
    def lookup(self, lookup: bool) -> None:
        with self._lock:
            self._guesser.lookup = lookup

    @property
    def draft_model(self) -> Decoder | None:
        return None if (drafting := self._guesser.draft_model) is None else drafting.model

    def load_draft_model(self, source: str | os.PathLike[str], n_draft: int = 3) -> None:
        """Let the small model in `source` draft up to `n_draft` tokens a step.

        It must have this model's vocabulary. It is loaded beside it, and shares `cache_memory`.
        """
        with self._computing():
            self._check_may_draft(n_draft)
            if not may_guess(self.model):
                raise InvalidInputError("on the CPU, a draft model needs packed or float32 weights")
            draft = load_model(source, self.model.device, self.model.weight_mode)
            self._guesser.draft_model = DraftModel(draft, self.model, n_draft)
            self._scheduler.restart()

    @property
    def assistant(self) -> Assistant | None:
        drafter = self._scheduler.drafter
        return drafter.assistant if isinstance(drafter, Drafter) else None

    def load_assistant(self, source: str | os.PathLike[str], n_draft: int = 3) -> None:
        """Turn on speculative decoding: the assistant in `source` drafts `n_draft` tokens a step.

        That is a `gemma4-assistant` file, or a Qwen 3.5 file with a drafting block, such as the
        model's own. It takes the place of `lookup`.
        """
        with self._computing():
            self._check_may_draft(n_draft)
            file, model = GGUFFile(resolve_assistant(source)), self.model
            assistant: Assistant = (
                Qwen35Assistant(file, model)
                if isinstance(model, Qwen35)
                else Gemma4Assistant(file, model)
            )
            self._scheduler.drafter = Drafter(assistant.eval(), n_draft)
            self._scheduler.restart()

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names that a reply may give as its `adapter`."""
        return self._scheduler.adapters.names

    def add_adapter(self, name: str, adapter: Mapping[str, Factors | torch.Tensor]) -> None:
        """Let replies choose a copy of `adapter`, from `ailia_py.read_lora`, by this `name`.

        The model is not changed. An adapter that is attached to it acts on every reply as well.
        """
        with self._computing():
            self._scheduler.adapters.add(name, adapter)
            self._scheduler.runner.forget_replays()

    def remove_adapter(self, name: str) -> None:
        """Free the adapter of this `name`, which no reply may be using, and empty the cache."""
        with self._computing():
            number = self._scheduler.adapters.number(name or "")
            if any(each.adapter_number == number for each in (*self.running, *self.waiting)):
                raise StateError(f"a reply is using the adapter {name!r}; finish or cancel it")
            self._scheduler.clear()  # the next adapter takes its number
            self._scheduler.adapters.remove(name)

    def prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool] = (),
        thinking: bool = False,
        **options: Any,
    ) -> Prompt:
        """Render and tokenize `messages`, offering `tools`, with `thinking` on or off.

        `options` go to `ChatFormat.prompt`. It runs no module, so it does not wait for its turn.
        """
        layout = None if (projector := self.projector) is None else projector.layout
        return self.chat.prompt(messages, tools, thinking, layout, **options)

    def check(self, prompt: Prompt, sampling: Sampling) -> None:
        """Raise what `submit` would raise for `prompt` and `sampling` before it encodes media."""
        if len(prompt.ids) >= self.n_ctx:
            raise ContextFullError(
                f"the prompt has {len(prompt.ids):,} tokens; a context of {self.n_ctx:,} "
                "must hold it and at least one more"
            )
        self._scheduler.planner.check_fits(len(prompt.ids))
        if not prompt.ids:
            raise InvalidInputError("the prompt is empty")
        size, media = self.model.config.vocabulary, {i for m in prompt.media for i in m.positions}
        if bad := [t for i, t in enumerate(prompt.ids) if not 0 <= t < size and i not in media]:
            raise InvalidInputError(f"token id {bad[0]} is not in the vocabulary of {size:,}")
        if self.model.config.rope_sections and any(prompt.ids[i] >= MEDIA_ID for i in media):
            raise InvalidInputError("this model's images need the ids of their projector's layout")
        if bad := [token for token in sampling.logit_bias if not 0 <= token < size]:
            raise InvalidInputError(f"logit_bias: {bad[0]} is not in the vocabulary of {size:,}")

    def reply(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        stop: str | Iterable[str] = (),
        skip_special_tokens: bool = True,
        constraint: Constraint | None = None,
        top_logprobs: int | None = None,
        adapter: str | None = None,
    ) -> Reply:
        """`submit`, read as text, thoughts and tool calls. Reading steps the engine.

        `stop` is one string or several: the content ends before the first that it spells, and
        generation once that has been read. It may spell special tokens. Without
        `skip_special_tokens`, those that are not the reply's own format or end come as text.
        The other arguments are those of `submit`.
        """
        stops = StopFilter(stop).stops  # a bad one must leave nothing queued
        generation = self.submit(
            prompt,
            sampling,
            max_tokens=max_tokens,
            constraint=constraint,
            top_logprobs=top_logprobs,
            adapter=adapter,
        )
        return Reply(self, generation, stops, skip_special_tokens)

    def submit(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        max_tokens: int | None = None,
        constraint: Constraint | None = None,
        stop_ids: Collection[int] | None = None,
        top_logprobs: int | None = None,
        score_prompt: bool | int = False,
        adapter: str | None = None,
    ) -> Generation:
        """Encode the media of `prompt` and queue its reply. Prefill waits for `step`.

        `sampling`: how tokens are drawn; by default as ailia does.
        `max_tokens`: the longest reply; None is the rest of the context.
        `constraint`: from `chat.constraint`; by default tool calls are held to their schemas.
        `stop_ids`: the tokens that end the reply; by default the file's own.
        `top_logprobs`: record each token's log-probability, and so many of the likeliest.
        `score_prompt`: do so for the prompt too, in `prompt_logprobs`: from its second token on,
        or from the one with this index, which must follow all media. Only the tokens before can
        come from the cache.
        `adapter`: a name from `add_adapter`. Replies with different ones share a step.
        """
        sampling = sampling or Sampling()
        self.check(prompt, sampling)
        if suppressed := dict.fromkeys(self.model.tokenizer.suppressed_ids, -1e9):
            sampling = replace(sampling, logit_bias={**suppressed, **sampling.logit_bias})
        if max_tokens is not None and max_tokens < 0:
            raise InvalidInputError(f"max_tokens must not be negative, but is {max_tokens}")
        if top_logprobs is not None and top_logprobs < 0:
            raise InvalidInputError(f"top_logprobs must not be negative, but is {top_logprobs}")
        if score_prompt and not 0 < score_prompt < max(2, len(prompt.ids)):
            raise InvalidInputError(f"score_prompt: the prompt has no token {score_prompt}")
        if score_prompt and any(i >= score_prompt for m in prompt.media for i in m.positions):
            raise InvalidInputError("a prompt with images or audio cannot be scored")
        if constraint is None and prompt.tools:
            constraint = self.chat.constraint(prompt)
        stop_ids = self.model.tokenizer.stop_ids if stop_ids is None else stop_ids
        with self._computing():
            number = self._scheduler.adapters.number(adapter)
            generation = Generation(
                prompt,
                self._media.encode(prompt, self.projector),
                Sampler(sampling),
                constraint,
                stop_ids,
                max_tokens,
                self.n_ctx,
                top_logprobs,
                score_prompt,
            )
            generation.adapter_number = number
            self._scheduler.waiting.append(generation)
        return generation

    @property
    def running(self) -> list[Generation]:
        """The replies that have a slot."""
        return self._scheduler.running

    @property
    def waiting(self) -> list[Generation]:
        """The replies that wait for a slot, or for room in the cache."""
        queue = list(self._scheduler.waiting)  # copied at once: another thread may be stepping
        return [each for each in queue if each.finish is None]

    @property
    def cache_memory(self) -> int:
        """The KV cache's budget, in bytes."""
        return self._scheduler.cache.budget

    @property
    def cache_type(self) -> CacheType:
        return self._scheduler.cache.cache_type

    @property
    def cache_used(self) -> int:
        """The bytes that the KV cache holds, for running replies and for reuse."""
        return self._scheduler.cache.used

    @property
    def longest_prompt(self) -> int:
        """The most tokens that a prompt may have, in the context and in the KV cache's budget."""
        cache = self._scheduler.cache
        return bisect_right(range(1, self.n_ctx), cache.budget, key=cache.needed)

    def warm_up(self) -> None:
        """On a GPU, compile and capture the steps that text replies take, so that none waits.

        Call it before the first reply. On the CPU, or while a reply runs, it does nothing.
        """
        with self._computing():
            self._scheduler.warm_up()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Within `with`, the caller promises to change no module, weight or hook of the model.

        Steps then do not look for such changes, which is most of their Python on a GPU.
        """
        with self._computing():
            before = self._scheduler.freeze(True)
        try:
            yield
        finally:
            with self._computing():
                self._scheduler.freeze(before)

    def step(self) -> None:
        """One forward pass: a token or more for each decoding reply, and a chunk of prompts.

        If it raises, the replies that were running are cancelled, their readers get a
        `StateError`, and the engine stays usable.
        """
        with self._computing():
            try:
                self._scheduler.step()
            except BaseException as error:
                cause = f"the reply was cancelled, because its step raised {error!r:.200}"
                for generation in self.running:
                    generation.end("cancelled", StateError(cause))
                raise

    def cancel(self, generation: Generation) -> None:
        """End `generation` and free its slot. What it has cached stays for the next prompt.

        It does not wait for a step, which may still add its token.
        """
        generation.end("cancelled")

    def wait_for_token(self, generation: Generation, index: int) -> bool:
        """Step until `generation` has token number `index`, or has ended. Whether it has it."""
        while generation.finish is None and len(generation.tokens) <= index:
            with self._lock:  # the step of the thread before may have been enough
                if generation.finish is None and len(generation.tokens) <= index:
                    self.step()
        return index < len(generation.tokens)

    def stream(self, generation: Generation) -> Iterator[int]:
        """The token ids of `generation`, stepping as needed. Closing the iterator cancels it."""
        index = 0
        try:
            while self.wait_for_token(generation, index):
                yield generation.tokens[index]
                index += 1
            if generation.error is not None:
                raise generation.error
        finally:
            self.cancel(generation)

    def clear_cache(self) -> None:
        """Forget every prefix and every encoded image or sound."""
        with self._lock:
            self._scheduler.clear()
            self._media.forget()

    def _check_may_draft(self, n_draft: int) -> None:
        if self.assistant is not None:
            raise StateError("an MTP assistant is already open")
        if self.draft_model is not None:
            raise StateError("a draft model is already open")
        if n_draft < 1:
            raise InvalidInputError(f"n_draft must be at least 1, not {n_draft}")

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with self._lock, using_threads(self.threads), torch.inference_mode(False), torch.no_grad():
            yield
