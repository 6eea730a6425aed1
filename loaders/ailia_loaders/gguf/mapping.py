"""Maps a file whole, or a window of it at a time.

A window's pages leave the process with its last tensor, on every system. Those of a whole map need
`release`, which macOS takes as a mere hint; and Windows counts all of a copy-on-write map against
its limit of committed memory, whether it is read or not.
"""

import ctypes
import mmap
import sys
from pathlib import Path
from weakref import WeakValueDictionary

import torch

from ailia_loaders.gguf.watch import FileWatch

__all__ = ["MappedFile"]


class MappedFile:
    """The `size` bytes of the file that is open as `descriptor`, which the caller may then close.

    Tensors are copy-on-write, and keep their maps alive.
    """

    def __init__(self, path: Path, descriptor: int, size: int) -> None:
        self.watch, self.size = FileWatch(path, descriptor), size
        self._whole: mmap.mmap | None = None
        self._windows: WeakValueDictionary[tuple[int, int], mmap.mmap] = WeakValueDictionary()

    def view(self, start: int, n_bytes: int) -> torch.Tensor:
        """Bytes of the whole map, which lasts as long as this object."""
        if self._whole is None:
            self._whole = self._map(0, self.size)
        return torch.frombuffer(self._whole, dtype=torch.uint8, count=n_bytes, offset=start)

    def window(self, start: int, n_bytes: int) -> torch.Tensor:
        """Bytes in a map of their own. Each holds a descriptor, so keep only a few."""
        lead = start % mmap.ALLOCATIONGRANULARITY
        if (window := self._windows.get((start, n_bytes))) is None:
            window = self._windows[start, n_bytes] = self._map(start - lead, lead + n_bytes)
        return torch.frombuffer(window, dtype=torch.uint8, offset=lead)

    def release(self, start: int, n_bytes: int) -> None:
        """Give back these pages of the whole map. Reading them brings them back."""
        # Whole pages only: those at the edges also belong to the neighbours.
        first = start + -start % mmap.PAGESIZE
        length = (start + n_bytes) // mmap.PAGESIZE * mmap.PAGESIZE - first
        if self._whole is None or length <= 0:
            return
        if sys.platform == "win32":  # pages that were not locked leave the working set
            address = ctypes.byref(ctypes.c_char.from_buffer(self._whole, first))
            ctypes.windll.kernel32.VirtualUnlock(address, ctypes.c_size_t(length))
        elif hasattr(mmap, "MADV_DONTNEED"):
            self._whole.madvise(mmap.MADV_DONTNEED, first, length)

    def _map(self, offset: int, length: int) -> mmap.mmap:
        self.watch.check()
        return mmap.mmap(self.watch.descriptor, length, access=mmap.ACCESS_COPY, offset=offset)
