"""The command, in a process of its own, under 20,000 requests to every route."""

import base64
import http.client
import io
import json
import os
import platform
import random
import re
import wave
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from subprocess import PIPE

import psutil
import pytest
import requests
from PIL import Image
from urllib3 import encode_multipart_formdata

from ailia_py.server import CHAT_URL, COMPLETION_URL
from ailia_py.server.transcription import TRANSCRIPTION_URL
from support import heap
from support.chat import record, user
from support.protocols import MESSAGES, RESPONSES
from support.serving import PATIENCE, Site, program, wait_until
from support.tiny import tiny_gemma4

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads glibc's heap"),
]

ROUNDS, ROUND, CLIENTS = 20, 1000, 8
CONTEXT = 512
MOST_GROWTH = 10e6  # bytes, or 500 a request. The store of responses still fills after one round.

GENERATING = [CHAT_URL, COMPLETION_URL, RESPONSES, MESSAGES]
COUNTING = {
    f"{RESPONSES}/input_tokens": RESPONSES,
    f"{MESSAGES}/count_tokens": MESSAGES,
    "/tokenize": CHAT_URL,
}
PAGES = ["/v1/models", "/v1/models/any", "/health", "/metrics", "/tokenizer_info"]
KINDS = {"plain": 10, "tools": 2, "schema": 2, "image": 1, "bad": 2, "long": 1}


def picture(draw):
    Image.new("RGB", (32, 32), tuple(draw.randbytes(3))).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


def recording(draw):
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(draw.randbytes(6400))
    return file.getvalue()


def body_for(path, kind, draw):
    """Each has a text, a schema, an image and an unknown field that no other has."""
    word = f"w{draw.getrandbits(32)}"
    text = {"long": "x y " * CONTEXT, "bad": 7}.get(kind, word)
    schema = record(**{word: {"type": "boolean"}})
    answer = {"type": "json_schema", "name": "a", "schema": schema}
    function = {"name": "f", "parameters": schema}
    data = picture(draw) if kind == "image" else ""
    url, source = f"data:image/png;base64,{data}", {"type": "base64", "data": data}
    limit = draw.randint(1, 3)
    bodies = {
        CHAT_URL: {
            "plain": {"messages": [user(text)], "max_tokens": limit},
            "tools": {"tools": [{"type": "function", "function": function}]},
            "schema": {"response_format": answer},
            "image": {"messages": [user([{"type": "image_url", "image_url": url}])]},
        },
        COMPLETION_URL: {
            "plain": {"prompt": text, "max_tokens": limit},
            "tools": {"echo": True, "logprobs": 2},
            "schema": {"response_format": answer},
            "image": {"n": 2},
        },
        RESPONSES: {
            "plain": {"input": text, "max_output_tokens": limit},
            "tools": {"tools": [{"type": "function", **function}]},
            "schema": {"text": {"format": answer}},
            "image": {"input": [user([{"type": "input_image", "image_url": url}])]},
        },
        MESSAGES: {
            "plain": {"messages": [user(text)], "max_tokens": limit},
            "tools": {"tools": [{"name": "f", "input_schema": schema}]},
            "schema": {"output_config": {"format": answer}},
            "image": {"messages": [user([{"type": "image", "source": source}])]},
        },
    }[path]
    return bodies["plain"] | bodies.get(kind, {}) | {word: 1}


class Crowd:
    def __init__(self, site):
        self._address = site.url.removeprefix("http://")
        self._responses = deque(["resp_none"], maxlen=50)

    def visit(self, number):
        """Returns the route, and the status or how the client left."""
        draw = random.Random(number)
        with closing(http.client.HTTPConnection(self._address, timeout=PATIENCE)) as connection:
            visits = [self._generate, self._leave, self._count, self._recall, self._hear]
            [visit] = draw.choices(visits, [55, 12, 20, 12.5, 0.5])
            path, outcome, expected = visit(connection, draw)
        assert outcome in expected, (number, path)
        return path, outcome

    def _generate(self, connection, draw):
        path, [kind] = draw.choice(GENERATING), draw.choices(list(KINDS), KINDS.values())
        stream = draw.random() < 0.5
        status, text = ask(
            connection, "POST", path, body_for(path, kind, draw) | {"stream": stream}
        )
        if kind == "plain":
            self._responses.extend(re.findall(r"resp_\w+", text)[:1])
        in_stream = (path, kind, stream) == (RESPONSES, "long", True)
        assert ("prompt is too long" in text) == (kind == "long")
        return path, status, [400 if kind in ("bad", "long") and not in_stream else 200]

    def _leave(self, connection, draw):
        path, when = draw.choice(GENERATING), draw.choice(["uploading", "waiting", "reading"])
        body = body_for(path, "plain", draw) | {"ignore_eos": True, "stream": when == "reading"}
        body["max_output_tokens" if path == RESPONSES else "max_tokens"] = 12
        headers = {"Content-Length": "9999"} if when == "uploading" else {}
        connection.request("POST", path, json.dumps(body), headers)
        if when == "reading":
            with connection.getresponse() as response:
                assert (response.status, bool(response.read(1))) == (200, True)
        return path, when, [when]

    def _count(self, connection, draw):
        path = draw.choice([*COUNTING, "/detokenize"])
        body = {"tokens": [draw.randrange(100) for _ in range(20)]}
        if path in COUNTING:
            body = body_for(COUNTING[path], draw.choice(["plain", "tools", "image"]), draw)
        return path, ask(connection, "POST", path, body)[0], [200]

    def _recall(self, connection, draw):
        action = draw.choice(["GET", "DELETE", "continue", "page", "page"])
        earlier = self._responses[draw.randrange(len(self._responses))]
        if action == "page":
            return (path := draw.choice(PAGES)), ask(connection, "GET", path)[0], [200]
        if action == "continue":
            body = body_for(RESPONSES, "plain", draw) | {"previous_response_id": earlier}
            return "previous_response_id", ask(connection, "POST", RESPONSES, body)[0], [200, 400]
        status, _ = ask(connection, action, f"{RESPONSES}/{earlier}")
        return f"{RESPONSES}/{{response_id}}", status, [200, 404]

    def _hear(self, connection, draw):
        """Seeded weights do not always stop in time, which is a 400."""
        form = {"file": ("a.wav", recording(draw)), "temperature": "100"}
        body, kind = encode_multipart_formdata(form)
        connection.request("POST", TRANSCRIPTION_URL, body, {"Content-Type": kind})
        return TRANSCRIPTION_URL, connection.getresponse().status, [200, 400]


def ask(connection, method, path, body=None):
    connection.request(method, path, body and json.dumps(body))
    response = connection.getresponse()
    return response.status, response.read().decode()


def heap_size(process):
    print(file=process.stdin, flush=True)
    return int(process.stdout.readline())


def own_memory(process):
    """Without the pages of mapped files, which the system may drop."""
    info = psutil.Process(process.pid).memory_info()
    return info.rss - getattr(info, "shared", 0)


def test_no_request_fails_and_memory_stays_flat(tmp_path):
    tiny, log = tiny_gemma4(), tmp_path / "log"
    arguments = ["serve", "-m", tiny.gguf(), "--mmproj", tiny.mmproj(), "--image-tokens", 16]
    arguments += ["--weights", "float32", "--n-ctx", CONTEXT, "--threads", 1, "--port", 0]
    arguments += ["--top-k", 0, "--top-p", 1, "--parallel", CLIENTS - 2]
    options = {"start": ["-P", heap.__file__], "env": os.environ | {"PYTHONMALLOC": "malloc"}}
    outcomes, memory = Counter(), []
    with (
        log.open("w") as errors,
        program(*arguments, stdin=PIPE, stdout=PIPE, stderr=errors, **options) as process,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        wait_until(lambda: "API key" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        site = Site(re.search(r"http://127\.0\.0\.1:\d+", log.read_text())[0])
        crowd = Crowd(site)
        for start in range(0, ROUNDS * ROUND, ROUND):
            outcomes.update(pool.map(crowd.visit, range(start, start + ROUND)))
            memory.append(heap_size(process))
            sizes = f"heap {memory[-1] / 1e6:.1f} MB, resident {own_memory(process) / 1e6:.1f} MB"
            print(f"{outcomes.total()}: {sizes}", flush=True)
        wait_until(lambda: not site.metric("ailia_slots_busy"))
        assert site.metric("ailia_requests_waiting") == 0
        left = site.metric("ailia_requests_total", status="499")
        print(sorted(outcomes.items(), key=str), f"{left} disconnects were noticed")
        assert left > 0 == site.metric("ailia_requests_total", status="500")
        routes = requests.get(f"{site.url}/openapi.json").json()["paths"]
    served = {path for path, outcome in outcomes if outcome == 200}
    assert {route.replace("{name}", "any") for route in routes} <= served
    assert "Traceback" not in log.read_text()
    assert max(memory) - memory[0] < MOST_GROWTH
