"""Fields that a request has and nothing reads: which may be ignored, and how a client is told."""

import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from .errors import ApiError

__all__ = ["IGNORED_HEADER", "IgnoredFields", "ignorable", "ignored_header"]

IGNORED_HEADER = "X-Ailia-Ignored-Fields"

_NAME_LENGTH = 64  # of a name as it is shown
_HEADER_LENGTH = 1024  # nginx takes 4 KiB for all of a response's headers
_MOST_LOGGED = 256

# Other servers' settings, which their clients send unasked, and the values that change no answer.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "cache_prompt": (True, False),
    "function_call": ("auto", "none"),
    "typical_p": (1,),
    "verbosity": ("medium",),
}

# These say what an answer must be, or bring input, so an answer without them would be a wrong one.
# Each is listed under what takes its place here.
_BINDING = {
    "response_format": "format guided_json json_schema",
    "grammar": "ebnf grammar_string guided_choice guided_grammar guided_regex regex",
    "response_format or grammar": "grammar_lazy structural_tag structured_outputs",
    "logit_bias": "allowed_token_ids bad_words banned_strings banned_tokens custom_token_bans",
    "stop": "include_stop_str_in_output stop_sequence stop_sequences stop_token_ids",
    "ignore_eos": "ban_eos_token min_tokens",
    "max_tokens": "max_output_tokens",
    "tools": "function_call functions",
    "messages": "documents image_data images instructions system",
    "echo and logprobs in /v1/completions": "prompt_logprobs",
    "the server's --chat-template": "chat_template",
    "model, with a name from the server's --lora NAME=PATH": "lora",
    "": "audio prompt_embeds",
}
_INSTEAD = {name: instead for instead, names in _BINDING.items() for name in names.split()}


def ignorable(unread: Mapping[str, Any]) -> list[str]:
    """The names of the `unread` fields that ask for something. One that binds the answer raises."""
    names = []
    for name, value in unread.items():
        if value in _NEUTRAL.get(name, ()):
            continue
        if name not in _INSTEAD:
            names.append(name)
        elif value:
            raise _unsupported(name, _INSTEAD[name] and f"; use {_INSTEAD[name]}")
    return names


class IgnoredFields:
    """Logs each name the first time that it is ignored. If `strict`, it refuses them instead."""

    def __init__(self, strict: bool) -> None:
        self._strict = strict
        self._logged: set[str] = set()
        self._lock = threading.Lock()

    def __call__(self, names: Iterable[str]) -> list[str]:
        names = list(dict.fromkeys(names))
        if names and self._strict:
            raise _unsupported(names[0])
        with self._lock:
            new = sorted(set(map(_shown, names[:_MOST_LOGGED])) - self._logged)
            self._logged.update(new := new[: _MOST_LOGGED - len(self._logged)])
            rest = "; no more will be logged" * (len(self._logged) == _MOST_LOGGED)
        if new:
            logging.getLogger(__name__).warning("Ignored in a request: %s%s", ", ".join(new), rest)
        return names


def ignored_header(names: Sequence[str]) -> dict[str, str]:
    """The response header that lists `names`, if there are any. It counts those that overflow."""
    shown: list[str] = []
    room = _HEADER_LENGTH
    for name in map(_shown, names):
        if (room := room - len(name) - 2) < 0:
            shown.append(f"+{len(names) - len(shown)} more")
            break
        shown.append(name)
    return {IGNORED_HEADER: ", ".join(shown)} if shown else {}


def _shown(name: str) -> str:
    """Percent-encoded, so that it can neither end a header nor steer a terminal."""
    text = quote(name[: _NAME_LENGTH + 1], safe="[]", errors="replace") or '""'
    return text if len(text) <= _NAME_LENGTH else text[:_NAME_LENGTH] + "..."


def _unsupported(name: str, advice: str = "") -> ApiError:
    return ApiError(f"{name} is not supported{advice}", name, code="unsupported_parameter")
