"""The checks of `ailia-py doctor` on compiled PTX: `python -m ptx.doctor [PATTERN] [--sm 89]`."""

import argparse
import re
import sys
import time

import torch

from ailia_kernels import selfcheck

from . import card


def errors(pattern=""):
    """Each check that the pattern finds, with its error. The tolerances are those of a GPU."""
    for check in selfcheck.checks(torch.device("cuda")):
        if re.search(pattern, name := f"{check.operation}: {check.case}"):
            yield name, check.error(torch.device("cpu")), check.tolerance


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help='such as "^project: Q4_K, 1 "')
    parser.add_argument("--sm", type=int, default=89, help="the card's compute capability")
    arguments, verdicts = parser.parse_args(), []
    with card(arguments.sm):
        for name, error, tolerance in errors(arguments.pattern):
            verdicts.append(error < tolerance)
            verdict = "ok" if verdicts[-1] else "FAILED"
            print(f"{name:60} {error:.1e} {verdict:6} {time.process_time():5.1f} s", flush=True)
    return not (verdicts and all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
