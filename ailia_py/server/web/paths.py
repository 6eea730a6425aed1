"""Clients differ on whether the base URL ends in `/v1`, or in a slash, so every spelling serves."""

import re
from collections.abc import Iterable

from starlette.types import ASGIApp, Receive, Scope, Send

__all__ = ["PathAliases"]

_VERSIONS = re.compile(r"(/+v1(?=/|$))*/*")


class PathAliases:
    """Rewrites a path to the spelling that it has among `paths`, going by its first word."""

    def __init__(self, app: ASGIApp, paths: Iterable[str]) -> None:
        self._app = app
        self._prefixes = {
            _bare(path).partition("/")[0]: "/v1/" if path.startswith("/v1/") else "/"
            for path in paths
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            root = scope.get("root_path", "")
            bare = _bare(scope["path"].removeprefix(root))
            if prefix := self._prefixes.get(bare.partition("/")[0]):
                scope = {**scope, "path": root + prefix + bare}
        await self._app(scope, receive, send)


def _bare(path: str) -> str:
    return _VERSIONS.sub("", path, count=1).rstrip("/")
