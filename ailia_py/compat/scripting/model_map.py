"""Opens small models in place of the files that an app names in its source."""

import os
from pathlib import Path
from typing import Literal

from ailia_loaders.text_file import read_text
from ailia_py.compat.scripting.reading import located, objects_in, path_matches, value_of
from ailia_py.errors import AiliaError, ScriptError

__all__ = ["FileKind", "ModelMap"]

FileKind = Literal["model", "projector", "assistant"]


class ModelMap:
    """`value` is a JSON object from patterns to sources, or the path of a file that holds one.

    Errors call it `name`. A source is as for `load_model`, and relative to that file.
    """

    def __init__(self, value: str, name: str) -> None:
        text, folder = value, Path()
        if not value.lstrip().startswith("{"):
            if value.lower().endswith(".gguf"):
                raise ScriptError(f'{name} is a map, such as {{"*.gguf": "small.gguf"}}')
            with located(name):
                text, folder = read_text(path := Path(value).expanduser()), path.parent
            name = value
        self._name, self._folder = name, folder.absolute()
        self._sources: dict[str, str | None] = {}
        for where, entry in objects_in(text, name):
            with located(where):
                given = {pattern: value_of(entry, pattern, str) for pattern in entry}
            self._sources |= {k: v for k, v in given.items() if k not in self._sources}

    def leaves_out(self, path: Path) -> bool:
        """Whether `path` is mapped to null."""
        return (pattern := self._pattern(path)) is not None and self._sources[pattern] is None

    def resolve(self, path: Path, kind: FileKind) -> Path | None:
        """The file to open in place of `path`, if a pattern fits it."""
        if (pattern := self._pattern(path)) is None:
            return None
        if (source := self._sources[pattern]) is None:
            raise ScriptError(f"{self._name} maps the {kind} {path} to null; only an assistant can")
        from ailia_loaders.hub import sources

        beside = self._folder / source
        is_local = os.path.exists(beside) or os.path.isdir(str(beside).rpartition(":")[0])  # noqa: PTH110, PTH112
        try:
            return getattr(sources, f"resolve_{kind}")(beside if is_local else source)
        except AiliaError as error:
            raise type(error)(f"{self._name} maps {path} to {source}: {error}") from error

    def _pattern(self, path: Path) -> str | None:
        return next((each for each in self._sources if path_matches(str(path), each)), None)
