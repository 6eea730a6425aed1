"""How threads take turns."""

import threading
from collections.abc import Hashable
from contextlib import ExitStack

__all__ = ["FairLock", "device_lock"]


class FairLock:
    """A reentrant lock that its holder cannot take back while another thread waits.

    A thread that steps in a loop would take a plain lock again before any waiter had woken.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._next_in_line = threading.Lock()

    def __enter__(self) -> None:
        if self._lock._is_owned():  # type: ignore[attr-defined]
            self._lock.acquire()
        else:
            with self._next_in_line:
                self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


class _Locks:
    """Several, which all holders take in the same order."""

    def __init__(self, locks: list[FairLock]) -> None:
        self._locks = locks

    def __enter__(self) -> None:
        with ExitStack() as taken:  # if it is interrupted, it holds none
            for lock in self._locks:
                taken.enter_context(lock)
            taken.pop_all()

    def __exit__(self, *exception: object) -> None:
        for lock in reversed(self._locks):
            lock.__exit__()


_device_locks: dict[Hashable, FairLock] = {}


def device_lock(device: Hashable, *others: Hashable) -> FairLock | _Locks:
    """The lock that all engines on `device` compute under; with `others`, theirs too.

    Engines may share a model and its hooks. Recording a step changes state of the whole process
    (PyTorch's dispatch flags, CUDA's capture), and CPU kernels spin while they wait for a core.
    """
    if others:
        devices = sorted({device, *others}, key=str)
        return _Locks([_device_locks.setdefault(each, FairLock()) for each in devices])
    return _device_locks.setdefault(device, FairLock())
