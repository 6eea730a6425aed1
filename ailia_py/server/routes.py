"""The table of what may be posted."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel

from ailia_py.chat.json_input import load_json

from .anthropic import (
    MESSAGES_URL,
    MessagesRequest,
    anthropic_error,
    count_message_tokens,
    create_message,
)
from .errors import ApiError
from .job import Job
from .requests import ChatRequest, CompletionRequest
from .responses import (
    RESPONSES_URL,
    ResponsesRequest,
    ResponseStore,
    count_input_tokens,
    create_response,
)
from .service import CHAT_URL, COMPLETION_URL, Service
from .tokens import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from .transcription import FORM, TRANSCRIPTION_URL, TranscriptionRequest, read_form, transcribe
from .writer import JSON, Answer, Json

__all__ = ["Route", "error_body", "post_routes"]


def _read_json(body: bytes, content_type: str) -> Any:
    """Whatever the `content_type`: `curl -d` calls JSON a form."""
    try:
        text = body.decode(errors="surrogatepass")
    except UnicodeDecodeError as error:
        raise ApiError(f"the body is not UTF-8: {error}") from None
    return load_json(text, "the body")


class Route(NamedTuple):
    """`prepare` gets what `read` makes of a body and its content type. Any thread may call them."""

    name: str  # for the OpenAPI page, as are `body` and `media_type`
    body: type[BaseModel]
    prepare: Callable[[Any], Job | Answer]
    media_type: str = JSON
    read: Callable[[bytes, str], Any] = _read_json


def post_routes(service: Service, store: ResponseStore) -> dict[str, Route]:
    """By path."""
    return {
        CHAT_URL: Route("create_chat_completion", ChatRequest, partial(service.job, CHAT_URL)),
        COMPLETION_URL: Route(
            "create_completion", CompletionRequest, partial(service.job, COMPLETION_URL)
        ),
        RESPONSES_URL: Route(
            "create_response", ResponsesRequest, partial(create_response, service, store)
        ),
        f"{RESPONSES_URL}/input_tokens": Route(
            "count_input_tokens", ResponsesRequest, partial(count_input_tokens, service, store)
        ),
        MESSAGES_URL: Route("create_message", MessagesRequest, partial(create_message, service)),
        f"{MESSAGES_URL}/count_tokens": Route(
            "count_message_tokens", MessagesRequest, partial(count_message_tokens, service)
        ),
        TRANSCRIPTION_URL: Route(
            "transcribe", TranscriptionRequest, partial(transcribe, service), FORM, read_form
        ),
        "/tokenize": Route("tokenize", TokenizeRequest, partial(tokenize, service)),
        "/detokenize": Route("detokenize", DetokenizeRequest, partial(detokenize, service)),
    }


def error_body(path: str, error: ApiError) -> Json:
    """`error` as the clients of `path` read it."""
    return anthropic_error(error) if path.startswith(MESSAGES_URL) else error.body()
