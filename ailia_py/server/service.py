"""From a request's JSON to a job. Nothing here runs a module, so any thread may do it."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from ailia_py.chat import (
    Constraint,
    Prompt,
    ResponseFormat,
    Tool,
    parse_grammar,
    parse_response_format,
    parse_tools,
)
from ailia_py.chat.infill import infill_ids, infill_stops
from ailia_py.chat.json_input import well_formed
from ailia_py.chat.templates.renderer import OWN_VARIABLES
from ailia_py.engine import Sampling
from ailia_py.engine.stop_strings import StopFilter

from .allowed_tools import narrowed
from .choice import Choice
from .echo import prompt_offsets
from .errors import ApiError, blaming
from .ignored import IgnoredFields, ignorable
from .job import Job
from .messages import read_messages
from .overflow import LengthCheck
from .requests import MAX_CHOICES, ChatRequest, CompletionRequest, Object, Request
from .shapes import ChatShape, Json, TextShape
from .thinking import NO_THOUGHT, wants_thought

if TYPE_CHECKING:
    from ailia_py.engine import Engine

__all__ = ["CHAT_URL", "COMPLETION_URL", "MAX_BODY_BYTES", "Service"]

Body = TypeVar("Body", bound=Object)

CHAT_URL = "/v1/chat/completions"
COMPLETION_URL = "/v1/completions"
MAX_BODY_BYTES = 64 << 20

_FREE = ("auto", "none")  # the choices of tool that cannot be at fault
_NEVER = -1e30  # as a logit bias


class Service:
    """Checks requests for `engine`, whose model is served under `name`.

    Each of the engine's `adapters` is served as a model of its own name.
    `sampling` and `thinking` apply where a request does not say otherwise. A field that has no
    effect here is ignored, and named in the job's `ignored`; if `strict`, it is refused.
    """

    def __init__(
        self,
        engine: Engine,
        name: str,
        sampling: Sampling | None = None,
        thinking: bool = False,
        strict: bool = False,
    ) -> None:
        self.engine, self.name = engine, name
        self._sampling, self._thinking = sampling or Sampling(seed=None), thinking
        self._tokenizer = engine.model.tokenizer
        self._check_length = LengthCheck(engine)
        self._ignored = IgnoredFields(strict)
        self._created = int(time.time())

    def cards(self) -> list[Json]:
        """The entries of `/v1/models`: the model's, then its adapters'."""
        card = self.card()
        return [card, *(card | {"id": name, "parent": self.name} for name in self.engine.adapters)]

    def adapter(self, model: str) -> str | None:
        """The adapter that a request for this `model` gets.

        Without adapters any name is the model's. With them, a misspelt one must not pass for it.
        """
        if model in (adapters := self.engine.adapters):
            return model
        if adapters and model not in ("", self.name):
            names = ", ".join((self.name, *adapters))
            message = f"the model {model!r:.80} is not served here; choose one of {names}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return None

    def served_as(self, model: str) -> str:
        """The name under which a request for this `model` is answered."""
        return self.adapter(model) or self.name

    def card(self) -> Json:
        """The model's entry in `/v1/models`."""
        projector, chat = self.engine.projector, self.engine.chat
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "ailia-py",
            "context_length": self.engine.n_ctx,
            "capabilities": {
                "tools": bool(chat.template),
                "vision": projector is not None and projector.has_vision,
                "audio": projector is not None and projector.has_audio,
                "thinking": chat.supports_thinking,
            },
        }

    def job(self, url: str, body: Any) -> Job:
        """The job for the parsed JSON `body` sent to `url`. Pass what it raises to `api_error`."""
        if url == CHAT_URL:
            job = self._chat(*self.read(ChatRequest, body))
        elif url == COMPLETION_URL:
            job = self._completion(*self.read(CompletionRequest, body))
        else:
            raise ApiError(f"url must be {CHAT_URL} or {COMPLETION_URL}", "url", status=404)
        job.adapter = self.adapter(job.request.model)
        return job

    def chat_prompt(self, body: Any) -> tuple[Prompt, list[str]]:
        """The prompt for a chat's `body`, which need not fit the context, and what it ignores."""
        request, ignored = self.read(ChatRequest, body)
        prompt, _, _ = self._rendered(request)
        return prompt, ignored + self.ignore(self._without_effect(request, prompt.tools))

    def read(self, kind: type[Body], body: Any) -> tuple[Body, list[str]]:
        """The parsed JSON `body` as a `kind`, and the names of its fields that are ignored."""
        request = kind.model_validate(well_formed(body))
        return request, self.ignore(ignorable(request.model_extra or {}))

    def ignore(self, names: Iterable[str]) -> list[str]:
        """Log the `names` of fields that will have no effect, and return them; or refuse them."""
        return self._ignored(names)

    def _rendered(self, request: ChatRequest) -> tuple[Prompt, Any, ResponseFormat | None]:
        """The prompt, with the choice of tool and the format that its reply is held to."""
        chat = self.engine.chat
        thinking = wants_thought(request, chat.supports_thinking)
        with blaming("tools"):
            tools = parse_tools(request.tools)
            chat.check_tools(tools)
        answer = _answer_format(request)
        with blaming("tool_choice"):
            tools, tool_choice = narrowed(tools, request.tool_choice)
        if answer is not None and answer.rules and tools and tool_choice != "none":
            raise ApiError("a reply that is held to a grammar can call no tool", "grammar")
        with blaming("messages"):
            messages = read_messages(request.messages)
            self._check_length.characters(sum(len(message.text) for message in messages))
            prompt = self.engine.prompt(
                messages,
                tools,
                self._thinking if thinking is None else thinking,
                tool_choice=tool_choice,
                response_format=answer,
                continue_final_message=request.continues,
                reasoning_effort=request.effort,
                template_kwargs=request.chat_template_kwargs.model_extra,
            )
        return prompt, tool_choice, answer

    def _chat(self, request: ChatRequest, ignored: list[str]) -> Job:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        chat = self.engine.chat
        prompt, tool_choice, answer = self._rendered(request)
        ignored += self.ignore(self._without_effect(request, prompt.tools))
        sampling = self._checked_sampling(request, prompt, "messages")
        opener = chat.format.marker_ids.get(chat.format.call[0])
        if not prompt.tools and opener is not None:  # a client that offers no tool can take no call
            sampling = replace(sampling, logit_bias={**sampling.logit_bias, opener: _NEVER})
        choices = []
        for index in range(request.n):
            with blaming(
                "messages" if prompt.continued and tool_choice in _FREE else "tool_choice"
            ):
                rules = tool_choice, request.parallel_tool_calls, answer, request.thinking_budget
                constraint = chat.constraint(prompt, *rules)
            choices.append(self._choice(index, request, prompt, sampling, constraint, request.stop))
        top_logprobs = request.top_logprobs if request.logprobs else None
        shape = ChatShape(self.served_as(request.model), self._tokenizer, request.logprobs)
        return Job(
            request, shape, choices, "messages", request.limit, top_logprobs, ignored=ignored
        )

    def _completion(self, request: CompletionRequest, ignored: list[str]) -> Job:
        if request.best_of not in (1, request.n):
            raise ApiError("best_of is not supported", "best_of", code="unsupported_parameter")
        scores_prompt = request.echo and request.logprobs is not None
        if scores_prompt and request.suffix:
            raise ApiError("echo with logprobs scores a prompt that has no suffix", "suffix")
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise ApiError(f"prompt and n ask for more than {MAX_CHOICES} choices", "prompt")
        chat, tokenizer, answer = self.engine.chat, self._tokenizer, _answer_format(request)
        with blaming("suffix"):
            stops = [*request.stop, *(infill_stops(tokenizer) if request.suffix else ())]
        choices: list[Choice] = []
        for source in request.prompt:
            is_text = isinstance(source, str)
            with blaming("prompt"):
                self._check_length.characters(len(source) + len(request.suffix))
                whole = infill_ids(tokenizer, source, request.suffix) if request.suffix else source
                prompt = chat.raw_prompt(whole, add_bos=is_text)
            sampling = self._checked_sampling(request, prompt, "prompt")
            echo = "" if not request.echo else source if is_text else tokenizer.decode(source)
            offsets = prompt_offsets(tokenizer, prompt.ids, echo, is_text) if scores_prompt else []
            for _ in range(request.n):
                with blaming("grammar" if request.grammar else "response_format"):
                    constraint = chat.constraint(prompt, response_format=answer) if answer else None
                choice = self._choice(len(choices), request, prompt, sampling, constraint, stops)
                choice.echo, choice.echo_offsets = echo, offsets
                choices.append(choice)
        shape = TextShape(
            self.served_as(request.model), self._tokenizer, request.logprobs is not None
        )
        return Job(
            request, shape, choices, "prompt", request.limit, request.logprobs, ignored=ignored
        )

    def _without_effect(self, request: ChatRequest, tools: tuple[Tool, ...]) -> Iterator[str]:
        """The declared fields that this model has no use for."""
        chat = self.engine.chat
        if not chat.supports_thinking:
            if request.reasoning_effort not in (None, *NO_THOUGHT):
                yield "reasoning_effort"
            if request.thinking_budget:
                yield "thinking_budget"
        variables = chat.template_variables(tools)
        for name in request.chat_template_kwargs.model_extra or ():
            path = f"chat_template_kwargs.{name}"
            if name in OWN_VARIABLES:
                raise ApiError(f"{path} cannot be set: it comes from the request's fields", path)
            if name not in variables and not (name == "thinking" and chat.supports_thinking):
                yield path

    def _checked_sampling(self, request: Request, prompt: Prompt, field: str) -> Sampling:
        bias = {int(token): value for token, value in request.logit_bias.items()}
        if request.ignore_eos:
            bias |= dict.fromkeys(self._tokenizer.stop_ids, _NEVER)
        sampling = replace(self._sampling, logit_bias=bias, **request.sampling_fields())
        with blaming(field):
            self._check_length.tokens(len(prompt.ids))
            self.engine.check(prompt, self._sampling)
        with blaming("logit_bias"):
            self.engine.check(prompt, sampling)
        return sampling

    def _choice(
        self,
        index: int,
        request: Request,
        prompt: Prompt,
        sampling: Sampling,
        constraint: Constraint | None,
        stop: list[str],
    ) -> Choice:
        if sampling.seed is not None:  # each choice has a stream that no other seed gives
            sampling = replace(sampling, seed=sampling.seed % 2**64 + (index % request.n << 64))
        parser = self.engine.chat.parser(prompt)
        stops, skip = StopFilter(stop), request.skip_special_tokens
        return Choice(index, prompt, sampling, parser, stops, constraint, skip_special_tokens=skip)


def _answer_format(request: Request) -> ResponseFormat | None:
    with blaming("response_format"):
        answer = parse_response_format(request.response_format)
    if not request.grammar.strip():
        return answer
    if answer is not None:
        raise ApiError("give either grammar or response_format", "grammar")
    with blaming("grammar"):
        return parse_grammar(request.grammar)
