"""The request bodies. `ignored.py` deals with the fields that are not declared here."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from ailia_py.chat.history import MAX_MESSAGES
from ailia_py.chat.json_input import kind_of

from .errors import ApiError

__all__ = [
    "MAX_CHOICES",
    "ChatMessage",
    "ChatRequest",
    "CompletionRequest",
    "Object",
    "Part",
    "Request",
]

MAX_CHOICES = 128
MAX_STOPS = 64
MAX_STOP_LENGTH = 256
MAX_BIASES = 1024
MAX_TOP_LOGPROBS = 20

_RANDOM_SEEDS = (-1, 0xFFFFFFFF)  # as in llama.cpp
_SAMPLING_FIELDS = {"seed", "temperature", "top_k", "top_p", "min_p", "repeat_last_n"}
_SAMPLING_FIELDS |= {"presence_penalty", "frequency_penalty"}
_LIMITS = {"max_tokens", "max_completion_tokens", "max_new_tokens", "n_predict", "num_predict"}


def _listed(wrap: Callable[[str], Any], accepted: Any) -> BeforeValidator:
    """A lone string stands for a list of one. A union would blur the path in an error."""

    def listed(value: Any) -> list[Any]:
        if not isinstance(value, str | list):
            raise ValueError(f"Input should be a string or an array, not {kind_of(value)}")
        return [wrap(value)] if isinstance(value, str) else value

    return BeforeValidator(listed, json_schema_input_type=accepted)


def _minus_one_is(meaning: int | None) -> BeforeValidator:
    """llama.cpp's and vLLM's clients write -1 for "no limit"."""
    return BeforeValidator(lambda value: meaning if value == -1 else value)


def _prompts(value: Any) -> list[Any]:
    def is_one(item: Any) -> bool:
        return isinstance(item, str) or (
            isinstance(item, list) and all(type(token) is int for token in item)
        )

    if is_one(value):
        return [value]
    if isinstance(value, list) and all(map(is_one, value)):
        return value
    raise ValueError("Input should be a string, an array of token ids, or an array of those")


class Object(BaseModel):
    """Ignores other keys: clients send replies back with whatever their SDK has added."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _as_json_means_it(cls, value: Any) -> Any:
        """Null is absent, and 12.0 is an integer."""
        if not isinstance(value, dict):
            return value
        return {
            key: int(item) if isinstance(item, float) and item.is_integer() else item
            for key, item in value.items()
            if item is not None
        }


class ImageUrl(Object):
    url: str = Field(description="A `data:` URL with Base64 content.")
    detail: Literal["auto", "low", "high", "original"] = "auto"


class InputAudio(Object):
    data: str = Field(description="A Base64 audio file. Its bytes decide the format.")


class Part(Object):
    """The key that `type` names holds the content."""

    type: Literal["text", "refusal", "image_url", "input_audio"]
    text: str | None = None
    refusal: str | None = None
    image_url: Annotated[
        ImageUrl | None,
        BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value),
    ] = None
    input_audio: InputAudio | None = None


class ChatMessage(Object):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        list[Part],
        Field(fail_fast=True),
        _listed(lambda text: {"type": "text", "text": text}, str | list[Part] | None),
    ] = []
    name: str | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    function_call: dict[str, Any] | None = None
    prefix: bool = Field(False, description="On the last message, as `continue_final_message`.")
    partial: bool = Field(False, description="The same.")

    # Declared to be refused: an answer without their media would be a wrong one.
    audio: None = None
    images: Any = None
    media_data: Any = None

    @model_validator(mode="before")
    @classmethod
    def _has_content(cls, value: Any) -> Any:
        """Or a misspelled key would become an empty turn."""
        if isinstance(value, dict) and value.get("role") != "assistant" and "content" not in value:
            raise ValueError("content is missing")
        return value


_Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class StreamOptions(Object):
    include_usage: bool = False


class TemplateOptions(Object):
    """Any other key is a variable for the chat template."""

    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None
    reasoning_effort: _Effort | None = None


_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_Prompt = str | list[int]
_Limit = Annotated[Annotated[int, Field(ge=1)] | None, _minus_one_is(None)]
_Count = Annotated[Annotated[int, Field(ge=0)] | None, _minus_one_is(None)]


class Request(Object):
    model_config = ConfigDict(extra="allow")

    model: str = Field("", description="A name from /v1/models; any, without adapters.")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[
        list[_Stop], Field(max_length=MAX_STOPS), _listed(str, _Stop | list[_Stop] | None)
    ] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    seed: int | None = Field(None, description="-1 and 4294967295 ask for a random one.")
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: Annotated[Annotated[int, Field(ge=0, lt=1 << 31)] | None, _minus_one_is(0)] = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, description="On every earlier token.")
    repeat_penalty: float | None = Field(
        None,
        gt=0,
        description="On the last `repeat_last_n` tokens.",
        validation_alias=AliasChoices("repeat_penalty", "rep_pen"),
    )
    repeat_last_n: int | None = Field(None, ge=-1, lt=1 << 31, description="-1 is all.")
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[_TokenId, _Bias] = Field({}, max_length=MAX_BIASES)
    response_format: dict[str, Any] | None = None
    grammar: str = Field("", description="In llama.cpp's GBNF.")
    skip_special_tokens: bool = Field(True, description="False spells them out in the content.")
    max_completion_tokens: _Limit = None
    max_new_tokens: _Count = None
    n_predict: _Count = None
    num_predict: _Count = None
    ignore_eos: bool = Field(False, description="The tokens that end a reply are never drawn.")
    user: Any = None

    @property
    def limit(self) -> int | None:
        """The lowest of those that are named. The default of `max_tokens` holds only if none is."""
        limits = (getattr(self, name) for name in _LIMITS & self.model_fields_set or ["max_tokens"])
        return min((limit for limit in limits if limit is not None), default=None)

    def sampling_fields(self) -> dict[str, Any]:
        """The fields of `Sampling` that it sets, apart from `logit_bias`."""
        given = self.model_dump(include=_SAMPLING_FIELDS, exclude_none=True)
        if self.seed in _RANDOM_SEEDS:
            given["seed"] = None
        everywhere, recent = self.repetition_penalty, self.repeat_penalty
        if everywhere not in (None, 1) and recent not in (None, 1, everywhere):
            raise ApiError("repetition_penalty and repeat_penalty differ", "repeat_penalty")
        if recent is not None and everywhere in (None, 1, recent):
            return given | {"repetition_penalty": recent}
        if everywhere is not None:  # vLLM's and transformers' penalty has no window
            return {"repeat_last_n": -1, "repetition_penalty": everywhere} | given
        return given


class ChatRequest(Request):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}]
        }
    )

    messages: list[ChatMessage] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    max_tokens: _Limit = None
    tools: list[Any] = []
    tool_choice: Any = Field(
        "auto", description="auto, none, required, a named function, or allowed_tools."
    )
    parallel_tool_calls: bool = True
    reasoning_effort: _Effort | None = None
    thinking_budget: _Count = Field(
        None,
        description="The most tokens of thought.",
        validation_alias=AliasChoices(
            "thinking_budget",
            "thinking_budget_tokens",
            "thinking_token_budget",
            "reasoning_budget_tokens",
        ),
    )
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    continue_final_message: bool = Field(False, description="Go on with the assistant's message.")
    add_generation_prompt: bool = Field(True, description="False continues that message too.")

    # Only the value that changes nothing is taken.
    modalities: list[Literal["text"]] = Field(["text"], fail_fast=True)

    # These concern OpenAI's storage, billing and speed, not the answer.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_key: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    safety_identifier: Any = None
    service_tier: Any = None
    store: Any = None

    @property
    def effort(self) -> str | None:
        return self.reasoning_effort or self.chat_template_kwargs.reasoning_effort

    @property
    def continues(self) -> bool:
        """Whether the reply goes on from the last message. Each server has its own way to ask."""
        last = self.messages[-1]
        asked = self.continue_final_message or not self.add_generation_prompt
        return asked or last.prefix or last.partial


class CompletionRequest(Request):
    model_config = ConfigDict(json_schema_extra={"examples": [{"prompt": "Once upon a time"}]})

    prompt: Annotated[
        list[Any], BeforeValidator(_prompts, json_schema_input_type=_Prompt | list[_Prompt])
    ]
    max_tokens: _Count = 16
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    best_of: int = Field(1, description="Only 1, or the same as `n`.")
    suffix: str = Field("", description="What follows the completion, on models that fill in.")
