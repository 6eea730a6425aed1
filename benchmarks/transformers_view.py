"""Greedy `generate` through `to_transformers`, beside an engine that is already warm."""

import argparse
import itertools
import statistics
import time

import torch

import ailia_py

TEXT = "Chapter one. In the winter of the great storm, the lighthouse keeper and her cat had"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 128], help="of a reply")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter

    decoder = ailia_py.load_model(options.model, options.device)
    model, tokenizer = ailia_py.to_transformers(decoder)
    engine = ailia_py.Engine(decoder, threads=torch.get_num_threads())

    def through_the_engine(ids, count):
        prompt, greedy = (
            engine.chat.raw_prompt(ids, add_bos=False),
            ailia_py.Sampling(temperature=0),
        )
        return list(engine.stream(engine.submit(prompt, greedy, max_tokens=count)))

    def through_transformers(ids, count):
        prompt = torch.tensor([ids], device=model.device)
        return model.generate(prompt, max_new_tokens=count)[0, len(ids) :].tolist()

    numbers = itertools.count()  # one begins each prompt, so that the engine reuses little
    for count in options.tokens:
        seconds, same = {through_the_engine: [], through_transformers: []}, 0
        for _ in range(1 + options.repeats):  # the first compiles the kernels
            replies, ids = [], tokenizer.encode(f"{next(numbers)}. {TEXT}")
            for side, times in seconds.items():
                start = clock()
                replies.append(side(ids, count))
                times.append((clock() - start) / len(replies[-1]))
            same += all(ours == theirs for ours, theirs in zip(*replies, strict=False))
        ours, theirs = (1e3 * statistics.median(times[1:]) for times in seconds.values())
        print(
            f"{len(ids)} + {count} tokens on {torch.get_num_threads()} threads: the engine takes "
            f"{ours:.1f} ms a token and generate {theirs:.1f}, {theirs / ours:.2f} times as long; "
            f"{same} of {1 + options.repeats} replies are the same"
        )


if __name__ == "__main__":
    main()
