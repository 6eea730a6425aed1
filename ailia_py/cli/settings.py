"""What shapes an answer of `ailia-py run`, under the names that `/set` and a saved chat use."""

import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from ailia_loaders.text_file import read_text
from ailia_py.chat import ResponseFormat, parse_response_format
from ailia_py.chat.json_input import load_json
from ailia_py.engine import Sampling
from ailia_py.engine.stop_strings import StopFilter
from ailia_py.errors import InvalidInputError

from .options import SAMPLING_OPTIONS, local_path
from .terminal import note

__all__ = ["AnswerSchema", "Settings", "read_schema", "setting_name"]

_OWN = ("max_tokens", "stop", "thinking", "json_schema")
_WHOLE_NUMBERS = ("top_k", "seed", "repeat_last_n", "max_tokens")
_SWITCH = {"on": True, "true": True, "off": False, "false": False}
# Ollama's and llama.cpp's words.
_ALIASES = {
    "temp": "temperature",
    "repeat_penalty": "repetition_penalty",
    "num_predict": "max_tokens",
    "n_predict": "max_tokens",
    "think": "thinking",
    "format": "json_schema",
}


class AnswerSchema:
    """A JSON schema, bare or in OpenAI's wrappers. An empty one stands for any object.

    An answer is held to all of it, or to as much as can be enforced, which a line then says.
    """

    def __init__(self, schema: Any) -> None:
        _require(isinstance(schema, dict), "the schema", "a JSON object")
        self.schema = schema
        self.format: ResponseFormat | None
        if isinstance(schema.get("json_schema"), dict):  # a whole `response_format`
            schema = schema["json_schema"]
        wrapper = schema if "schema" in schema else {"schema": schema}
        request = {"type": "json_schema", "json_schema": wrapper | {"strict": False}}
        try:
            self.format = parse_response_format(request | {"strict": True})
        except InvalidInputError as error:
            self.format = parse_response_format(request)
            cause = str(error).replace("response_format.json_schema.", "").partition("; remove")[0]
            note(f"The schema is not enforced in full: {cause}")
        else:
            if self.format and not self.format.enforced:  # an example of the answer, most often
                note("The schema has no keyword such as type or properties, so any JSON fits it.")


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    thinking: bool = False
    json_schema: AnswerSchema | None = None

    @property
    def answer_format(self) -> ResponseFormat | None:
        return self.json_schema.format if self.json_schema else None

    def to_json(self) -> dict[str, Any]:
        values = {name: getattr(self.sampling, name) for name in SAMPLING_OPTIONS}
        schema = self.json_schema and self.json_schema.schema
        own = self.max_tokens, list(self.stop), self.thinking, schema
        return values | dict(zip(_OWN, own, strict=True))

    def with_value(self, name: str, value: Any) -> Self:
        """A copy with one setting changed. `value` is as `to_json` gives it, and is checked."""
        if name in ("seed", "max_tokens") and value in (None, -1):
            value = None
        elif name in _WHOLE_NUMBERS:
            _require(type(value) is int, name, "a whole number")
            _require(name != "max_tokens" or value > 0, name, "at least 1, or -1 for no limit")
        elif name in SAMPLING_OPTIONS:
            _require(type(value) in (int, float) and abs(value) < 1e30, name, "a finite number")
        elif name == "stop":
            _require(isinstance(value, list), name, "a list of texts")
            value = tuple(StopFilter(value).stops)
        elif name == "thinking":
            _require(isinstance(value, bool), name, "on or off")
        elif name == "json_schema":
            value = None if value is None else AnswerSchema(value)
        else:
            raise InvalidInputError(
                f"{name} is no setting; those are {', '.join(SAMPLING_OPTIONS + _OWN)}"
            )
        if name in SAMPLING_OPTIONS:
            return replace(self, sampling=replace(self.sampling, **{name: value}))
        return replace(self, **{name: value})

    def with_text(self, name: str, text: str) -> Self:
        """`with_value`, for a value as it is typed."""
        value: Any = text
        if text.lower() in ("none", "off") and name in ("max_tokens", "stop", "json_schema"):
            value = [] if name == "stop" else None
        elif name == "stop":
            try:
                # A newline would part words, so NUL stands for it meanwhile.
                value = [w.replace("\0", "\n") for w in shlex.split(text.replace("\\n", "\0"))]
            except ValueError:
                raise InvalidInputError("a stop text has an open quote") from None
        elif name == "thinking":
            value = _SWITCH.get(text.lower())
        elif name == "json_schema":
            value = read_schema(text)
        else:
            with suppress(ValueError):
                value = int(text) if name in _WHOLE_NUMBERS else float(text)
        return self.with_value(name, value)


def setting_name(typed: str) -> str:
    """Our name for a setting that is typed as an option is, or as Ollama calls it."""
    name = typed.lower().lstrip("-").replace("-", "_")
    return _ALIASES.get(name, name)


def read_schema(text: str) -> dict[str, Any]:
    """The schema that `text` spells, or that the file `text` holds. `json` is any object."""
    if text == "json":
        return {}
    is_inline = text.lstrip().startswith(("{", "["))
    where = "the schema" if is_inline else text
    schema = load_json(text if is_inline else read_text(local_path(text)), where)
    _require(isinstance(schema, dict), where, "a JSON object")
    return schema


def _require(is_met: bool, name: str, what: str) -> None:
    if not is_met:
        raise InvalidInputError(f"{name} must be {what}")
