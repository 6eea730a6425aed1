"""Keeps the released names of arguments that have been renamed."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

__all__ = ["keeps_old_keywords"]

Target = TypeVar("Target", bound=Callable[..., Any])

_OLD_NAMES = {"context": "run", "hparams": "keys"}


def keeps_old_keywords(target: Target) -> Target:
    """Lets a function, or each method of a class, take `run=` and `keys=` as it once did."""
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            if isinstance(member, staticmethod):
                setattr(target, name, staticmethod(keeps_old_keywords(member.__func__)))
            elif inspect.isfunction(member):
                setattr(target, name, keeps_old_keywords(member))
        return target
    parameters = inspect.signature(target).parameters
    renamed = {old: new for new, old in _OLD_NAMES.items() if new in parameters}

    @wraps(target)
    def accepting(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return target(*args)
        old = {new: kwargs.pop(name) for name, new in renamed.items() if name in kwargs}
        return target(*args, **kwargs, **old)

    return cast(Target, accepting) if renamed else target
