"""Runs the engine on the calling thread, and uvicorn beside it."""

import asyncio
import signal
import socket
import sys
import threading
from collections.abc import Iterable

import uvicorn
from fastapi import FastAPI

from ailia_py.errors import InvalidInputError, StateError

from ..dispatcher import Dispatcher
from ..service import Service
from . import windows_loop
from .app import create_app

__all__ = ["Server", "listen"]

_IDLE_SECONDS = 0.1  # how soon an idle engine notices that the server has stopped
_CLOSING_SECONDS = 2  # for requests to notice that they were cut off, before they are cancelled


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens on `host` and `port`. Port 0 takes any free one."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        raise InvalidInputError(f"cannot listen on {host}, port {port}: {error}") from error
    # Connections inherit this. Without it, a token can wait 40 ms for the last one's receipt.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Uvicorn(uvicorn.Server):
    """Hangs up when the grace period ends, so that each request ends as if its client had left."""

    def __init__(self, app: FastAPI, grace_period: int) -> None:
        patience = grace_period + _CLOSING_SECONDS
        super().__init__(
            uvicorn.Config(app, lifespan="off", ws="none", timeout_graceful_shutdown=patience)
        )
        self._grace_period = grace_period

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        if sys.platform == "win32":
            with asyncio.Runner(loop_factory=windows_loop.new_loop) as runner:
                runner.run(self.serve(sockets))
        else:
            super().run(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._grace_period, self._hang_up)
        await super().shutdown(sockets)

    def _hang_up(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # `close` would wait for the client to read what is left


class Server:
    """Serves `service` on `listener`. `queue`, `api_key` and `allow_origins` are `create_app`'s.

    After `stop`, accepted requests have `grace_period` seconds to finish.
    """

    def __init__(
        self,
        service: Service,
        listener: socket.socket,
        queue: int = 64,
        api_key: str | None = None,
        grace_period: int = 20,
        allow_origins: Iterable[str] = (),
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self._listener, self._dispatcher = listener, Dispatcher(service.engine)
        app = create_app(service, self._dispatcher, queue, api_key, allow_origins)
        self._uvicorn = _Uvicorn(app, grace_period)

    def run(self) -> None:
        """Serve until `stop` is called and the accepted requests are answered, or cut off."""
        web = threading.Thread(target=self._uvicorn.run, args=([self._listener],), daemon=True)
        web.start()
        while web.is_alive():
            self._dispatcher.step(_IDLE_SECONDS)
        if not self._uvicorn.should_exit:
            raise StateError("the HTTP server has stopped; its log has the cause")

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def stop_on_signals(self) -> None:
        """The first SIGTERM or Ctrl-C starts the grace period; the second ends the process."""
        numbers = [signal.SIGTERM, signal.SIGINT]
        if sys.platform == "win32":  # where one program stops another by Ctrl-Break
            numbers.append(signal.SIGBREAK)

        def handle(*_: object) -> None:
            self.stop()
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)

        for number in numbers:
            signal.signal(number, handle)
