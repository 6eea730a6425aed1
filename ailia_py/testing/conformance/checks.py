"""What a check is, and how it fails. `assert` would show no values, and `python -O` drops it."""

from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

__all__ = ["Check", "Kind", "Mismatch", "Skip", "check", "holds", "same"]


class Kind(StrEnum):
    DOCUMENTED = "documented"  # the vendor's header, guides or wrappers say so
    APPS = "apps"  # the vendor's wrappers and apps break without it
    CHOICE = "choice"  # the vendor is silent, and ailia-py does this


class Check(NamedTuple):
    """The other parameters of `function`, beside those in `case`, name `Fixtures`."""

    name: str
    kind: Kind
    function: Callable[..., None]
    case: dict[str, Any]


class Mismatch(AssertionError):
    """The library did something else than the check expects."""


class Skip(Exception):
    """The check cannot be made with this library or these files."""


def check(kind: Kind, /, **cases: Sequence[Any]) -> Callable[[Any], Any]:
    """Make a function a check, or one for each value of the one parameter that `cases` names."""

    def add(function: Any) -> Any:
        name = function.__name__
        made = [
            Check(f"{name}[{value}]", kind, function, {parameter: value})
            for parameter, values in cases.items()
            for value in values
        ] or [Check(name, kind, function, {})]
        function.checks = [*made, *getattr(function, "checks", ())]
        return function

    return add


def holds(condition: object, otherwise: str = "this does not hold") -> None:
    if not condition:
        raise Mismatch(otherwise)


def same(*values: object, about: object = "") -> None:
    """All `values` are equal. The last is the expected one."""
    for value in values[:-1]:
        if value != values[-1]:
            subject = f"{about}: " if about else ""
            raise Mismatch(f"{subject}got {value!r:.300}, not {values[-1]!r:.300}")
