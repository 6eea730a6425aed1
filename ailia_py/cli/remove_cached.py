"""`ailia-py rm`: remove models from the cache."""

import os
from typing import Annotated

from typer import Argument, Option

from ailia_py.errors import FileAccessError, InvalidInputError

from .options import local_path
from .terminal import note, size

__all__ = ["command"]


def command(
    names: Annotated[
        list[str], Argument(metavar="NAME...", help="As `list` shows it, with or without the type.")
    ],
    everything: Annotated[
        bool, Option("--all", help="Let a name without a type stand for several models.")
    ] = False,
) -> None:
    """Remove models from the cache. If one name is wrong, nothing is removed."""
    from ailia_loaders.hub.cached import ModelCache

    cache, found = ModelCache(), []
    for name in names:
        try:
            found += cache.named(name, everything)
        except FileAccessError:
            if name and os.path.lexists(local_path(name)):
                raise InvalidInputError(
                    f"{name} is a path; rm takes only the names that `ailia-py list` shows"
                ) from None
            raise
    chosen = list(dict.fromkeys(found))
    freed = cache.remove(chosen)

    left = ModelCache().models
    if stuck := [model for model in chosen if model in left]:  # the hub's client only logs it
        raise FileAccessError(f"cannot remove {stuck[0].name}")
    for model in chosen:
        note(f"Removed {model.name}")
    note(f"Freed {size(freed)}.")
    repositories = {model.repository for model in chosen}
    for model in left:
        if model.repository in repositories:
            note(f"Kept {model.name} ({size(model.size)})")
