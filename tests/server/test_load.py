"""The queue, disconnects, failures and shutdown."""

import gc
import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import openai
import pytest
import requests

from ailia_py.cli import execute
from ailia_py.engine import Generation
from ailia_py.errors import ReplyParseError
from ailia_py.server import CHAT_URL, Job, Service
from ailia_py.server.web import Server, exchange, listen
from support.chat import tool, user
from support.serving import HELLO, ScriptedEngine, Site, events_of, program, serving, wait_until
from support.tiny import tiny_llama

ENDLESS = {"messages": HELLO, "logit_bias": {"100": 100}}


@pytest.fixture
def small(llama_model):
    """One slot, and one place in the queue."""
    with serving(ScriptedEngine(llama_model, threads=1), queue=1) as site:
        yield site
        site.engine.moving.set()


def send(site, body, **headers):
    """A request whose answer is not read. Closing the result hangs up."""
    connection = http.client.HTTPConnection(site.url.removeprefix("http://"))
    connection.request("POST", CHAT_URL, json.dumps(body), headers)
    return closing(connection)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_answers_429_until_its_clients_leave(small, stream):
    small.engine.moving.clear()
    with send(small, ENDLESS | {"stream": stream}), send(small, ENDLESS | {"stream": stream}):
        wait_until(lambda: small.engine.waiting and small.metric("ailia_requests_waiting") == 1)
        with pytest.raises(openai.RateLimitError) as refusal:
            small.chat()
        assert refusal.value.response.headers["retry-after"] == "1"
        assert requests.get(f"{small.url}/health").json() == {"status": "ok"}
    wait_until(lambda: small.metric("ailia_requests_total", status="499") == 2)
    wait_until(lambda: not small.engine.waiting)
    small.engine.moving.set()
    assert small.chat(max_tokens=1).usage.completion_tokens == 1
    wait_until(lambda: small.metric("ailia_tokens_total", kind="completion") == 1)


def test_a_disconnect_frees_a_running_slot(small):
    with send(small, ENDLESS):
        wait_until(lambda: small.engine.running)
        small.engine.moving.clear()
        [generation] = small.engine.running
        assert small.metric("ailia_slots_busy") == 1
    wait_until(lambda: small.metric("ailia_slots_busy") == 0)
    assert generation.finish == "cancelled"


def test_a_stalled_upload_loses_its_place(small, monkeypatch):
    monkeypatch.setattr(exchange, "UPLOAD_SECONDS", 0.01)
    with send(small, {}, **{"Content-Length": "99"}) as connection:
        assert connection.getresponse().status == 408


def test_one_failure_touches_no_other_request(llama, monkeypatch):
    expected = llama.chat(temperature=0, max_tokens=30).choices
    commit = Generation._commit

    def failing(self, token, logits):
        if self.prompt.tools and len(self.tokens) == 3:
            raise ReplyParseError("the grammar gave up")
        commit(self, token, logits)

    monkeypatch.setattr(Generation, "_commit", failing)
    llama.engine.moving.clear()
    with ThreadPoolExecutor() as pool:
        healthy = pool.submit(llama.chat, temperature=0, max_tokens=30)
        doomed = llama.chat(tools=[tool("f")], stream=True, logit_bias={100: 100})
        wait_until(lambda: len(llama.engine.waiting) == 2)
        llama.engine.moving.set()
        with pytest.raises(openai.APIError, match="the grammar gave up"):
            list(doomed)
    assert healthy.result().choices == expected


def test_the_server_outlives_a_failed_step(small, llama_model, monkeypatch):
    def exhausted(*arguments, **options):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr(llama_model, "forward", exhausted)
        with pytest.raises(openai.InternalServerError, match="MemoryError"):
            small.chat()
    assert small.chat(max_tokens=1).usage.completion_tokens == 1


def visit(site, number):
    """One request of a soak, good, bad or given up. Returns its status."""
    draw = random.Random(number)
    body = {"messages": [user(f"Request {number} " * draw.randint(1, 6))], "max_tokens": 4}
    body |= {"stream": draw.random() < 0.5, "n": draw.choice([1, 1, 2])}
    kind = draw.choice(
        ["plain", "plain", "plain", "json", "bad", "long", "leave", "read and leave"]
    )
    if kind == "leave":
        with send(site, ENDLESS):
            return "left"
    if kind == "read and leave":
        with send(site, ENDLESS | {"stream": True}) as connection:
            return connection.getresponse().status
    body |= {
        "json": {"response_format": {"type": "json_object"}},
        "bad": {"tools": [{"type": number}]},
        "long": {"messages": [user("x y " * 1500)]},
    }.get(kind, {})
    response = site.post(body)
    if body["stream"] and response.ok:
        assert events_of(response)[-1]["choices"][0]["finish_reason"]
    assert response.status_code == (400 if kind in ("bad", "long") else 200)
    return response.status_code


@pytest.mark.slow
def test_a_soak_leaks_no_slot_and_keeps_no_request(llama):
    with ThreadPoolExecutor(16) as pool:
        statuses = Counter(pool.map(lambda number: visit(llama, number), range(500)))
    assert statuses.keys() == {200, 400, "left"}
    assert llama.metric("ailia_requests_total", status="500") == 0
    wait_until(lambda: not llama.engine.running and not llama.metric("ailia_requests_waiting"))
    llama.engine.moving.clear()
    with llama.chat(n=4, stream=True, max_tokens=200, logit_bias={100: 100}):
        llama.engine.moving.set()
        wait_until(lambda: len(llama.engine.running) == 4)
    gc.collect()
    assert sum(type(each) is Job for each in gc.get_objects()) < 8


def test_the_command_serves_and_sigterm_lets_a_reply_finish():
    arguments = ["serve", "-m", tiny_llama().gguf(), "--weights", "float32", "--port", "0"]
    environment = os.environ | {"AILIA_API_KEY": "key"}
    with program(*arguments, "--threads", 1, stderr=subprocess.PIPE, env=environment) as process:
        said = next(line for line in process.stderr if line.startswith("Serving"))
        site = Site(re.search(r"http://127\.0\.0\.1:\d+", said)[0])
        assert site.post(ENDLESS).status_code == 401
        usage = {"include_usage": True}
        stream = site.chat(logit_bias={100: 100}, max_tokens=300, stream=True, stream_options=usage)
        process.send_signal(signal.SIGTERM)
        *_, last = stream
        assert (last.model, last.usage.completion_tokens) == ("model-F32", 300)
        assert process.wait() == 0


def test_a_client_that_stopped_reading_is_cut_off_after_the_grace_period(llama_model):
    engine = ScriptedEngine(llama_model, n_ctx=2048, threads=1)
    with listen("127.0.0.1", 0) as listener, socket.socket() as reader:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        server = Server(Service(engine, "tiny"), listener, grace_period=0)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        reader.connect(listener.getsockname())
        client = http.client.HTTPConnection("127.0.0.1")
        client.sock = reader
        body = ENDLESS | {"stream": True, "logprobs": True, "top_logprobs": 20}
        client.request("POST", CHAT_URL, json.dumps(body))
        response = client.getresponse()
        [connection] = server._uvicorn.server_state.connections
        wait_until(lambda: connection.flow.write_paused)
        server.stop()
        thread.join(60)
        assert not thread.is_alive()
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()  # so the client cannot take what it got for the whole reply


def test_a_taken_port_and_an_empty_key_are_named(llama, capsys):
    port = llama.url.rpartition(":")[2]
    assert execute(["serve", "-m", "absent.gguf", "--port", port]) == 1
    assert f"cannot listen on 127.0.0.1, port {port}" in capsys.readouterr().err
    assert execute(["serve", "-m", "absent.gguf", "--api-key", ""]) == 1
    assert "API key is empty" in capsys.readouterr().err
