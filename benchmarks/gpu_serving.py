"""Clients that stream from the HTTP server: prompts of odd lengths, arriving at random."""

import json
import logging
import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from statistics import quantiles
from typing import TYPE_CHECKING, NamedTuple
from urllib.request import Request, urlopen

if TYPE_CHECKING:
    from ailia_py.engine import Engine

_LONGEST_PAUSE = 0.02  # seconds before each request


class Load(NamedTuple):
    streams: int
    requests: int  # of each stream, one after another
    longest_prompt: int
    longest_reply: int


def _stream(url: str, load: Load, seed: int) -> list[tuple[float, int]]:
    """Each request's seconds to its first text, and its tokens."""
    chance, results = random.Random(seed), []
    for _ in range(load.requests):
        time.sleep(chance.uniform(0, _LONGEST_PAUSE))
        length = chance.randint(load.longest_prompt // 16, load.longest_prompt)
        body = {"model": "any", "prompt": [chance.randrange(300, 500) for _ in range(length)]}
        body |= {"max_tokens": chance.randint(load.longest_reply // 2, load.longest_reply)}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        start, first = time.perf_counter(), None
        with urlopen(request) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    last = line
                    if first is None and b'"text":""' not in line:
                        first = time.perf_counter() - start
        results.append((first, json.loads(last[6:])["usage"]["completion_tokens"]))
    return results


def _clients(url: str, load: Load) -> tuple[float, list[tuple[float, int]]]:
    urlopen(url + "/health").close()
    start = time.perf_counter()
    with ThreadPoolExecutor(load.streams) as pool:
        streams = [
            pool.submit(_stream, url + "/v1/completions", load, n) for n in range(load.streams)
        ]
        results = [result for stream in streams for result in stream.result()]
    return time.perf_counter() - start, results


def served(engine: "Engine", load: Load) -> Iterator[tuple[str, str]]:
    """The clients have a process of their own, so that they take no time from the server."""
    from ailia_py.server import Service
    from ailia_py.server.web import Server, listen

    engine.warm_up()
    with (
        listen("127.0.0.1", 0) as listener,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        server = Server(Service(engine, "any"), listener)
        logging.disable(logging.INFO)
        clients = process.submit(_clients, server.url, load)
        clients.add_done_callback(lambda _: server.stop())
        server.run()
        logging.disable(logging.NOTSET)
    seconds, results = clients.result()
    waits, tokens = zip(*results, strict=True)
    percentiles = quantiles([1000 * wait for wait in waits], n=100, method="inclusive")
    yield (
        f"{load.streams} at once, {len(results)} requests",
        f"{sum(tokens) / seconds:,.0f} tokens/s; first token in {percentiles[49]:,.0f} ms, "
        f"{percentiles[98]:,.0f} at the 99th percentile",
    )
