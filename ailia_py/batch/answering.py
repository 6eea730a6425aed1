"""Lines to results, by the server's own way from a request to a response."""

from collections.abc import Iterable, Iterator
from typing import Any

from ailia_py.server import ApiError, Dispatcher, Job, Service, api_error

from .lines import Line

__all__ = ["Result", "answer"]

Result = dict[str, Any]


def answer(service: Service, lines: Iterable[Line]) -> Iterator[Result]:
    """The results of `lines` from `service`, in the order in which they finish.

    It reads only as far ahead as there are slots.
    """
    dispatcher, unread = Dispatcher(service.engine), iter(lines)
    jobs: dict[Job, Line] = {}
    while True:
        while len(jobs) < service.engine.parallel and (line := next(unread, None)):
            if line.problem:
                yield _result(line, None, line.problem)
                continue
            try:
                job = service.job(line.url, line.body)
            except Exception as error:
                yield _refusal(line, api_error(error))
            else:
                dispatcher.add(job)
                jobs[job] = line
        if not jobs:
            return
        dispatcher.step()
        for job in [job for job in jobs if job.done]:
            line = jobs.pop(job)
            yield _refusal(line, job.error) if job.error else _result(line, (200, job.response()))


def _refusal(line: Line, error: ApiError) -> Result:
    code = error.code or error.body()["error"]["type"]
    return _result(line, (error.status, error.body()), (code, str(error)))


def _result(
    line: Line, response: tuple[int, Any] | None, problem: tuple[str, str] | None = None
) -> Result:
    result: Result = {"id": line.id, "custom_id": line.custom_id, "response": None, "error": None}
    if response:
        status, body = response
        result["response"] = {"status_code": status, "request_id": line.id, "body": body}
    if problem:
        code, message = problem
        result["error"] = {"code": code, "message": message, "line": line.number}
    return result
