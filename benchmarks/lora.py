"""The speed that adapters leave: a model without one, with one attached, and with named ones.

The sides take turns in one process, each with a replayed engine of its own, and each ratio is the
median over the rounds. The adapters are seeded, and on every linear layer of the blocks.
"""

import argparse
import copy
import statistics
import time

import torch

import ailia_py
from ailia_py.chat import Prompt
from ailia_py.research.lora import attach_factors, attached_adapter


def seeded_adapter(model, rank, seed):
    torch.manual_seed(seed)
    for b in ailia_py.attach_lora(model, rank=rank)[1::2]:
        b.detach().normal_(0, 0.002)
    adapter = attached_adapter(model)
    ailia_py.detach_lora(model)
    return adapter


def sides(args):
    """By name: an engine, and the adapter of each reply in its batch."""
    model = ailia_py.load_model(args.model, args.device)
    adapters = [seeded_adapter(model, args.rank, seed) for seed in range(args.batch)]
    shared = {id(each): each for each in (*model.parameters(), model.tokenizer)}
    adapted = copy.deepcopy(model, shared)  # other modules over the same weights
    for parameter in attach_factors(adapted, adapters[0]):
        parameter.requires_grad_(False)

    def engine(of):
        return ailia_py.Engine(of, n_ctx=2048, parallel=args.batch, threads=args.threads)

    named, names = engine(model), [str(index) for index in range(args.batch)]
    for name, adapter in zip(names, adapters, strict=True):
        named.add_adapter(name, adapter)
    return {
        "none": (engine(model), [None] * args.batch),
        "attached": (engine(adapted), [None] * args.batch),
        "named, one a reply": (named, names),
    }


def speeds(engine, adapters, args, first):
    """Tokens a second, of prefill and of decode."""
    clock = time.process_time if args.cpu_time else time.perf_counter
    # Drawn at a high temperature, so that there is nothing to draft.
    sampling = ailia_py.Sampling(temperature=100, top_p=1)
    options = {"max_tokens": args.tokens + 2 * len(adapters), "stop_ids": ()}
    start, replies = clock(), []
    for index, adapter in enumerate(adapters):
        prompt = Prompt([first + index, *range(1000, 999 + args.prompt)])
        replies.append(engine.submit(prompt, sampling, adapter=adapter, **options))
    engine.wait_for_token(replies[-1], 0)
    prefilled, before = clock(), sum(len(each.tokens) for each in replies)
    engine.wait_for_token(replies[-1], args.tokens)
    decoded, count = clock(), sum(len(each.tokens) for each in replies) - before
    for each in replies:
        engine.cancel(each)
    return len(replies) * args.prompt / (prefilled - start), count / (decoded - prefilled)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=0)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, default=1, help="replies that decode together")
    parser.add_argument("--prompt", type=int, default=128, help="tokens of each prompt")
    parser.add_argument("--tokens", type=int, default=32, help="decoded in a round")
    parser.add_argument("--rounds", type=int, default=7, help="after one that compiles")
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    args = parser.parse_args()
    engines = sides(args)
    found = {name: [] for name in engines}
    for round in range(args.rounds + 1):
        for name, (engine, adapters) in engines.items():
            found[name].append(speeds(engine, adapters, args, 100 + round * args.batch))
    print(f"rank {args.rank}, batch {args.batch}, {engine.threads} threads, {args.device}")
    for name, rounds in found.items():
        parts = []
        for column, phase in enumerate(("prefill", "decode")):
            own, plain = ([each[column] for each in side[1:]] for side in (rounds, found["none"]))
            ratios = sorted(a / b for a, b in zip(own, plain, strict=True))
            parts.append(
                f"{phase} {statistics.median(own):7.1f} tokens/s, {statistics.median(ratios):4.0%} "
                f"({ratios[0]:.0%} to {ratios[-1]:.0%})"
            )
        print(f"{name:20}", "; ".join(parts))


if __name__ == "__main__":
    main()
