"""A tower's metadata, checked as it is read."""

import math
from dataclasses import dataclass
from typing import Any

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import BrokenFileError

__all__ = ["Settings"]

_LARGEST = 1 << 30
_BRIGHTEST = 1e4  # pixels are in [0, 1]


@dataclass(frozen=True)
class Settings:
    """The keys under `clip.vision` or `clip.audio`."""

    file: GGUFFile
    tower: str

    def size(
        self, key: str, default: int | None = None, multiple_of: int = 1, most: int = _LARGEST
    ) -> int:
        value = self._get(key, default)
        if type(value) is not int or value < 1 or value % multiple_of:
            wanted = f"multiple of {multiple_of}" if multiple_of > 1 else "integer"
            raise self._wrong(key, f"a positive {wanted}")
        if value > most:
            raise self._wrong(key, f"at most {most:,}")
        return value

    def accept(self, key: str, *values: Any) -> None:
        """Let the file have `key`, if it has one of the `values` that the code computes with."""
        self.file.usage.accept(f"clip.{self.tower}.{key}", *values)

    def heads(self, head_multiple: int = 1) -> tuple[int, int]:
        """The number of attention heads, and the size of each."""
        count = self.size("attention.head_count")
        self.accept("attention.head_count_kv", count)
        return count, self.size("embedding_length", multiple_of=count * head_multiple) // count

    def epsilon(self) -> float:
        key = "attention.layer_norm_epsilon"
        value = self._get(key, None)
        if not isinstance(value, float) or not 0 < value < 1:
            raise self._wrong(key, "a small positive number")
        return value

    def marked(self, key: str, count: int) -> list[int]:
        """The indices at which a list of `count` booleans is true; none if the key is absent."""
        value = self._get(key, [])
        if not isinstance(value, list) or len(value) not in (0, count):
            raise self._wrong(key, f"a list of {count} booleans")
        return [index for index, flag in enumerate(value) if flag]

    def colour(self, key: str, above: float = -math.inf) -> list[float]:
        value = self._get(key, None)
        is_triple = isinstance(value, list) and len(value) == 3
        least = max(above, -_BRIGHTEST)
        if not (
            is_triple and all(isinstance(v, int | float) and least < v < _BRIGHTEST for v in value)
        ):
            raise self._wrong(key, f"three numbers between {least:g} and {_BRIGHTEST:g}")
        return [float(v) for v in value]

    def _get(self, key: str, default: Any) -> Any:
        name = f"clip.{self.tower}.{key}"
        return self.file.require(name) if default is None else self.file.get(name, default)

    def _wrong(self, key: str, wanted: str) -> BrokenFileError:
        found = repr(self._get(key, ""))[:80]
        return BrokenFileError(
            f"{self.file.path}: clip.{self.tower}.{key} must be {wanted}, not {found}"
        )
