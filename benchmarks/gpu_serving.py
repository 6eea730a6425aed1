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
from urllib.request import ProxyHandler, Request, build_opener

if TYPE_CHECKING:
    from ailia_py.engine import Engine

_RAMP = 0.5  # seconds within which the streams start
_MEAN_PAUSE = 0.01  # seconds before each request

urlopen = build_opener(ProxyHandler({})).open  # the server is on this machine


class Load(NamedTuple):
    streams: int
    requests: int  # of each stream, one after another
    longest_prompt: int
    longest_reply: int


def _stream(url: str, load: Load, index: int) -> list[tuple[float, int]]:
    """Each request's seconds to its first text, and its tokens."""
    chance, results = random.Random(f"{index} of {load.streams}"), []
    time.sleep(chance.uniform(0, _RAMP) if index else 0)
    for _ in range(load.requests):
        time.sleep(chance.expovariate(1 / _MEAN_PAUSE))
        length = chance.randint(load.longest_prompt // 16, load.longest_prompt)
        body = {"model": "any", "prompt": [chance.randrange(300, 500) for _ in range(length)]}
        body |= {"max_tokens": chance.randint(load.longest_reply // 2, load.longest_reply)}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        request = Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
        start, first = time.perf_counter(), None
        with urlopen(request) as response:
            for chunk in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
                if "error" in chunk:
                    raise RuntimeError(chunk["error"]["message"])
                if first is None and any(c["text"] or c["finish_reason"] for c in chunk["choices"]):
                    first = time.perf_counter() - start
        results.append((first, chunk["usage"]["completion_tokens"]))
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

    with (
        engine.frozen(),  # as under `ailia-py serve`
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
        f"{sum(tokens) / seconds:,.0f} tokens/s; first token in {percentiles[49]:,.0f} ms (p50), "
        f"{percentiles[98]:,.0f} ms (p99)",
    )
