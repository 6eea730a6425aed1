"""One completion request over HTTP, from its first byte to its last."""

import asyncio
import json
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ailia_py.chat.json_input import load_json

from ..dispatcher import Dispatcher
from ..errors import ApiError, api_error
from ..job import Job
from ..service import MAX_BODY_BYTES, Service
from .metrics import Metrics

__all__ = ["Desk", "Exchange", "ServerState", "error_response"]

UPLOAD_SECONDS = 120  # a stalled upload must not keep its place in the queue
_CLIENT_LEFT = 499  # nginx's status for it; seen only in the metrics
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


@dataclass
class ServerState:
    """What the exchanges share. Only the event loop changes it."""

    service: Service
    dispatcher: Dispatcher
    metrics: Metrics
    free_places: int  # for open requests: the slots and the queue


Desk = ServerState  # the released name


class Exchange(Response):
    """A response that reads its own request, so that one block holds the place and the slot."""

    def __init__(self, desk: ServerState, url: str) -> None:  # `desk` is the released name
        super().__init__()
        self._state, self._url = desk, url
        self._job: Job | None = None
        self._wakeup = asyncio.Event()
        self._streaming = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, start, status = self._state, time.monotonic(), 200
        has_place = state.free_places > 0
        state.free_places -= has_place
        try:
            if not has_place:
                raise ApiError("the queue is full; try again", status=429, code="queue_full")
            self._job = await run_in_threadpool(self._prepare, await _read(Request(scope, receive)))
            await self._answer(self._job, scope, receive, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error = api_error(cause)
            status = error.status
            if self._streaming:
                await _send_events(send, [_encode(error.body())], more=False)
            else:
                await error_response(error)(scope, receive, send)
        finally:
            state.free_places += has_place
            state.metrics.record(self._url, status, self._job, start, time.monotonic())

    def _prepare(self, body: bytes) -> Job:
        try:
            text = body.decode(errors="surrogatepass")
        except UnicodeDecodeError as error:
            raise ApiError(f"the body is not UTF-8: {error}") from None
        return self._state.service.job(self._url, load_json(text, "the body"))

    async def _answer(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        loop, wakeup = asyncio.get_running_loop(), self._wakeup
        job.wake = partial(loop.call_soon_threadsafe, wakeup.set)
        disconnected = loop.create_task(_disconnect(receive))
        disconnected.add_done_callback(lambda _: wakeup.set())
        self._state.dispatcher.add(job)
        try:
            sent, done = 0, False
            while not done:
                await wakeup.wait()
                wakeup.clear()
                if disconnected.done():
                    raise ClientDisconnect
                done = job.done  # read first: once it is set, no delta is still to come
                if job.request.stream and job.error is None:
                    sent += await self._stream(job, sent, send)
            if job.error is not None:
                raise job.error
            if job.request.stream:
                await _send_events(send, [*_usage_events(job), "[DONE]"], more=False)
            else:
                body = await run_in_threadpool(lambda: _encode(job.response()))
                await Response(body, media_type="application/json")(scope, receive, send)
        finally:
            job.abandoned, job.wake = True, lambda: None
            disconnected.cancel()

    async def _stream(self, job: Job, sent: int, send: Send) -> int:
        """The status goes out with the first delta, when the media has proved readable."""
        if not (deltas := job.deltas[sent:]):
            return 0
        if not self._streaming:
            self._streaming = True
            await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        usage = {"usage": None} if job.request.stream_options.include_usage else {}
        await _send_events(send, [_encode(job.shape.chunk(delta) | usage) for delta in deltas])
        return len(deltas)


def error_response(error: ApiError, headers: Any = None) -> Response:
    headers = headers or _HEADERS.get(error.status)
    return Response(_encode(error.body()), error.status, headers, "application/json")


async def _read(request: Request) -> bytes:
    too_large = ApiError(
        f"the body is larger than {MAX_BODY_BYTES >> 20} MiB", status=413, code="request_too_large"
    )
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    pieces, size = [], 0
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for piece in request.stream():
                if (size := size + len(piece)) > MAX_BODY_BYTES:
                    raise too_large
                pieces.append(piece)
    except TimeoutError:
        raise ApiError(f"the body took more than {UPLOAD_SECONDS} s", status=408) from None
    return b"".join(pieces)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


def _usage_events(job: Job) -> list[str]:
    wanted = job.request.stream_options.include_usage
    return [_encode(job.shape.chunk(None) | {"usage": job.usage()})] if wanted else []


async def _send_events(send: Send, events: list[str], more: bool = True) -> None:
    body = "".join(f"data: {event}\n\n" for event in events).encode()
    await send({"type": "http.response.body", "body": body, "more_body": more})


def _encode(value: Any) -> str:
    """In ASCII, because some clients also end a line at U+2028 or U+0085."""
    return json.dumps(value, separators=(",", ":"))
