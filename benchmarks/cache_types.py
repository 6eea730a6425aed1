"""The 8-bit KV cache against the default one, on the CPU: speed, memory and perplexity.

    python benchmarks/cache_types.py speed MODEL --depth 16384
    python benchmarks/cache_types.py quality MODEL TEXT

Both run the engine's own pages and steps, with one model for the two types.
"""

import argparse
import math
import statistics
import time
from itertools import cycle, islice, pairwise
from pathlib import Path

import torch

import ailia_py
from ailia_kernels import PAGE_TOKENS
from ailia_kernels.cpu import isa
from ailia_loaders.text_file import read_text
from ailia_py.engine.cache import PagedCache
from ailia_py.engine.cache.prefixes import Prefix
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.engine.threads import thread_count, using_threads

TYPES = ("auto", "q8")
REAL_TOKENS = 256  # whose pages are repeated to reach the depth
SCORED_AT_ONCE = 64


def new_runner(model, cache_type, length):
    """With pages for one sequence of this length."""
    cache = PagedCache(model, length, memory=1 << 40, cache_type=cache_type)
    cache.open(0, Prefix([], 0, None, 0), length)
    cache.extend(0, length)
    return Runner(model, cache)


def filled_runner(model, cache_type, length):
    """A real prefill of a long context would take minutes, and leave equally costly pages."""
    runner = new_runner(model, cache_type, length)
    runner.run([Chunk(0, list(range(200, 200 + REAL_TOKENS)), 0)], may_replay=False)
    for group in runner.cache.groups:
        pages, real = list(group.allocated.values())[1:], REAL_TOKENS // PAGE_TOKENS
        for page, source in zip(pages[real:], cycle(pages[:real])):
            page.copy_(source)
    return runner


def speed(model, args):
    """The types take turns, and each ratio is the median over the rounds."""
    clock = time.process_time if args.cpu_time else time.perf_counter
    length = max(REAL_TOKENS, args.depth + max(args.prompt, args.tokens))
    runners = [filled_runner(model, cache_type, length) for cache_type in TYPES]

    def rate(runner, depth, steps, size):
        runner.cache.lengths[0], start = depth, clock()
        for _ in range(steps):
            runner.run([Chunk(0, list(range(200, 200 + size)), 1)], may_replay=size == 1)
        return steps * size / (clock() - start)

    sizes = [runner.cache.needed(args.depth) / 1e6 for runner in runners]
    print(f"cache at depth {args.depth}: {sizes[0]:.1f} MB, with q8 {sizes[1]:.1f} MB")
    phases = ("decode", args.tokens, 1, args.rounds), ("prefill", 1, args.prompt, args.rounds // 2)
    for phase, steps, size, rounds in phases:
        for runner in runners:  # compiles and captures
            rate(runner, 0, 1, size)
        for depth in (args.depth, 0):
            orders = islice(cycle([1, -1]), rounds or 1)  # so that neither always comes first
            found = [[rate(r, depth, steps, size) for r in runners[::o]][::o] for o in orders]
            plain, q8 = map(statistics.median, zip(*found, strict=True))
            ratios = sorted(b / a for a, b in found)
            print(
                f"{phase:7} at depth {depth:5}: {plain:7.2f} tokens/s, with q8 {q8:7.2f}: "
                f"{statistics.median(ratios):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            )


def quality(model, args):
    """Every token of one sequence is scored: most in chunks, and the last by replayed decoding."""
    tokenizer = model.tokenizer
    ids = [tokenizer.bos_id] * tokenizer.add_bos + tokenizer.encode(read_text(args.text))
    ids = ids[: args.tokens + 1]
    runners = [new_runner(model, cache_type, len(ids)) for cache_type in TYPES]
    chunked = max(0, len(ids) - 1 - args.decoded)
    starts = [*range(0, chunked, SCORED_AT_ONCE), *range(chunked, len(ids))]
    rows = []
    for start, stop in pairwise(starts):
        chunk, targets = Chunk(0, ids[start:stop], stop - start), ids[start + 1 : stop + 1]
        plain, q8 = (r.run([chunk], start >= chunked)[0].log_softmax(1) for r in runners)
        losses = [-each[range(len(targets)), targets] for each in (plain, q8)]
        rows.append(torch.stack([*losses, (plain.exp() * (plain - q8)).sum(1)], 1))
    table = torch.cat(rows).double()
    for name, part in ("all", table), ("decoded", table[chunked:]):
        plain, q8, divergence = part.mean(0).tolist()
        spread = (part[:, 1] - part[:, 0]).std() / len(part) ** 0.5
        print(
            f"{name:7} {len(part):5} tokens: perplexity {math.exp(plain):.4f}, with q8 "
            f"{math.exp(q8):.4f}: {math.expm1(q8 - plain):+.2%} +/- {spread:.2%}; "
            f"KL {divergence:.5f}"
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(required=True)
    timing, scoring = (commands.add_parser(f.__name__, help=f.__doc__) for f in (speed, quality))
    for command, function in ((timing, speed), (scoring, quality)):
        command.set_defaults(function=function)
        command.add_argument("model")
        command.add_argument("--weights", default="packed")
        command.add_argument("--threads", type=int, default=0)
    timing.add_argument("--depth", type=int, default=16384, help="tokens already in the cache")
    timing.add_argument("--tokens", type=int, default=8, help="decoded in a round")
    timing.add_argument("--prompt", type=int, default=128, help="prefilled in a round")
    timing.add_argument("--rounds", type=int, default=8, help="of decode; prefill has half")
    timing.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    scoring.add_argument("text", type=Path)
    scoring.add_argument("--tokens", type=int, default=2048, help="the most that are scored")
    scoring.add_argument("--decoded", type=int, default=128, help="of those, one at a time")
    args = parser.parse_args(arguments)
    with using_threads(threads := thread_count(args.threads)), torch.no_grad():
        model = ailia_py.load_model(args.model, "cpu", args.weights)
        print(f"{model.path.name}, {args.weights}, {threads} threads, {isa.selected().name}")
        args.function(model, args)


if __name__ == "__main__":
    main()
