"""OpenAI's Responses API."""

from .request import RESPONSES_URL, ResponsesRequest, count_input_tokens, create_response
from .store import ResponseStore

__all__ = [
    "RESPONSES_URL",
    "ResponseStore",
    "ResponsesRequest",
    "count_input_tokens",
    "create_response",
]
