"""Runs a function on several threads at once, in a way that a hang fails the test."""

import sys
import threading
from concurrent.futures import Future

PATIENCE = 120  # seconds; reached only by a test that fails


def together(count, work):
    """`[work(0), work(1), ...]`, each on its own thread. Python switches threads very often."""
    start, results = threading.Barrier(count), [Future() for _ in range(count)]

    def run(number):
        start.wait()
        try:
            results[number].set_result(work(number))
        except BaseException as error:
            results[number].set_exception(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for number in range(count):
            threading.Thread(target=run, args=(number,), daemon=True).start()
        return [result.result(PATIENCE) for result in results]
    finally:
        sys.setswitchinterval(interval)
