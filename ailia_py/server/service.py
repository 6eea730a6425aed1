"""From a request's JSON to a job. Nothing here runs a module, so any thread may do it."""

import time
from dataclasses import replace
from typing import Any

from ailia_py.chat import Constraint, Prompt, parse_response_format, parse_tools
from ailia_py.chat.json_input import well_formed
from ailia_py.engine import Engine, Sampling
from ailia_py.engine.stop_strings import StopFilter
from ailia_py.errors import ContextFullError

from .allowed_tools import narrowed
from .choice import Choice
from .errors import ApiError, blaming
from .job import Job
from .messages import read_messages
from .requests import MAX_CHOICES, ChatRequest, CompletionRequest, Request
from .shapes import ChatShape, Json, TextShape

__all__ = ["CHAT_URL", "COMPLETION_URL", "MAX_BODY_BYTES", "Service"]

CHAT_URL = "/v1/chat/completions"
COMPLETION_URL = "/v1/completions"
MAX_BODY_BYTES = 64 << 20

_SAMPLING_FIELDS = {"temperature", "top_k", "top_p", "presence_penalty", "frequency_penalty"}
_RANDOM_SEEDS = (-1, 0xFFFFFFFF)  # as in llama.cpp
_FREE = ("auto", "none")  # the choices of tool that cannot be at fault
_NEVER = -1e30  # as a logit bias


class Service:
    """Checks requests for `engine`, whose model is served under `name`.

    `sampling` and `thinking` apply where a request does not say otherwise.
    """

    def __init__(
        self, engine: Engine, name: str, sampling: Sampling | None = None, thinking: bool = False
    ) -> None:
        self.engine, self.name = engine, name
        self._sampling, self._thinking = sampling or Sampling(seed=None), thinking
        self._tokenizer = engine.model.tokenizer
        self._most_characters = engine.n_ctx * max(map(len, self._tokenizer.tokens))
        self._created = int(time.time())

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
            return self._chat(ChatRequest.model_validate(well_formed(body)))
        if url == COMPLETION_URL:
            return self._completion(CompletionRequest.model_validate(well_formed(body)))
        raise ApiError(f"url must be {CHAT_URL} or {COMPLETION_URL}", "url", status=404)

    def _chat(self, request: ChatRequest) -> Job:
        if request.top_logprobs and not request.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true", "top_logprobs")
        chat, thinking = self.engine.chat, self._thinks(request)
        with blaming("tools"):
            tools = parse_tools(request.tools)
            chat.check_tools(tools)
        with blaming("response_format"):
            answer = parse_response_format(request.response_format)
        with blaming("tool_choice"):
            tools, tool_choice = narrowed(tools, request.tool_choice)
        with blaming("messages"):
            messages = read_messages(request.messages)
            self._check_length(sum(len(message.text) for message in messages))
            prompt = self.engine.prompt(
                messages,
                tools,
                thinking,
                tool_choice=tool_choice,
                response_format=answer,
                continue_final_message=request.continues,
                reasoning_effort=request.reasoning_effort,
            )
        sampling = self._checked_sampling(request, prompt, "messages")
        opener = chat.format.marker_ids.get(chat.format.call[0])
        if not prompt.tools and opener is not None:  # a client that offers no tool can take no call
            sampling = replace(sampling, logit_bias={**sampling.logit_bias, opener: _NEVER})
        choices = []
        for index in range(request.n):
            with blaming(
                "messages" if prompt.continued and tool_choice in _FREE else "tool_choice"
            ):
                rules = tool_choice, request.parallel_tool_calls, answer
                constraint = chat.constraint(prompt, *rules)
            choices.append(self._choice(index, request, prompt, sampling, constraint))
        limits = filter(None, [request.max_tokens, request.max_completion_tokens])
        top_logprobs = request.top_logprobs if request.logprobs else None
        shape = ChatShape(self.name, self._tokenizer, request.logprobs)
        return Job(request, shape, choices, "messages", min(limits, default=None), top_logprobs)

    def _completion(self, request: CompletionRequest) -> Job:
        if request.best_of not in (1, request.n):
            raise ApiError("best_of is not supported", "best_of", code="unsupported_parameter")
        if request.echo and request.logprobs is not None:
            raise ApiError("echo with logprobs is not supported: prompts are not scored", "echo")
        if len(request.prompt) * request.n > MAX_CHOICES:
            raise ApiError(f"prompt and n ask for more than {MAX_CHOICES} choices", "prompt")
        choices: list[Choice] = []
        for source in request.prompt:
            is_text = isinstance(source, str)
            with blaming("prompt"):
                self._check_length(len(source))
                prompt = self.engine.chat.raw_prompt(source, add_bos=is_text)
            sampling = self._checked_sampling(request, prompt, "prompt")
            for _ in range(request.n):
                choices.append(choice := self._choice(len(choices), request, prompt, sampling))
                if request.echo:
                    choice.echo = source if is_text else self._tokenizer.decode(source)
        shape = TextShape(self.name, self._tokenizer, request.logprobs is not None)
        return Job(request, shape, choices, "prompt", request.max_tokens, request.logprobs)

    def _thinks(self, request: ChatRequest) -> bool:
        effort, enabled = request.reasoning_effort, request.chat_template_kwargs.enable_thinking
        if effort is None:
            return self._thinking if enabled is None else enabled
        if (wanted := effort not in ("none", "minimal")) and not self.engine.chat.supports_thinking:
            message = f"reasoning_effort is {effort!r}, but {self.name} cannot think"
            raise ApiError(message, "reasoning_effort", code="unsupported_value")
        if enabled not in (None, wanted):
            message = f"reasoning_effort is {effort!r}, but enable_thinking says the opposite"
            raise ApiError(message, "reasoning_effort")
        return wanted

    def _check_length(self, characters: int) -> None:
        """Spares tokenizing a text that the longest tokens could not fit into the context."""
        if characters > self._most_characters:
            raise ContextFullError(
                f"a prompt of {characters:,} characters cannot fit a context of "
                f"{self.engine.n_ctx:,} tokens"
            )

    def _checked_sampling(self, request: Request, prompt: Prompt, field: str) -> Sampling:
        given = request.model_dump(include={"seed", *_SAMPLING_FIELDS}, exclude_none=True)
        if request.seed in _RANDOM_SEEDS:
            given["seed"] = None
        bias = {int(token): value for token, value in request.logit_bias.items()}
        sampling = replace(self._sampling, logit_bias=bias, **given)
        with blaming(field):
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
        constraint: Constraint | None = None,
    ) -> Choice:
        if sampling.seed is not None:  # each choice has a stream that no other seed gives
            sampling = replace(sampling, seed=sampling.seed % 2**64 + (index % request.n << 64))
        parser = self.engine.chat.parser(prompt)
        stops, skip = StopFilter(request.stop), request.skip_special_tokens
        return Choice(index, prompt, sampling, parser, stops, constraint, skip_special_tokens=skip)
