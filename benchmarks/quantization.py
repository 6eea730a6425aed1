"""How far `convert --calibrate` and llama-quantize with an importance matrix are from the original.

Both learn from the same tokens, in one pass of ours that also gives the importance matrix.
llama-perplexity then measures each file's KL divergence from the original on held-out text.
Every step is kept in the work folder, and a second run does only those that are missing.
"""

import argparse
import re
import subprocess
import time
from pathlib import Path

import torch

from ailia_loaders.convert import requantize
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.text_file import read_text
from ailia_py.research.calibration import calibrate

METHODS = {
    "llama": "llama-quantize --imatrix",
    "calibrated": "convert --calibrate",
    "weighted": "convert --imatrix",
    "plain": "convert",
}


def llama(args, program, log, *arguments):
    """Runs one of llama.cpp's programs unless its `log` is there, and returns what it printed."""
    if not log.exists():
        command = [Path(args.llama_cpp) / program, *map(str, arguments)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            raise SystemExit(done.stdout.decode(errors="replace")[-2000:])
        log.write_bytes(done.stdout)
    return log.read_text(encoding="utf-8", errors="replace")


def perplexity(args, model, log, *arguments):
    logits = "--kl-divergence-base", args.work / "original.logits"
    sizes = "-c", args.window, "-b", args.window, "-t", torch.get_num_threads()
    return llama(
        args, "llama-perplexity", log, "-m", model, "--no-warmup", *logits, *sizes, *arguments
    )


def make(args, method, type):
    path, imatrix = args.work / f"{method}-{type}.gguf", args.work / "imatrix.gguf"
    if not imatrix.exists() or (method == "calibrated" and not path.exists()):
        outputs = {args.work / f"calibrated-{each}.gguf": each for each in args.types}
        start = time.process_time()
        matrix = calibrate(args.model, read_text(args.calibration), outputs, windows=args.chunks)
        matrix.save(imatrix)
        tokens, seconds = matrix.chunk_count * matrix.chunk_size, time.process_time() - start
        print(f"Calibrated {len(outputs)} files on {tokens:,} tokens in {seconds:.0f} s of CPU")
    if method == "llama":
        arguments = "--imatrix", imatrix, args.model, path, type, torch.get_num_threads()
        llama(args, "llama-quantize", path.with_suffix(".quantize.log"), *arguments)
    elif not path.exists():
        requantize(args.model, path, type, imatrix=imatrix if method == "weighted" else None)
    return path


def divergences(args, path):
    """Each window's mean KL divergence, and how often the likeliest token is the original's."""
    printed = perplexity(args, path, path.with_suffix(".kl.log"), "--kl-divergence")
    # A row has the means so far: of perplexity, its ratio, KL, and two more.
    rows = [re.findall(r"(\S+) *± *\S+", line) for line in printed.splitlines()]
    means = torch.tensor([float(row[2]) for row in rows if len(row) == 5], dtype=torch.float64)
    sums = means * torch.arange(1, len(means) + 1)
    same = float(re.findall(r"Same top p: *(\S+)", printed)[-1])
    return sums.diff(prepend=sums.new_zeros(1)), same


def standard_error(values):
    """Tokens of one window are alike, so the windows are the samples."""
    return values.std() / len(values) ** 0.5


def compare(args):
    perplexity(args, args.model, args.work / "original.log", "-f", args.held_out)
    for type in args.types:
        baseline = None
        for method in args.methods:
            path = make(args, method, type)
            kl, same = divergences(args, path)
            baseline = kl if baseline is None else baseline
            ratio = kl.mean() / baseline.mean()
            error = standard_error(kl - ratio * baseline) / baseline.mean()
            size = sum(tensor.n_bytes for tensor in GGUFFile(path).tensors.values())
            print(
                f"{type:7} {METHODS[method]:25} {size:,} bytes of tensors; KL {kl.mean():.4f} "
                f"± {standard_error(kl):.4f}; ratio {ratio:.3f} ± {error:.3f}; "
                f"lower in {(kl < baseline).sum()} of {len(kl)} windows; same top token {same}%",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="the original, as a BF16 or F16 GGUF")
    parser.add_argument("calibration", help="a text file")
    parser.add_argument("held_out", help="a text file, from other documents")
    parser.add_argument("--llama-cpp", default="", help="the folder of its programs, if not PATH")
    parser.add_argument("--work", type=Path, required=True, help="a folder for this comparison")
    parser.add_argument("--types", nargs="+", default=["Q4_K_M", "Q3_K_M"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["llama", "calibrated"])
    parser.add_argument("--chunks", type=int, default=8, help="windows of 512 to calibrate on")
    parser.add_argument("--window", type=int, default=256, help="its second half is scored")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    compare(args)
