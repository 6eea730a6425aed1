"""Seeded Gemma 4 models on one GPU: logits, kernels, speed and memory, beside other engines.

    python benchmarks/gpu.py [--shapes E2B E4B] [--parts Check Packed] [--device cuda:0] [--quick]

Needs no network. Prints Markdown; exits with 1 if the logits are off or a measurement failed.
"""

import argparse
import gc
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import gpu_baselines
import gpu_kernels
import gpu_serving
import psutil
import seeded_models
import torch

from ailia_loaders.media import Media, open_audio
from ailia_loaders.media.images import raw_rgb
from ailia_py import load_model, load_projector
from ailia_py.chat import Message, Prompt
from ailia_py.engine import Engine, KVCache
from ailia_py.models import Decoder

PACKED_TOLERANCE = 0.10  # what the CPU kernels are held to

# A `Job`'s sizes, from `prompt` on. A 99th percentile needs a hundred requests.
FULL = 512, 4096, 128, 3, {1: 100, 8: 32, 32: 16}
QUICK = 512, 1024, 32, 1, {1: 8, 8: 2, 32: 2}
TINY = 24, 64, 2, 1, {1: 2, 8: 1, 32: 1}

Rows = Iterator[tuple[str, str]]


@dataclass(frozen=True)
class Job:
    shape: seeded_models.Shape
    model: Path
    projector: Path
    device: torch.device
    prompt: int  # tokens
    depth: int
    reply: int
    repeats: int
    streams: dict[int, int]  # at once: the requests of each

    def ids(self, count: int) -> list[int]:
        """New ones each time, so that no prefix is ever found in the cache."""
        return torch.randint(300, self.shape.vocabulary, (count,)).tolist()

    def median(self, seconds: Callable[[], float]) -> float:
        seconds()  # compiles and captures
        return statistics.median(seconds() for _ in range(self.repeats))


def logits(job: Job) -> Rows:
    """A prefill, a few tokens at once, then single ones: each kind of kernel takes part."""
    parts = torch.tensor([job.ids(job.prompt + 48)]).split([job.prompt + 40, 4, 1, 1, 1, 1], 1)

    def through_the_cache(model: Decoder) -> torch.Tensor:
        cache = KVCache(model)
        return torch.cat([model(part, cache.step(part.shape[1]))[0, -8:] for part in parts])

    with torch.no_grad():
        truth = through_the_cache(load_model(job.model, job.device, "float32"))
        packed = through_the_cache(load_model(job.model, job.device))
    error = float((packed - truth).norm() / truth.norm())
    yield "Packed logits, error against float32", f"{error:.2e}"
    if not error < PACKED_TOLERANCE:
        raise ArithmeticError(f"the packed logits are not within {PACKED_TOLERANCE}")


def ours(job: Job, weights: str) -> Rows:
    model = load_model(job.model, job.device, weights)

    def timed(engine: Engine, prompt: Prompt, tokens: int) -> list[float]:
        """When each token came."""
        gpu_kernels.wait(job.device)
        start = time.perf_counter()
        reply = engine.submit(prompt, max_tokens=tokens, stop_ids=())
        return [time.perf_counter() - start for _ in engine.stream(reply)]

    def a_token(engine: Engine, depth: int) -> float:
        times = timed(engine, Prompt(job.ids(max(depth, 1))), job.reply + 1)
        return (times[-1] - times[0]) / job.reply

    engine = Engine(model, n_ctx=job.depth)
    with engine.frozen():
        seconds = job.median(lambda: a_token(engine, 0))
    yield "decode at depth 0", f"{1 / seconds:,.0f} tokens/s"
    seconds = job.median(lambda: a_token(engine, 0))
    yield "the same, watching for hooks and edits", f"{1 / seconds:,.0f} tokens/s"
    seconds = job.median(lambda: timed(engine, Prompt(job.ids(job.prompt)), 1)[0])
    yield f"prefill of {job.prompt}", f"{job.prompt / seconds:,.0f} tokens/s"
    odd = job.prompt * 5 // 8 + 1
    seconds = job.median(lambda: timed(engine, Prompt(job.ids(odd)), 1)[0])
    yield f"prefill of {odd}", f"{odd / seconds:,.0f} tokens/s"
    yield memory(job, engine)

    engine = Engine(
        model, load_projector(job.projector, job.device, weights), n_ctx=2 * job.depth + 512
    )
    with engine.frozen():
        seconds = job.median(lambda: a_token(engine, job.depth))
    yield f"decode at depth {job.depth:,}", f"{1 / seconds:,.0f} tokens/s"

    def first_token(item: Media) -> float:
        return timed(engine, engine.prompt([Message("user", (item, "Describe this."))]), 1)[0]

    media = {  # new each time, or the engine would remember their embeddings
        "a 640 x 480 image": lambda: raw_rgb(random.randbytes(640 * 480 * 3), 640, 480),
        "3 s of audio": lambda: open_audio((torch.rand(48_000) - 0.5, 16_000)),
    }
    for name, make in media.items():
        seconds = job.median(lambda make=make: first_token(make()))
        yield f"first token after {name}", f"{1000 * seconds:,.1f} ms"


def streams(job: Job) -> Rows:
    """Replies that only decode, through the library; then whole requests, through the server."""
    model = load_model(job.model, job.device)

    def a_step(engine: Engine) -> float:
        prompts = [Prompt(job.ids(job.prompt // 4)) for _ in range(engine.parallel)]
        replies = [engine.submit(prompt, stop_ids=()) for prompt in prompts]
        while min(len(reply.tokens) for reply in replies) < 2:
            engine.step()
        start = time.perf_counter()
        for _ in range(job.reply):
            engine.step()
        seconds = time.perf_counter() - start
        for reply in replies:
            engine.cancel(reply)
        return seconds / job.reply

    def serve(count: int, requests: int) -> Rows:
        engine, start = Engine(model, n_ctx=job.depth, parallel=count), time.perf_counter()
        engine.warm_up()
        yield f"warm-up for {count} at once", f"{time.perf_counter() - start:.1f} s"
        if count > 1:
            with engine.frozen():
                rate = count / job.median(lambda: a_step(engine))
            yield f"{count} replies decoding together", f"{rate:,.0f} tokens/s"
        load = gpu_serving.Load(count, requests, job.prompt, 2 * job.reply)
        yield from gpu_serving.served(engine, load)
        yield memory(job, engine)

    for count, requests in job.streams.items():
        release_memory(job.device)
        yield from serve(count, requests)


def memory(job: Job, engine: Engine) -> tuple[str, str]:
    if job.device.type == "cuda":
        total = f"{torch.cuda.max_memory_reserved(job.device) / 1e9:.2f} GB at the peak"
    else:
        total = f"{psutil.Process().memory_info().rss / 1e9:.2f} GB resident"
    return (
        f"memory for {engine.parallel} at once",
        f"{total}; cache {engine.cache_used / 1e6:,.0f} MB",
    )


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)


PARTS: dict[str, Callable[[Job], Rows]] = {
    "Check": logits,
    "Packed": lambda job: ours(job, "packed"),
    "Streams": streams,
    "Kernel": lambda job: gpu_kernels.bandwidth(job.shape, job.device, job.depth),
    "bfloat16": lambda job: ours(job, "bfloat16"),
    "transformers": gpu_baselines.transformers_rows,
    "llama.cpp": gpu_baselines.llama_cpp_rows,
}


def report(job: Job, chosen: list[str]) -> bool:
    """One part's failure is shown, and does not cost the others their turn on the GPU."""
    print("| Part | Measure | Result |\n|---|---|---|")
    succeeded = True
    for part in chosen:
        release_memory(job.device)
        try:
            for measure, result in PARTS[part](job):
                print(f"| {part} | {measure} | {result} |", flush=True)
        except Exception as error:
            traceback.print_exc()
            print(f"| {part} | failed | {type(error).__name__} |", flush=True)
            succeeded = False
    return succeeded


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=seeded_models.SHAPES, default=["E2B", "E4B"])
    parser.add_argument("--device", type=torch.device, default="cuda:0")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--quick", action="store_true", help="shorter and fewer requests")
    options = parser.parse_args(arguments)
    device = options.device
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error(
            "PyTorch sees no GPU; `--device cpu --shapes tiny` tries the command without one"
        )

    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU, not a GPU"
    torch.manual_seed(0)
    succeeded = True
    for label in options.shapes:
        shape = seeded_models.SHAPES[label]
        sizes = TINY if label == "tiny" else QUICK if options.quick else FULL
        with tempfile.TemporaryDirectory() as folder:
            model = seeded_models.write(
                Path(folder, "model.gguf"), seeded_models.model_layout(shape)
            )
            layout = seeded_models.projector_layout(shape)
            projector = seeded_models.write(Path(folder, "mmproj.gguf"), layout)
            print(f"\n## {label} with seeded weights, on {name}, torch {torch.__version__}\n")
            succeeded &= report(Job(shape, model, projector, device, *sizes), options.parts)
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())
