"""A real server on a loopback port, and an engine that can be told what to say."""

import json
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import contextmanager

import requests
import torch
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from ailia_py.engine import Engine, Sampler
from ailia_py.server import CHAT_URL, Service
from ailia_py.server.web import Server, listen

PATIENCE = 600  # seconds; reached only by a test that fails
HELLO = [{"role": "user", "content": "Hello"}]


class ScriptedEngine(Engine):
    """The next replies lean hard towards `scripts`; a grammar or a ban still has the last word.

    Steps do nothing while `moving` is clear.
    """

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.scripts = deque()
        self.moving = threading.Event()
        self.moving.set()

    def submit(self, *arguments, **options):
        generation = super().submit(*arguments, **options)
        if self.scripts:
            tokenizer = self.model.tokenizer
            script = [*tokenizer.encode(self.scripts.popleft()), tokenizer.eos_id]
            generation.sampler = _Prompter(generation.sampler.sampling, script)
        return generation

    def step(self):
        if self.moving.wait(0.01):
            super().step()


class _Prompter(Sampler):
    def __init__(self, sampling, script):
        super().__init__(sampling)
        self.script = deque(script)

    def distribution(self, logits, allowed=None):
        token = self.script.popleft() if len(self.script) > 1 else self.script[0]
        boosted = logits.index_add(0, torch.tensor([token]), torch.tensor([1e4]))
        return super().distribution(boosted, allowed)


class Site:
    def __init__(self, url, engine=None):
        self.url, self.engine = url, engine
        # Strict: every response and chunk must be valid by the package's own types.
        self.client = OpenAI(
            base_url=f"{url}/v1", api_key="key", max_retries=0, _strict_response_validation=True
        )

    def say(self, *scripts):
        self.engine.scripts = deque(scripts)

    def chat(self, messages=HELLO, **fields):
        return self.client.chat.completions.create(model="any", messages=messages, **fields)

    def post(self, body, path=CHAT_URL, **options):
        data = json.dumps(body) if isinstance(body, dict | list) else body
        return requests.post(self.url + path, data, timeout=PATIENCE, **options)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(requests.get(f"{self.url}/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )


@contextmanager
def serving(engine, sampling=None, **options):
    with listen("127.0.0.1", 0) as listener:
        server = Server(Service(engine, "tiny", sampling), listener, **options)
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        try:
            yield Site(server.url, engine)
        finally:
            server.stop()
            thread.join(PATIENCE)


@contextmanager
def program(*arguments, start=("-c", "from ailia_py.cli import main; main()"), **options):
    """`ailia-py` in a process of its own."""
    command = [sys.executable, *start, *map(str, arguments)]
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def events_of(response):
    *events, last = (line.removeprefix(b"data: ") for line in response.iter_lines() if line)
    assert last == b"[DONE]"
    return [json.loads(event) for event in events]
