"""The table of what may be posted."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel

from ailia_py.chat.json_input import load_json

from .errors import ApiError
from .job import Job
from .requests import ChatRequest, CompletionRequest
from .service import CHAT_URL, COMPLETION_URL, Service
from .writer import JSON, Answer, Json

__all__ = ["Route", "post_routes"]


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
    refusal: Callable[[ApiError], Json] = ApiError.body


def post_routes(service: Service) -> dict[str, Route]:
    """By path."""
    return {
        CHAT_URL: Route("create_chat_completion", ChatRequest, partial(service.job, CHAT_URL)),
        COMPLETION_URL: Route(
            "create_completion", CompletionRequest, partial(service.job, COMPLETION_URL)
        ),
    }
