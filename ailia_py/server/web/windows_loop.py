"""An event loop for Windows that goes on listening when a client leaves before it is accepted.

asyncio's default closes the listening socket then. Its other loop fails beyond 512 connections.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from typing import Any

__all__ = ["new_loop"]

_NETNAME_DELETED = 64  # a reset, which Python does not count as a ConnectionError


def new_loop() -> asyncio.AbstractEventLoop:
    from asyncio import windows_events

    windows: Any = windows_events  # its names exist only there
    proactor = windows.IocpProactor()
    accept = proactor.accept
    proactor.accept = lambda listener: asyncio.ensure_future(_next_client(accept, listener))
    return windows.ProactorEventLoop(proactor)


async def _next_client(accept: Callable[..., Awaitable[Any]], listener: socket.socket) -> Any:
    while True:
        try:
            return await accept(listener)
        except OSError as error:
            is_reset = getattr(error, "winerror", None) == _NETNAME_DELETED
            if not (is_reset or isinstance(error, ConnectionError)):
                raise
