"""The time to the first token about a picture, against float32 or against another checkout.

    python benchmarks/picture.py
    python benchmarks/picture.py model.gguf --mmproj mmproj.gguf --against ../older-checkout

The sides take turns, and each run is a new process: its time includes loading the encoder and
rounding its weights. A last run starts with no compiled kernel.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

ROOT = Path(__file__).parents[1]
STAGES = {
    "encoder": "Encoder",
    "reply": "Prompt to first token",
    "process": "Process start to first token",
}


def first_token(options: argparse.Namespace) -> None:
    """One side's run. It prints when each stage began, and saves the embeddings."""
    import torch

    from ailia_loaders.media import open_image
    from ailia_py import load_model, load_projector
    from ailia_py.chat import Message
    from ailia_py.engine import Engine

    clock = time.process_time if options.cpu_time else time.time
    projector = load_projector(options.mmproj, "cpu", options.side)
    encode, embeddings = projector.encode, []
    projector.encode = lambda media: embeddings.append(encode(media)) or embeddings[-1]
    engine = Engine(load_model(options.model, "cpu"), projector, threads=options.threads)
    prompt = engine.prompt([Message("user", (open_image(options.image), "Describe this image."))])
    asked = clock()
    reply = engine.reply(prompt, max_tokens=1)
    encoded = clock()
    list(reply)
    print(json.dumps([asked, encoded, clock()]))
    np.save(options.save, torch.cat(embeddings).float().numpy())


def run(
    options: argparse.Namespace, checkout: Path, weights: str, save: Path, **variables: str
) -> dict[str, float]:
    """The seconds of each stage, in a process on the source in `checkout`."""
    source = os.pathsep.join(str(checkout / folder) for folder in (".", "kernels", "loaders"))
    command = [sys.executable, __file__, options.model, "--mmproj", options.mmproj]
    command += ["--image", options.image, "--threads", options.threads]
    command += ["--side", weights, "--save", save, *["--cpu-time"] * options.cpu_time]
    variables |= {"PYTHONPATH": source, "OMP_NUM_THREADS": str(options.threads)}
    started = 0 if options.cpu_time else time.time()
    output = subprocess.check_output(list(map(str, command)), env=os.environ | variables)
    asked, encoded, answered = json.loads(output)
    return {"encoder": encoded - asked, "reply": answered - asked, "process": answered - started}


def compare(options: argparse.Namespace, scratch: Path) -> None:
    exact, saved = scratch / "float32.npy", scratch / "packed.npy"
    sides = {"float32": (ROOT, "float32", exact), "packed": (ROOT, "packed", saved)}
    if options.against:
        run(options, *sides.pop("float32"))
        sides = {options.against.name: (options.against, "packed", scratch / "other.npy"), **sides}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in sides}
    for index in range(options.runs):
        for name in reversed(sides) if index % 2 else sides:
            runs[name].append(run(options, *sides[name]))
    cold = run(options, *sides["packed"], AILIA_PY_CACHE=str(scratch / "cache"))

    unit = "CPU seconds" if options.cpu_time else "Seconds"
    print(f"| {unit} | {' | '.join(sides)} | Ratio | With no kernel compiled |\n{'|---' * 5}|")
    for stage, title in STAGES.items():
        theirs, ours = (median(each[stage] for each in side) for side in runs.values())
        print(f"| {title} | {theirs:.1f} | {ours:.1f} | {theirs / ours:.2f}× | {cold[stage]:.1f} |")
    truth, found = np.load(exact), np.load(saved)
    error = np.linalg.norm(found - truth) / np.linalg.norm(truth)
    print(f"\nThe {len(truth)} embeddings are {error:.4f} from float32's, by relative L2 error.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--mmproj", help="by default, the model's own")
    parser.add_argument("--image", type=Path, default=ROOT / "examples/shapes.png")
    parser.add_argument("--against", type=Path, help="a checkout; by default, a float32 encoder")
    parser.add_argument("--runs", type=int, default=2)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--cpu-time", action="store_true", help="for one thread of a busy machine")
    parser.add_argument("--side", help=argparse.SUPPRESS)
    parser.add_argument("--save", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        first_token(options)
        return
    if options.against and not (options.against / "ailia_py").is_dir():
        parser.error(f"{options.against} is no checkout of this project")
    from ailia_loaders.hub.sources import resolve_model, resolve_projector

    options.mmproj = resolve_projector(options.mmproj or options.model)
    options.model = resolve_model(options.model)
    with tempfile.TemporaryDirectory() as scratch:
        compare(options, Path(scratch))


if __name__ == "__main__":
    main()
