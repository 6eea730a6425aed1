"""Content parts as transformers' chat templates take them, as ours. No URL is fetched."""

import os
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ailia_py.chat.json_input import field
from ailia_py.chat.openai_parts import from_base64
from ailia_py.errors import InvalidInputError

__all__ = ["from_transformers_part"]

_OWN_KEYS = ("file_path", "data")
_OTHER_KEYS = ("path", "url", "base64")


def from_transformers_part(part: Mapping[str, Any], where: str) -> Mapping[str, Any]:
    """An image or audio part with its source in `file_path` or `data`, whichever key it was under.

    A key whose value is None is absent, since a `datasets` table gives each part all keys.
    """
    if not isinstance(kind := part.get("type"), str) or kind not in ("image", "audio"):
        return part
    given = [key for key in (*_OWN_KEYS, kind, *_OTHER_KEYS) if part.get(key) is not None]
    # Beside ailia's own keys, others have always been ignored.
    if len(keys := [key for key in given if key in _OWN_KEYS] or given) != 1:
        raise InvalidInputError(
            f"{where} needs exactly one of file_path and data, or of {kind}, path, url and base64; "
            f"it has {' and '.join(keys) or 'none'}"
        )
    [key], source = keys, part[keys[0]]
    if key == "file_path":
        return part
    if key != "data" and isinstance(source, Mapping) and source.keys() == {"bytes", "path"}:
        source = source["bytes"] or source["path"]  # a column that `datasets` has not decoded
    if key == "base64":
        source = from_base64(field(part, key, str, where), f"{where}.{key}")
    elif key != "data" and isinstance(source, str | os.PathLike):
        if not (isinstance(source, str) and source.startswith("data:")):
            return {"type": kind, "file_path": source}
        source = from_base64(source, f"{where}.{key}")
    return {"type": kind, "data": _with_rate(source, part) if kind == "audio" else source}


def _with_rate(source: Any, part: Mapping[str, Any]) -> Any:
    """A bare waveform takes the rate that stands beside it. Any other source has its own."""
    from ailia_loaders.media.arrays import RATE_KEYS, is_array

    rates = {key: part[key] for key in RATE_KEYS if part.get(key) is not None}
    if isinstance(source, list):  # samples, channels, or a waveform and its rate
        is_bare = len(source) != 2 or not any(isinstance(each, Real) for each in source)
    else:
        is_bare = is_array(source)
    return {"array": source, **rates} if rates and is_bare else source
