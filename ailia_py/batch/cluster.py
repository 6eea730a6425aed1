"""The same job as Ray tasks. Ray places them, and runs a dead worker's task again elsewhere."""

import functools
import logging
import pickle
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

from ailia_py.errors import AiliaError, InvalidInputError, StateError, UnsupportedError
from ailia_py.server import Service

from .answering import Result, answer
from .lines import Line

__all__ = ["answer_on_ray"]

_ROUNDS = 4  # of an engine's slots in one task: fewer leave slots idle, more lose work at a death
_RETRIES = 3
_TASKS_PER_WORKER = 3  # while tasks wait, Ray keeps giving them to the processes that it has


def answer_on_ray(
    address: str,
    open_service: Callable[[], Service],
    lines: Iterable[Line],
    parallel: int,
    threads: int = 0,
    device: str | None = None,
) -> Iterator[Result]:
    """The results of `lines` from the Ray cluster at `address`, as their tasks end.

    Each worker calls `open_service` once, for an engine with `parallel` slots. It takes a GPU
    unless `device` is "cpu"; otherwise `threads` CPUs, or with 0 a whole node.
    """
    try:
        import ray
    except ImportError:
        raise UnsupportedError('--ray needs Ray: in the clone, run pip install ".[ray]"') from None
    try:
        connection = ray.init(address, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise StateError(f"cannot join a Ray cluster at {address}: {error}") from error

    with connection:
        share, workers = _share(
            [n["Resources"] for n in ray.nodes() if n["Alive"]], threads, device
        )
        # max_calls=0, or Ray would end a GPU worker, and its engine, after every task.
        task = ray.remote(max_retries=_RETRIES, max_calls=0, **share)(_answer_group)
        recipe, unread = pickle.dumps(open_service), iter(lines)
        groups = iter(lambda: list(islice(unread, _ROUNDS * parallel)), [])
        pending: list[Any] = []
        while True:
            room = _TASKS_PER_WORKER * workers - len(pending)
            pending += [task.remote(recipe, group) for group in islice(groups, room)]
            if not pending:
                return
            [finished], pending = ray.wait(pending)
            try:
                yield from ray.get(finished)
            except ray.exceptions.RayError as error:
                if isinstance(cause := getattr(error, "cause", None), AiliaError):
                    raise cause from None
                raise StateError(
                    f"the job stopped, and can be resumed. Ray says: {error}"
                ) from error


def _share(
    nodes: list[dict[str, float]], threads: int, device: str | None
) -> tuple[dict[str, Any], int]:
    """What one worker reserves, and how many such workers the cluster holds."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if device != "cpu" and gpus:
        return {"num_gpus": 1, "num_cpus": threads or 1}, gpus
    sizes = [size for node in nodes if (size := int(node.get("CPU", 0)))]
    cpus = threads or min(sizes, default=1)
    if not (workers := sum(size // cpus for size in sizes)):
        raise InvalidInputError(f"no node of the Ray cluster has {cpus} CPUs for a worker")
    return {"num_cpus": cpus}, workers


def _answer_group(recipe: bytes, lines: list[Line]) -> list[Result]:
    return list(answer(_service(recipe), lines))


@functools.lru_cache(maxsize=1)
def _service(recipe: bytes) -> Service:
    """Kept by the worker's process. With actors, a lost node's tasks would wait for a new node."""
    return pickle.loads(recipe)()
