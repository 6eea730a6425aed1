"""The sampling settings that a model's authors put in its file, under `general.sampling`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ailia_py.errors import BrokenFileError, InvalidInputError

from .options import ModelOptions
from .terminal import note

if TYPE_CHECKING:
    from ailia_py.models import Decoder

__all__ = ["with_file_sampling"]

_OPTIONS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "penalty_last_n": "repeat_last_n",
}
_WITHOUT_SAMPLER = ("sequence", "mirostat", "xtc_probability")  # llama.cpp has them


def with_file_sampling(options: ModelOptions, model: "Decoder") -> ModelOptions:
    """`options`, with the settings of `model` where `--sampling model` asks for them.

    An option that the user has set stays. If the file's others differ from ours, a line says so.
    """
    taking, defaults = options.sampling_from == "model", ModelOptions(options.model)
    differing = {}
    for key, name in _OPTIONS.items():
        is_set = name in options.given or getattr(options, name) != getattr(defaults, name)
        if key in model.file_sampling and not is_set:
            try:
                value = _checked(defaults, name, model.file_sampling[key])
            except InvalidInputError as error:
                if taking:
                    raise BrokenFileError(f"general.sampling.{key} in the file: {error}") from None
                continue
            if value != getattr(defaults, name):
                differing[name] = value
    if not taking:
        if differing:
            note(f"The model's file suggests {_flags(differing)}; --sampling model takes that.")
        return options
    if differing:
        note(f"Sampling as the model's file suggests: {_flags(differing)}")
    elif not model.file_sampling:
        note("The model's file has no sampling settings, so ailia's apply.")
    if lacking := [key for key in _WITHOUT_SAMPLER if model.file_sampling.get(key)]:
        note(f"The file's sampling settings {', '.join(lacking)} are not supported, and left out.")
    return replace(options, sampling_from="ailia", **differing)


def _checked(defaults: ModelOptions, name: str, value: Any) -> Any:
    if type(value) not in (int, float):
        raise InvalidInputError(f"it holds a {type(value).__name__}, not a number")
    if isinstance(value, float):
        value = float(f"{value:.6g}")  # the file has float32, in which 0.95 is 0.949999988
    value = max(value, 0) if name == "top_k" else value  # vLLM's -1
    replace(defaults, **{name: value}).sampling()
    return value


def _flags(values: dict[str, Any]) -> str:
    return " ".join(f"--{name.replace('_', '-')} {value:g}" for name, value in values.items())
