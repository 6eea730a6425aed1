"""`ailia-py list`: the models in the cache."""

import json
from datetime import datetime
from typing import Annotated

from typer import Option

from .terminal import note, print_table, size

__all__ = ["command"]


def command(
    as_json: Annotated[bool, Option("--json", help="Print JSON, with sizes in bytes.")] = False,
) -> None:
    """List the models that have been downloaded or converted, with their sizes."""
    from ailia_loaders import startup_cache
    from ailia_loaders.hub.cached import ModelCache

    cache = ModelCache()
    if as_json:
        entries = [
            {
                "name": model.name,
                "kind": model.kind,
                "commit": model.commit or None,
                "modified": int(model.modified),
                "bytes": model.size,
            }
            for model in cache.models
        ]
        print(json.dumps(entries, indent=2))
    elif cache.models:
        rows = [
            (m.name, m.kind, m.commit[:7], f"{datetime.fromtimestamp(m.modified):%F}", size(m.size))
            for m in cache.models
        ]
        print_table(["Name", "Kind", "Commit", "Date", "Size"], rows, right=1, fold=False)
        note(f"{size(cache.size)} in all")
    else:
        note("The cache has no models. `ailia-py pull owner/repo` fetches one.")
    if not as_json and (used := startup_cache.size_used()):
        limit = f"{startup_cache.LIMIT_VARIABLE} allows {size(startup_cache.size_limit())}"
        note(f"The start-up cache takes {size(used)}; {limit}.")
