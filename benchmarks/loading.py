"""Peak memory while a model loads, with `MADV_DONTNEED` and, as on Windows, without it.

    python benchmarks/loading.py HuggingFaceTB/SmolLM2-1.7B-Instruct

Each figure is from a process of its own.
"""

import argparse
import mmap
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import psutil


class Peaks(NamedTuple):
    """In MiB."""

    imported: float
    loaded: float


def _peak_mebibytes() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    if sys.platform == "linux":  # its `getrusage` counts the parent's peak too
        return int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0]) / 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def _load(path: Path, with_madvise: bool) -> Peaks:
    if not with_madvise:
        vars(mmap).pop("MADV_DONTNEED", None)
    from ailia_py.models import load_model

    imported = _peak_mebibytes()
    load_model(path, "cpu")
    return Peaks(imported, _peak_mebibytes())


def measure(path: Path, with_madvise: bool) -> Peaks:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_load, path, with_madvise).result()


def main() -> None:
    from ailia_loaders.hub.sources import resolve_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    path = resolve_model(parser.parse_args().model)
    print(f"The file: {path.stat().st_size / 2**20:,.0f} MiB")
    for with_madvise in (True, False) if hasattr(mmap, "MADV_DONTNEED") else (False,):
        peaks = measure(path, with_madvise)
        print(
            f"{'With' if with_madvise else 'Without'} MADV_DONTNEED: a peak of "
            f"{peaks.loaded:,.0f} MiB, of which the imports took {peaks.imported:,.0f}"
        )


if __name__ == "__main__":
    main()
