"""Which web pages may use the server. A request with no `Origin` comes from no other site."""

import ipaddress
import re
from collections.abc import Callable, Iterable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ailia_py.errors import InvalidInputError

from ..errors import ApiError
from ..ignored import IGNORED_HEADER
from ..writer import JSON

__all__ = ["Origins", "origin_pattern"]

# Not "null", which any site can send from a sandboxed frame.
_LOCAL = re.compile(
    r"https?://(([a-z0-9-]+\.)*localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])(:\d+)?"
    r"|(app|file|tauri|vscode-file|vscode-webview)://.*"
)
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def origin_pattern(origins: Iterable[str]) -> re.Pattern[str]:
    """Matches the `origins`, in which `*` stands for any text. A page's URL means its origin."""
    patterns = []
    for given in (part.strip() for each in origins for part in each.split(",")):
        if not (found := re.match(r"[*]$|null$|[a-z*][a-z0-9+.-]*://[^/?#\s]*", given.lower())):
            raise InvalidInputError(f"{given!r} is no origin; write one as https://example.com")
        origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", found[0])
        patterns.append(".*".join(map(re.escape, origin.split("*"))))
    return re.compile("|".join(patterns) or "(?!)")


class Origins:
    """Gives CORS headers to local origins and the `allowed` ones, and to no other.

    Unless a key guards the model, it also refuses what another site can post without asking first.
    """

    def __init__(
        self,
        app: ASGIApp,
        allowed: re.Pattern[str],
        has_key: bool,
        refuse: Callable[[Scope, ApiError], Response],
    ) -> None:
        self._app, self._allowed, self._has_key, self._refuse = app, allowed, has_key, refuse
        self._with_cors = CORSMiddleware(
            app,
            allow_origin_regex=".*",
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,  # Chrome asks when a public page calls a local server
            expose_headers=[IGNORED_HEADER, "Retry-After"],
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app_for(scope)(scope, receive, send)

    def _app_for(self, scope: Scope) -> ASGIApp:
        headers = Headers(scope=scope) if scope["type"] == "http" else Headers()
        if (origin := headers.get("origin")) is None:
            return self._app
        if self._allowed.fullmatch(origin):
            return self._with_cors
        if _LOCAL.fullmatch(origin):  # a proxy may add the headers too, and browsers refuse two
            is_proxied = any(name in headers for name in _PROXY_HEADERS)
            return self._app if is_proxied else self._with_cors
        unasked = scope["method"] == "POST" and not self._has_key and _is_unasked(scope, headers)
        if unasked or scope["method"] == "OPTIONS":
            message = f"the origin {origin:.200} is not allowed; see the option --allow-origin"
            return self._refuse(scope, ApiError(message, status=403, code="origin_not_allowed"))
        return self._app


def _is_unasked(scope: Scope, headers: Headers) -> bool:
    """Whether another site could post this with no preflight. Only a proxy can have passed one."""
    if headers["origin"].partition("://")[2] == headers.get("host"):
        return _is_rebound(scope, headers["origin"])
    if headers.get("sec-fetch-site") == "same-origin":  # through a proxy that rewrites the host
        return False
    has_token = "x-api-key" in headers or headers.get("authorization", "").startswith("Bearer ")
    content_type = headers.get("content-type", "").partition(";")[0].strip().lower()
    return content_type != JSON and not has_token


def _is_rebound(scope: Scope, origin: str) -> bool:
    """A site that points its own name at 127.0.0.1 is its own origin there, on our very port."""
    address, port = scope.get("server") or ("", None)
    try:
        return (urlsplit(origin).port or 80) == port and ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
