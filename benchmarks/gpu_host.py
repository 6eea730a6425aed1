"""What a GPU's steps cost the host, in a simulated load. It needs no GPU.

    python benchmarks/gpu_host.py [--parallel 1 4 8 16 32 64] [--requests 200]

The engine pads, captures and queues steps as on CUDA, for a model with Gemma 4 E2B's modules. The
forward pass is left out and a replay does nothing, so the CPU time is that of our Python alone,
without the driver's. Prints Markdown.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import patch

import seeded_models
import torch

from ailia_kernels import ops
from ailia_kernels.cuda.graph import captured_shape
from ailia_py import Engine, Sampling, load_model
from ailia_py.chat import Prompt
from ailia_py.engine import scheduler
from ailia_py.engine.runner import Runner
from ailia_py.models import Decoder

SHAPE = replace(seeded_models.SHAPES["E2B"], width=256, mlp_widths=(256,) * 35, vocabulary=512)
SHAPE = replace(SHAPE, heads=4, head_size=64)
PROMPTS, REPLIES = (1, 1000), (1, 256)  # tokens, from least to most
CHAT = Sampling(logit_bias={5: -1e30})  # the server bars the tool opener where no tool is offered


@dataclass
class Count:
    passes: int = 0  # of the model's Python: captures, and steps that have no graph


@contextmanager
def simulated_gpu() -> Iterator[Count]:
    count = Count()

    def forward(runner: Runner, table: torch.Tensor, wanted: torch.Tensor | None, *_: None):
        count.passes += 1
        rows = table.shape[1] if wanted is None else len(wanted)
        return torch.randn(rows, SHAPE.vocabulary), None

    def capture(function: Callable, *_: object):
        result = function()
        return result, lambda: result

    with (
        patch.object(Runner, "_forward", forward),
        patch.object(ops, "capture", capture),
        patch.object(ops, "captured_shape", lambda *step: captured_shape(*step[:2])),
        patch.object(scheduler, "_QUEUING_DEVICES", {"cpu"}),
    ):
        yield count


def measure(model: Decoder, parallel: int, requests: int, frozen: bool) -> list[float | None]:
    """Each step's seconds of CPU time, or None if it was no replay."""
    chance, steps, submitted = random.Random(0), [], 0
    arrivals = parallel / statistics.mean(REPLIES)  # a step: about as many as the slots can take
    with simulated_gpu() as count:
        engine = Engine(model, n_ctx=2048, parallel=parallel, threads=1)
        with engine.frozen() if frozen else nullcontext():
            engine.warm_up()
            due = 0.0  # in steps from now
            while (busy := engine.running or engine.waiting) or submitted < requests:
                due = due - 1 if busy else 0
                while due <= 0 and submitted < requests:
                    ids = chance.choices(range(300, 500), k=chance.randint(*PROMPTS))
                    limit = chance.randint(*REPLIES)
                    engine.submit(Prompt(ids), CHAT, max_tokens=limit, stop_ids=())
                    due, submitted = due + chance.expovariate(arrivals), submitted + 1
                before, start = count.passes, time.thread_time()
                engine.step()
                steps.append(time.thread_time() - start if count.passes == before else None)
    return steps


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parallel", nargs="+", type=int, default=[1, 4, 8, 16, 32, 64])
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3, help="each step's least time counts")
    parser.add_argument("--watched", action="store_true", help="without `Engine.frozen`")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        path = seeded_models.write(Path(folder, "model.gguf"), seeded_models.model_layout(SHAPE))
        model = load_model(path, "cpu")
        print("| Slots | Steps | Replays | Mean ms | Median ms | 99th percentile |")
        print("|---|---|---|---|---|---|")
        for parallel in options.parallel:
            load = model, parallel, options.requests, not options.watched
            steps = list(zip(*(measure(*load) for _ in range(options.repeats)), strict=True))
            times = [1000 * min(step) for step in steps if None not in step]
            percentiles = statistics.quantiles(times, n=100)
            print(
                f"| {parallel} | {len(steps):,} | {len(times) / len(steps):.1%} | "
                f"{statistics.mean(times):.3f} | {percentiles[49]:.3f} | {percentiles[98]:.3f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
