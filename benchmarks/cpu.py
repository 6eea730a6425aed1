"""Run ailia-py and llama.cpp in turn on one file, and print the medians and their ratios.

    python benchmarks/cpu.py MODEL.gguf [--mmproj FILE] [--threads 2]

Each side has a process of its own. llama.cpp runs with and without flash attention, and once
with lean loading; the best figure counts. Needs the `bench` extra, and Linux.
"""

import argparse
import json
import multiprocessing
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

PARTS = ("start", "short", "long", "media", "streams", "server", "verify", "busy")
PICTURE = Path(__file__).parents[1] / "examples" / "shapes.png"
REQUEST = "Now write a very long story about a lighthouse keeper."
WORDS = ["the", "sea", "light", "stone", "wind", "night", "boat", "old", "and", "of", "rain", "day"]
DECODED = 48
SPIN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(9999))"
PEERS = ((True, False), (False, False), (True, True))  # flash attention, lean loading


@cache
def _instance(name: str, settings: tuple[Any, ...]) -> Any:
    module, _, kind = name.partition(".")
    return getattr(import_module(module), kind)(*settings)


def _call(name: str, settings: tuple[Any, ...], method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_instance(name, settings), method)(*arguments)


def _peak_gigabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e9


class Side:
    """An object that lives in another process."""

    def __init__(self, name: str, *settings: Any) -> None:
        self.name, self.settings = name, settings
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def call(self, method: str, *arguments: Any) -> Any:
        return self.process.submit(_call, self.name, self.settings, method, arguments).result()


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        # No more context than is used: llama.cpp allocates all of it.
        longest = options.long if {"long", "media"} & {*options.only} else 512
        settings = (options.model, options.threads, longest + 2 * DECODED)
        self.ours = Side("cpu_ours.Ours", *settings)
        peers = [Side("cpu_llama_cpp.LlamaCpp", *settings, *peer) for peer in PEERS]
        self.sides = [self.ours, *peers]
        self.memory = Side("cpu_ours.Memory", options.threads)
        self.samples: dict[str, dict[Side, list[float]]] = defaultdict(lambda: defaultdict(list))

    def turns(self, content: str) -> Iterator[tuple[Side, str]]:
        rendered = self.ours.call("render", content)
        for run in range(self.options.runs):
            for side in self.sides[:: -1 if run % 2 else 1]:
                yield side, content if side is self.ours else rendered

    def warm_up(self) -> None:
        """Kernels get compiled, and weights read from the disk."""
        content = " ".join([*WORDS * 4, REQUEST])
        for side in self.sides:
            side.call("reply", content, 4)

    def start(self) -> None:
        for side, prompt in self.turns(REQUEST):
            with Path(self.options.model).open("rb") as file:
                while file.read(1 << 24):  # into the page cache
                    pass
            began, fresh = time.perf_counter(), Side(side.name, *side.settings)
            fresh.call("reply", prompt, 1)
            self.samples["Process start to first token, s"][side].append(
                time.perf_counter() - began
            )
            fresh.process.shutdown()

    def text(self, length: int) -> None:
        content = self.ours.call("pad", REQUEST, length, random.Random(0).choices(WORDS, k=length))
        weight_bytes = self.ours.call("bytes_per_token") if length == 512 else 0
        for side, prompt in self.turns(content):
            times = side.call("reply", prompt, DECODED + 1)
            speed = (len(times) - 1) / (times[-1] - times[0])
            self.samples[f"Prefill of {length:,}, tokens/s"][side].append(length / times[0])
            self.samples[f"Decode at depth {length:,}, tokens/s"][side].append(speed)
            if weight_bytes:
                bandwidth = self.memory.call("bandwidth")
                self.samples["First token after 512, s"][side].append(times[0])
                self.samples["Weights read in decode, GB/s"][side].append(
                    speed * weight_bytes / 1e9
                )
                self.samples["Memory bandwidth, GB/s"][self.ours].append(bandwidth / 1e9)

    def peak_memory(self) -> None:
        for side in self.sides:
            peak = side.process.submit(_peak_gigabytes).result()
            self.samples["Peak memory, text only, GB"][side].append(peak)

    def media(self, folder: Path) -> None:
        sound = folder / "noise.wav"
        with wave.open(str(sound), "wb") as file:
            file.setparams((1, 2, 16000, 0, "NONE", ""))
            file.writeframes(random.Random(0).randbytes(2 * 16000 * 10))
        for side in self.sides:
            side.call("open_projector", self.options.mmproj)
        cases = {"a 640×480 image": ("image", str(PICTURE)), "10 s of audio": ("audio", str(sound))}
        for label, media in cases.items():
            if not self.ours.call("takes", media[0]):
                continue
            self.ours.call("reply", "<__media__>", 1, media)  # loads the tower
            for side, prompt in self.turns("<__media__>Describe this."):
                [seconds] = side.call("reply", prompt, 1, media)
                self.samples[f"First token with {label}, s"][side].append(seconds)
                if side is self.ours and media[0] == "image":
                    share = side.call("follow_up") / seconds
                    self.samples["Follow-up on the image ÷ first question"][side].append(share)

    def streams(self) -> None:
        prompts = [self.ours.call("render", f"{word}: {REQUEST}") for word in WORDS[:8]]
        for side, _ in self.turns(REQUEST):
            speed = side.call("streams", prompts, 16)
            self.samples["Eight streams together, tokens/s"][side].append(speed)

    def server(self) -> None:
        for _ in range(2 * self.options.runs + 1):
            ratio = self.ours.call("served", REQUEST, DECODED)
            self.samples["One stream through the server ÷ the library"][self.ours].append(ratio)

    def verify(self) -> None:
        for _ in range(self.options.runs):
            ratio = self.ours.call("verification", 512)
            self.samples["Verifying four tokens ÷ decoding one"][self.ours].append(ratio)

    def busy(self) -> None:
        """The share of its speed that ours keeps beside a process that never sleeps.

        llama.cpp is left out: on as many threads as cores, one such reply can take it minutes.
        """
        content = self.ours.call("pad", REQUEST, 512, random.Random(0).choices(WORDS, k=512))
        side = self.ours
        for _ in range(self.options.runs):
            quiet = side.call("reply", content, DECODED + 1)
            with subprocess.Popen([sys.executable, "-c", SPIN], start_new_session=True) as other:
                try:
                    busy = side.call("reply", content, DECODED + 1)
                finally:
                    other.kill()
            decode = (quiet[-1] - quiet[0]) / (busy[-1] - busy[0])
            self.samples["Prefill kept beside a busy process, %"][side].append(
                100 * quiet[0] / busy[0]
            )
            self.samples["Decode kept beside a busy process, %"][side].append(100 * decode)

    def rows(self) -> Iterator[dict[str, Any]]:
        """`lead` is above 1 where ailia-py is better. `peers` is in the order of PEERS."""
        for label, samples in self.samples.items():
            ours, *peers = (
                statistics.median(samples[side]) for side in self.sides if side in samples
            )
            row = {"measure": label, "ours": ours, "samples": samples[self.ours]}
            if peers:
                is_speed = label.endswith(("/s", "%"))
                best = max(peers) if is_speed else min(peers)
                lead = ours / best if is_speed else best / ours
                row |= {"peers": peers, "llama_cpp": best, "lead": lead}
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--mmproj")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--long", type=int, default=4096, help="tokens of the long prompt")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--json", type=Path, help="also write the table here")
    options = parser.parse_args()

    comparison = Comparison(options)
    comparison.warm_up()
    if "short" in options.only:
        comparison.text(512)
    if "long" in options.only:
        comparison.text(options.long)
    comparison.peak_memory()
    for part in ("streams", "server", "verify", "busy", "start"):
        if part in options.only:
            getattr(comparison, part)()
    if "media" in options.only and options.mmproj:
        with tempfile.TemporaryDirectory() as folder:
            comparison.media(Path(folder))

    processor = comparison.ours.call("processor")
    for side in (*comparison.sides, comparison.memory):
        side.process.shutdown()  # left to Python's exit, this can race and print a traceback
    print(f"{Path(options.model).name}, {options.threads} threads, {processor}\n")
    print("| | ailia-py | llama.cpp | Lead |\n|---|---|---|---|")
    rows = list(comparison.rows())
    for row in rows:
        peer = f"{row['llama_cpp']:.4g} | {row['lead']:.2f}×" if "lead" in row else " | "
        print(f"| {row['measure']} | {row['ours']:.4g} | {peer} |")
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
