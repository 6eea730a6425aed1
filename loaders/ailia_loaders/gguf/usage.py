"""What a loader has read of a file, so that it can refuse one that holds more."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import islice
from typing import Any

from ailia_loaders.errors import UnsupportedError

__all__ = ["Usage"]

_NAMED = 4  # in one error
# Publishers keep notes under prefixes of their own. These keys are no notes: they say that the
# weights are stored rotated, and need the same transform of the activations.
_TRANSFORM = "hadamard."
# For runtimes that round activations to the weights' type, as ours does not.
_ACTIVATION_SCALES = "*.input_scale"


class Usage:
    """The keys and tensors of one file that are accounted for. Patterns are shell patterns."""

    def __init__(self, name: str, metadata: Mapping[str, Any], tensors: Collection[str]) -> None:
        self._name, self._metadata, self._tensors = name, metadata, tensors
        self.keys: set[str] = set()
        self.tensors: set[str] = set()
        self.harmless_keys: set[str] = set()
        self.harmless_tensors = {_ACTIVATION_SCALES}

    def accept(self, key: str, *values: Any) -> None:
        """Account for `key` if it has one of `values`, which are those that we compute with."""
        if any(_same(self._metadata.get(key), value) for value in values):
            self.keys.add(key)

    def check(self, prefix: str) -> None:
        """Refuse the file if a tensor, or a key that starts with `prefix`, is unaccounted for."""
        governed = (k for k in self._metadata if k.startswith(prefix) or _TRANSFORM in k)
        keys = _first_others(governed, self.keys, self.harmless_keys)
        tensors = _first_others(self._tensors, self.tensors, self.harmless_tensors)
        found = [f"the key {key[:100]} = {self._metadata[key]!r:.40}" for key in keys]
        found += [f"the tensor {name[:100]}" for name in tensors]
        if found:
            listed = ", ".join(found[:_NAMED]) + (" and more" if len(found) > _NAMED else "")
            raise UnsupportedError(
                f"{self._name} holds what is not supported, and may give wrong results if that "
                f"is left out: {listed}"
            )


def _first_others(names: Iterable[str], used: set[str], harmless: set[str]) -> Iterator[str]:
    unused = (name for name in names if name not in used)
    others = (name for name in unused if not any(fnmatchcase(name, each) for each in harmless))
    return islice(others, _NAMED + 1)


def _same(stored: Any, value: Any) -> bool:
    if isinstance(stored, float) and isinstance(value, int | float):
        return math.isclose(stored, value, rel_tol=1e-5)  # files hold float32
    return bool(stored == value)
