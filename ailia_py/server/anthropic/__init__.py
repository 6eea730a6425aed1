"""Anthropic's Messages API."""

from .request import MESSAGES_URL, MessagesRequest, count_message_tokens, create_message
from .writer import anthropic_card, anthropic_error

__all__ = [
    "MESSAGES_URL",
    "MessagesRequest",
    "anthropic_card",
    "anthropic_error",
    "count_message_tokens",
    "create_message",
]
