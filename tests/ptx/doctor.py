"""The checks of `ailia-py doctor` on compiled PTX: `python -m ptx.doctor [PATTERN] [--sm 89]`."""

import argparse
import re
import sys

import torch

from ailia_kernels import selfcheck

from . import Fault, card


def failures(pattern=""):
    """Prints each check that the pattern finds; gives those that fail a GPU's tolerances."""
    failed, count = [], 0
    for check in selfcheck.checks(torch.device("cuda")):
        if not re.search(pattern, name := f"{check.operation}: {check.case}"):
            continue
        try:
            error = check.error(torch.device("cpu"))
            passed, result = error < check.tolerance, f"{error:.1e} of {check.tolerance:.0e}"
        except Fault as fault:
            passed, result = False, fault
        print(f"{name:60} {'ok' if passed else 'FAILED':6} {result}", flush=True)
        failed += [] if passed else [f"{name}: {result}"]
        count += 1
    if not count:
        raise ValueError(f"no check's name has {pattern!r}")
    print(f"{count - len(failed)} of {count} checks passed")
    return failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='such as "^project: Q4_K, 1 "')
    parser.add_argument("--sm", type=int, default=89, help="the card's compute capability")
    arguments = parser.parse_args()
    with card(arguments.sm):
        return bool(failures(arguments.pattern))


if __name__ == "__main__":
    sys.exit(main())
