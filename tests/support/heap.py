"""`python -P heap.py ARGUMENTS` is `ailia-py`, and prints its heap's size for each input line.

Resident memory would also count what malloc has freed and kept, and would miss what the system
has dropped. It needs glibc, and PYTHONMALLOC=malloc to include Python's objects.
"""

import ctypes
import gc
import sys
import threading

FIELDS = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"


class Mallinfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in FIELDS.split()]


def report():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Mallinfo
    for _ in sys.stdin:
        gc.collect()
        info = mallinfo()
        print(info.uordblks + info.hblkhd, file=sys.__stdout__, flush=True)


if __name__ == "__main__":
    from ailia_py.cli import main

    sys.stdout = sys.stderr  # for the log of requests
    threading.Thread(target=report, daemon=True).start()
    main()
