"""One posted request over HTTP, from its first byte to its last."""

import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..dispatcher import Dispatcher
from ..errors import ApiError, api_error
from ..ignored import ignored_header
from ..job import Job
from ..responses import ResponseStore
from ..routes import Route, error_body, post_routes
from ..service import MAX_BODY_BYTES, Service
from ..writer import EVENT_STREAM, JSON, Answer, encode
from .metrics import Metrics

__all__ = ["Desk", "Exchange", "ServerState", "error_response"]

UPLOAD_SECONDS = 120  # a stalled upload must not keep its place in the queue
KEEP_ALIVE_SECONDS = 15  # proxies hang up after 30 or 60 s of silence
STATUS_SECONDS = 240  # a whole reply's status waits no longer: Node's fetch gives up at 300
_CLIENT_LEFT = 499  # nginx's status for it; seen only in the metrics
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_UNBUFFERED = {"cache-control": "no-cache", "x-accel-buffering": "no"}


@dataclass
class ServerState:
    """What the exchanges share. Only the event loop changes it."""

    service: Service
    dispatcher: Dispatcher
    metrics: Metrics
    free_places: int  # for open requests: the slots and the queue
    store: ResponseStore = field(default_factory=ResponseStore)
    routes: dict[str, Route] = field(init=False)

    def __post_init__(self) -> None:
        self.routes = post_routes(self.service, self.store)


Desk = ServerState  # the released name


class Exchange(Response):
    """A response that reads its own request, so that one block holds the place and the slot."""

    def __init__(self, desk: ServerState, url: str) -> None:  # `desk` is the released name
        super().__init__()
        self._state, self._url, self._route = desk, url, desk.routes[url]
        self._wakeup = asyncio.Event()
        self._begun = False  # the status has been sent
        self._silent_since = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        state, start, status, job = self._state, time.monotonic(), 200, None
        has_place = state.free_places > 0
        state.free_places -= has_place
        try:
            if not has_place:
                raise ApiError("the queue is full; try again", status=429, code="queue_full")
            answer = await self._prepare(Request(scope, receive))
            if isinstance(answer, Job):
                await self._follow(job := answer, scope, receive, send)
            else:
                await _response(answer)(scope, receive, send)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error = api_error(cause)
            status = error.status
            if job is None or not self._begun:
                await error_response(error, path=self._url)(scope, receive, send)
            elif job.request.stream:
                await self._write(job, job.shape.frame(job.shape.error_events(error)), send, False)
            else:  # left unfinished, so that no client takes it for a success
                await self._write(job, encode(error_body(self._url, error)), send)
        finally:
            state.free_places += has_place
            state.metrics.record(self._url, status, job, start, time.monotonic())

    async def _prepare(self, request: Request) -> Job | Answer:
        route, body = self._route, await _read(request)
        content_type = request.headers.get("content-type", "")
        return await run_in_threadpool(lambda: route.prepare(route.read(body, content_type)))

    async def _follow(self, job: Job, scope: Scope, receive: Receive, send: Send) -> None:
        loop, wakeup, writer = asyncio.get_running_loop(), self._wakeup, job.shape
        job.wake = partial(loop.call_soon_threadsafe, wakeup.set)
        disconnected = loop.create_task(_disconnect(receive))
        disconnected.add_done_callback(lambda _: wakeup.set())
        self._state.dispatcher.add(job)
        try:
            sent, done = 0, False
            while not done:
                with suppress(TimeoutError):
                    await asyncio.wait_for(wakeup.wait(), self._patience(job))
                wakeup.clear()
                if disconnected.done():
                    writer.client_left()
                    raise ClientDisconnect
                done = job.done  # read first: once it is set, no delta is still to come
                # The status goes out with the first delta, when the media has proved readable.
                refused = job.error is not None and job.first_token_time is None
                if job.request.stream and not refused and (deltas := job.deltas[sent:]):
                    sent += len(deltas)
                    await self._write(job, writer.frame(writer.events(job, deltas)), send)
                if not done and self._patience(job) == 0:
                    await self._write(job, _keep_alive(job), send)
            if job.error is not None:
                raise job.error
            if job.request.stream:
                await self._write(job, writer.frame(writer.last_events(job)), send, more=False)
                return
            body = await run_in_threadpool(lambda: encode(job.response()))
            if self._begun:
                await self._write(job, body, send, more=False)
            else:
                await _response(Answer(body, job.ignored, writer.media_type))(scope, receive, send)
        finally:
            job.abandoned, job.wake = True, lambda: None
            disconnected.cancel()

    def _patience(self, job: Job) -> float | None:
        """The seconds for which the connection may yet be silent."""
        if job.request.stream or self._begun:
            limit = KEEP_ALIVE_SECONDS
        elif job.shape.media_type == JSON:
            limit = STATUS_SECONDS
        else:  # nothing can be put before plain text
            return None
        return max(0, self._silent_since + limit - time.monotonic())

    async def _write(self, job: Job, text: str, send: Send, more: bool = True) -> None:
        if not self._begun:
            self._begun = True
            kind = EVENT_STREAM if job.request.stream else job.shape.media_type
            headers = ignored_header(job.ignored) | _UNBUFFERED | {"content-type": kind}
            raw = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
            await send({"type": "http.response.start", "status": 200, "headers": raw})
        if text:
            self._silent_since = time.monotonic()
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


def error_response(error: ApiError, headers: Any = None, path: str = "") -> Response:
    """In the protocol of the route at `path`, by default OpenAI's."""
    headers = headers or _HEADERS.get(error.status)
    return Response(encode(error_body(path, error)), error.status, headers, JSON)


def _keep_alive(job: Job) -> str:
    if not job.request.stream:
        return " "  # JSON may begin with any amount of it
    return job.shape.frame(job.shape.keep_alive(job)) or ":\n\n"


def _response(answer: Answer) -> Response:
    return Response(encode(answer.body), 200, ignored_header(answer.ignored), answer.media_type)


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
