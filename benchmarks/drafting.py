"""Decode with and without drafts, beside llama.cpp and its own, and print the speeds.

    python benchmarks/drafting.py MODEL.gguf [--draft SMALL.gguf] [--threads 2]

Replies are greedy, and are timed from their first token to their last. Each side has a process of
its own, and they take turns. llama.cpp needs the `bench` extra; `--no-peer` leaves it out.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from cpu import Side
from drafting_prompts import ROWS, Request

PROSE = "Free prose"
WARM_UP = Request("Say this three times: one red fox, two green frogs, three blue birds.")
PEER_PLAIN_TOKENS = 16  # without drafts, its speed does not depend on the text
CONTEXT = 1024


class Timed(NamedTuple):
    tokens: list[int]
    seconds: float
    drafted: int = 0
    accepted: int = 0


def _timed(stream: Iterator[int], cpu_time: bool) -> Timed:
    clock, tokens, times = time.process_time if cpu_time else time.perf_counter, [], []
    for token in stream:
        tokens.append(token)
        times.append(clock())
    return Timed(tokens, times[-1] - times[0])


class Ours:
    def __init__(self, path: str, draft: str | None, threads: int, cpu_time: bool) -> None:
        from ailia_py import Engine, load_model

        model, self.cpu_time = load_model(path, "cpu"), cpu_time
        self.engine, self.assisted = (Engine(model, n_ctx=CONTEXT, threads=threads) for _ in "ab")
        if draft:
            self.assisted.load_draft_model(draft)

    def processor(self) -> str:
        from llvmlite import binding

        from ailia_kernels.cpu import isa

        return f"{binding.get_host_cpu_name()} ({isa.selected().name})"

    def reply(self, request: Request, way: str, most: int) -> tuple[list[int], Timed]:
        """The prompt's ids, and the reply."""
        from ailia_py import Sampling
        from ailia_py.chat import messages_from_json, parse_response_format

        engine = self.assisted if way == "draft" else self.engine
        engine.lookup = way != "plain"
        described = {"name": "facts", "schema": request.schema, "strict": True}
        answer = request.schema and parse_response_format(
            {"type": "json_schema", "json_schema": described}
        )
        messages = messages_from_json([{"role": "user", "content": request.content}])
        prompt = engine.prompt(messages, response_format=answer)
        constraint = answer and engine.chat.constraint(prompt, response_format=answer)
        reply = engine.submit(
            prompt, Sampling(temperature=0), max_tokens=most, constraint=constraint
        )
        timed = _timed(engine.stream(reply), self.cpu_time)
        return prompt.ids, timed._replace(drafted=reply.drafted, accepted=reply.accepted)


class LlamaCpp:
    """It gets no grammar, which would only slow it down."""

    def __init__(self, path: str, draft: str | None, threads: int, cpu_time: bool) -> None:
        from llama_cpp import Llama

        settings = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": True}
        settings |= {"n_ctx": CONTEXT, "verbose": False}
        self.llama = Llama(path, logits_all=True, **settings)
        self.small, self.cpu_time = draft and Llama(draft, **settings), cpu_time

    def reply(self, ids: list[int], way: str, drafts: int, most: int) -> Timed:
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        def predict(known: np.ndarray) -> np.ndarray:
            return np.fromiter(self.small.generate(known.tolist(), temp=0), np.intc, drafts)

        lookup = LlamaPromptLookupDecoding(max_ngram_size=3, num_pred_tokens=drafts)
        self.llama.draft_model = {"plain": None, "lookup": lookup, "draft": predict}[way]
        tokens = islice(self.llama.generate(ids, temp=0), most)
        return _timed(iter(tokens.__next__, self.llama.token_eos()), self.cpu_time)


def _speed(replies: list[Timed]) -> float:
    return sum(len(each.tokens) - 1 for each in replies) / sum(each.seconds for each in replies)


def _cell(replies: list[Timed], plain: list[Timed]) -> str:
    if not replies:
        return ""
    kept = f"{sum(each.accepted for each in replies)} of {sum(each.drafted for each in replies)}"
    return f"{_speed(replies):.3g} ({_speed(replies) / _speed(plain):.2f}×; {kept} kept)"


def measure(ours: Side, peer: Side | None, row: str, options: argparse.Namespace) -> str:
    """The table's line for a row."""
    ways = ["plain", "lookup", *(["draft"] if options.draft and row == PROSE else [])]
    found, peers, same = defaultdict(list), defaultdict(list), 0
    for turn, request in enumerate(ROWS[row]):
        for way in ways[:: -1 if turn % 2 else 1]:
            ids, timed = ours.call("reply", request, way, options.tokens)
            found[way].append(timed)
        same += all(found[way][-1].tokens == timed.tokens for way in ways)
        settings = [("plain", 0), *product(ways[1:], options.peer_drafts)]
        for way, drafts in settings if peer else ():
            most = len(timed.tokens) if drafts else PEER_PLAIN_TOKENS
            peers[way, drafts].append(peer.call("reply", ids, way, drafts, most))
    plain = found["plain"]
    cells = [
        row,
        f"{_speed(plain):.3g}",
        *(_cell(found[way], plain) for way in ("lookup", "draft")),
    ]
    cells.append(f"{same} of {len(plain)}")
    if peer:
        speeds = {setting: _speed(replies) for setting, replies in peers.items()}
        cells.append(f"{speeds['plain', 0]:.3g}")
        for way in ("lookup", "draft"):
            tried = [(speed, drafts) for (kind, drafts), speed in speeds.items() if kind == way]
            cells.append("{:.3g} ({} a step)".format(*max(tried)) if tried else "")
        cells.append(f"{max(_speed(found[way]) for way in ways) / max(speeds.values()):.2f}×")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--draft", help="a small model, to draft the prose too")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=112, help="the longest reply")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument(
        "--peer-drafts", nargs="+", type=int, default=[3, 7], help="the best counts"
    )
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread on a busy machine")
    options = parser.parse_args()

    settings = options.model, options.draft, options.threads, options.cpu_time
    ours = Side("drafting.Ours", *settings)
    peer = None if options.no_peer else Side("drafting.LlamaCpp", *settings)
    for way in ("plain", "lookup", "draft") if options.draft else ("plain", "lookup"):
        ids, _ = ours.call("reply", WARM_UP, way, 4 if way == "plain" else 24)  # compiles kernels
    columns = ["Tokens/s", "No drafts", "Lookup", "Draft model", "Same text"]
    if peer:
        peer.call("reply", ids, "draft" if options.draft else "plain", 1, 4)
        columns += ["llama.cpp", "Its lookup", "Its draft model", "Best ÷ its best"]
    print(f"{Path(options.model).name}, {options.threads} threads, {ours.call('processor')}\n")
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for row in options.rows:
        print(measure(ours, peer, row, options), flush=True)
    for side in filter(None, (ours, peer)):
        side.process.shutdown()


if __name__ == "__main__":
    main()
