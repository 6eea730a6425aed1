"""How threads take turns."""

import threading
from collections.abc import Hashable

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


_device_locks: dict[Hashable, FairLock] = {}


def device_lock(device: Hashable) -> FairLock:
    """The lock that all engines on `device` compute under.

    Engines may share a model and its hooks. Recording a step changes state of the whole process
    (PyTorch's dispatch flags, CUDA's capture), and CPU kernels spin while they wait for a core.
    """
    return _device_locks.setdefault(device, FairLock())
