"""What one rendering of a chat template may spend, and what an operation is about to cost."""

import re
import sys
import time
from collections.abc import Collection, Mapping, Sized
from types import MethodType
from typing import Any

__all__ = ["Budget", "OverBudgetError"]

SECONDS = 2.0  # of the rendering thread's own CPU time; all three grow with the input
VALUE_SIZE = 1 << 20
TOTAL_SIZE = 1 << 25
MAX_INTEGER_BITS = 4096
_LONG = 256
_SLOT = 16  # the size counted for a number, or for a place in a container

_PADDING = {"center", "ljust", "rjust", "zfill", "round"}
_SEARCHES = {"strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"}
_PERCENT_SPEC = re.compile(r"[%)]([-#+ 0-9.*]+)")
_BRACE_SPEC = re.compile(r":([^{}:]*[{}])")


class OverBudgetError(BaseException):
    """Not an `Exception`, since Jinja swallows those in places."""


class Budget:
    def __init__(self, variables: Mapping[str, Any]) -> None:
        # Holding each container keeps its id from being reused.
        self._sizes: dict[int, tuple[object, int]] = {}
        self._left = float("inf")
        self._long_texts: dict[int, str] = {}
        size = self.size(variables)
        self._value_limit = VALUE_SIZE + 8 * size
        self._left = TOTAL_SIZE + 64 * size
        self._seconds = SECONDS + size * 5e-6
        self._cpu_deadline = time.thread_time() + self._seconds
        self._next_look = time.monotonic() + self._seconds

    def tick(self) -> None:
        if time.monotonic() > self._next_look:  # far cheaper to read than the thread's clock
            left = self._cpu_deadline - time.thread_time()
            if left <= 0:
                raise OverBudgetError(f"it ran for more than {self._seconds:.0f} s")
            self._next_look = time.monotonic() + left

    def size(self, value: Any) -> int:
        """About the length of the value in print: what is shared counts each time it appears."""
        if isinstance(value, str):
            return len(value)
        if isinstance(value, int):
            return _SLOT + value.bit_length() // 3
        if isinstance(value, range):
            return _SLOT * len(value)
        if isinstance(value, MethodType):
            return _SLOT + self.size(value.__self__)
        if not isinstance(value, Collection) or type(value).__module__ != "builtins":
            return _SLOT
        if id(value) not in self._sizes:
            self.spend(_SLOT * len(value))
            items = [*value, *value.values()] if isinstance(value, dict) else value
            self._sizes[id(value)] = value, _SLOT + sum(_SLOT + self.size(x) for x in items)
        return self._sizes[id(value)][1]

    def allow(self, size: int) -> None:
        if size > self._value_limit:
            raise OverBudgetError(f"it builds a value larger than {self._value_limit:,} characters")

    def charge(self, value: Any) -> Any:
        """Account for a value that the template has just made, and return it."""
        self.tick()
        size = self.size(value)
        self.allow(size)
        if isinstance(value, str) and size >= _LONG:
            if self._long_texts.get(id(value)) is not value:
                self._long_texts[id(value)] = value
                self.spend(size)
        elif isinstance(value, str):
            self.spend(size + _SLOT)
        elif isinstance(value, int) and value.bit_length() > MAX_INTEGER_BITS:
            raise OverBudgetError(f"it builds a number of more than {MAX_INTEGER_BITS} bits")
        return value

    def spend(self, size: int) -> None:
        self._left -= size
        if self._left >= 0:
            return
        # Some templates build their output as `text = text + piece`. Give back the old texts,
        # to which only this table and the call's argument refer.
        texts = self._long_texts
        for key in [key for key in texts if sys.getrefcount(texts[key]) <= 2]:
            self._left += len(texts.pop(key))
        if self._left < 0:
            raise OverBudgetError("it uses too much memory")

    def allow_operator(self, operator: str, left: Any, right: Any) -> None:
        if operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    self.allow(self.size(sequence) * count)
        elif operator == "**" and isinstance(left, int) and isinstance(right, int):
            if (left.bit_length() - 1) * right > MAX_INTEGER_BITS:
                raise OverBudgetError(f"it builds a number of more than {MAX_INTEGER_BITS} bits")
        elif operator == "%" and isinstance(left, str):
            self.allow_call("%", left, [right])

    def allow_call(self, name: str, subject: Any, arguments: list[Any]) -> None:
        """Refuse, before it runs, a filter or method whose result or work dwarfs its input."""
        if not arguments:
            return
        size, given = self.size(subject), sum(map(self.size, arguments))
        self.allow(given)
        number = max((abs(x) for x in arguments if isinstance(x, int)), default=0)
        if name in _PADDING:
            self.allow(number)
        elif name in ("batch", "slice"):
            self.allow(number * given)
        elif name in ("indent", "expandtabs"):
            text = str(subject)
            self.allow((len(text.splitlines()) + text.count("\t") + 1) * (number + given))
        elif name == "replace" and len(arguments) > 1:
            self.allow(str(subject).count(str(arguments[0])) * self.size(arguments[1]))
        elif name == "join":
            self.allow(len(subject) * self.size(arguments[0]))
        elif name == "sum" and any(isinstance(x, list | tuple) for x in arguments):
            self.allow(len(subject) * (size + given) // 1000)
        elif name in _SEARCHES:
            self.allow(size * given // 1000)
        elif name in ("%", "format"):
            text = str(subject)
            spec, opener = (_PERCENT_SPEC, "%") if name == "%" else (_BRACE_SPEC, "{")
            specs = " ".join(spec.findall(text))
            if ("*" if name == "%" else "{") in specs:
                raise OverBudgetError("it formats with a computed width")
            widths = sum(int(digits[:20]) for digits in re.findall(r"[^\D0]\d*", specs))
            self.allow(widths + text.count(opener) * given)
