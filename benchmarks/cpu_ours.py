"""Our side of `cpu.py`. Replies go through `AiliaLLM.generate` with its default sampling."""

import itertools
import json
import logging
import math
import time
from concurrent.futures import ThreadPoolExecutor

# As in the command, ailia-py imports PyTorch: it sets how long threads spin, and saves time.
from ailia_py import AiliaLLM, Engine, KVCache

# isort: split
import torch
from llvmlite import binding

from ailia_kernels.cpu import isa
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.chat import message_from_struct
from ailia_py.engine.runner import Chunk, Runner

MARKER = "<__media__>"


class Ours:
    def __init__(self, model: str, threads: int, n_ctx: int) -> None:
        self.threads, self.llm = threads, AiliaLLM()
        self.llm.set_backend(0)
        self.llm.set_num_threads(threads)
        self.llm.open(model, n_ctx)
        self.engine = self.llm.engine
        self.engine.lookup = False  # seeded weights repeat themselves, which would flatter it
        self._history = []
        torch.set_num_threads(threads)

    def open_projector(self, path: str) -> None:
        self.llm.open_multimodal_projector(path)

    def takes(self, kind: str) -> bool:
        return self.llm.get_multimodal_capabilities()["vision" if kind == "image" else kind]

    def processor(self) -> str:
        return f"{binding.get_host_cpu_name()} ({isa.selected().name})"

    def render(self, content: str) -> str:
        """The prompt as text, for the other side."""
        prompt = self.engine.prompt([message_from_struct("user", content.replace(MARKER, "@@"))])
        return self.engine.model.tokenizer.decode(prompt.ids, special=True).replace("@@", MARKER)

    def pad(self, request: str, tokens: int, words: list[str]) -> str:
        """The request after as many words as make a prompt of this length."""
        count = tokens
        while True:
            content = " ".join([*words[:count], request])
            excess = len(self.engine.prompt([message_from_struct("user", content)]).ids) - tokens
            if excess <= 0:
                return content
            count -= math.ceil(excess / 2)

    def reply(self, content: str, tokens: int, media: tuple[str, str] | None = None) -> list[float]:
        """Seconds from the call to each token, with nothing cached."""
        if self._history:
            self._evict()
        attached = [{"media_type": media[0], "file_path": media[1]}] if media else []
        self._history = [{"role": "user", "content": content, "media_data": attached}]
        return self._timed(tokens)

    def follow_up(self) -> float:
        self._history += [
            {"role": "assistant", "content": "A red circle and a blue square."},
            {"role": "user", "content": "Which one is on the left?"},
        ]
        return self._timed(1)[0]

    def _evict(self) -> None:
        for unfinished in self.engine.running:
            self.engine.cancel(unfinished)
        self.engine.step()  # closes their slots
        # Not `clear_cache`, which also drops the captured steps.
        self.engine._scheduler.cache.evict_all()
        self.engine._media.forget()

    def _timed(self, tokens: int) -> list[float]:
        start, deltas = time.perf_counter(), self.llm.generate(self._history)
        return [time.perf_counter() - start for _ in itertools.islice(deltas, tokens)]

    def streams(self, prompts: list[str], tokens: int) -> float:
        """Tokens a second of several replies that decode together."""
        engine = Engine(self.engine.model, n_ctx=512, parallel=len(prompts), threads=self.threads)
        engine.lookup = False
        replies = [engine.submit(engine.chat.raw_prompt(text), stop_ids=()) for text in prompts]
        while min(len(reply.tokens) for reply in replies) < 2:
            engine.step()
        start = time.perf_counter()
        for _ in range(tokens):
            engine.step()
        return len(prompts) * tokens / (time.perf_counter() - start)

    def served(self, content: str, tokens: int) -> float:
        """The speed of a stream through the server, divided by that of the library."""
        from urllib.request import Request, urlopen  # these are not to count in the start-up time

        from ailia_py.server import CHAT_URL, Service
        from ailia_py.server.web import Server, listen

        def stream() -> float:
            body = {"model": "any", "messages": [{"role": "user", "content": content}]}
            body |= {"max_tokens": tokens, "stream": True, "seed": 1234}
            body |= {"temperature": 0.4, "top_p": 0.9, "top_k": 40}
            headers = {"Content-Type": "application/json"}
            request = Request(server.url + CHAT_URL, json.dumps(body).encode(), headers)
            try:
                urlopen(server.url + "/health").close()
                start = time.perf_counter()
                with urlopen(request) as response:
                    response.read()
                return time.perf_counter() - start
            finally:
                server.stop()

        library = self.reply(content, tokens)[-1]
        self._evict()
        with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as client:
            server = Server(Service(self.engine, "any"), listener)
            logging.disable(logging.INFO)
            seconds = client.submit(stream)
            server.run()
        return library / seconds.result()

    def verification(self, depth: int) -> float:
        """The time of a step over four tokens, divided by that of a step over one."""
        model = self.engine.model
        runner, times = Runner(model, KVCache(model, depth + 8)), {1: [], 4: []}
        runner.run([Chunk(0, list(range(100, 100 + depth)), 0)], may_replay=False)
        for count in [1, 4] * 12:
            runner.cache.lengths[0], start = depth, time.perf_counter()
            runner.run([Chunk(0, [100] * count, count)], may_replay=True)
            times[count].append(time.perf_counter() - start)
        return float(torch.tensor(times[4][1:]).median() / torch.tensor(times[1][1:]).median())

    def bytes_per_token(self) -> int:
        """Of the file's tensors, those that a decode step reads whole."""
        model = self.engine.model
        tensors, loaded = GGUFFile(model.path).tensors, dict(model.named_modules())
        skipped = {"per_layer_token_embd", "token_embd" if "output.weight" in tensors else ""}
        used = loaded.keys() - skipped
        return sum(
            info.n_bytes for name, info in tensors.items() if name.rpartition(".")[0] in used
        )


class Memory:
    """In a process of its own, so that its array counts against neither side."""

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        self.array = torch.ones(1 << 28)

    def bandwidth(self) -> float:
        start = time.perf_counter()
        for _ in range(20):
            self.array.sum()
        return 20 * self.array.nbytes / (time.perf_counter() - start)
