"""Shortens the import of PyTorch, a tenth of which is spent looking for garbage in vain."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["importing_torch"]


@contextmanager
def importing_torch() -> Iterator[None]:
    """Pauses the garbage collector around imports that may be the first to need PyTorch."""
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        if "torch" in sys.modules and not gc.get_freeze_count():
            gc.freeze()  # the two move all objects to the oldest generation, visiting none
            gc.unfreeze()
        gc.enable()
