"""Fuzz the parsers with atheris, which keeps the inputs that reach new code.

    python tests/fuzz [TARGET ...] [--runs N] [--seed N] [--folder DIR]

Any exception but the package's own is a finding, and so is a hang or gigabytes of memory. Its
input is saved in the folder, beside the corpus that the next run starts from.
"""

import argparse
import os
import random
import subprocess
import sys
import warnings
from pathlib import Path

sys.path[0] = str(Path(__file__).parents[1])

NAMES = ("gguf", "loading", "images", "audio", "replies", "histories", "schemas")
PATIENCE = 60  # seconds for one input, which may be the first to compile a kernel


def fuzz(name, options):
    import atheris

    # Kernels are traced, not run, by Python, so their coverage says nothing of an input.
    with atheris.instrument_imports(include=["ailia_py", "ailia_loaders"]):
        from fuzz.targets import TARGETS

    warnings.simplefilter("ignore")
    target, corpus = TARGETS[name], options.folder / name
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(target.seeds()):
        (corpus / f"seed-{index}").write_bytes(seed)

    def mutate(data, size, seed):
        return target.mutate(data, random.Random(seed), lambda part: atheris.Mutate(part, size))

    flags = {
        "runs": options.runs or target.runs,
        "seed": options.seed,
        "timeout": PATIENCE,
        "max_len": target.longest,
        "rss_limit_mb": 4096,
        "artifact_prefix": f"{corpus}-",
    }
    arguments = [name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, target.run, custom_mutator=mutate)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(NAMES)}; all by default")
    parser.add_argument("--runs", type=int, default=0, help="inputs for each target")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--folder", type=Path, default=Path(".fuzz"))
    options = parser.parse_args()
    if unknown := set(options.targets) - set(NAMES):
        parser.error(f"there is no target {min(unknown)!r}")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if len(options.targets) == 1:
        fuzz(options.targets[0], options)  # never returns

    flags = [f"--{flag}={getattr(options, flag)}" for flag in ("runs", "seed", "folder")]
    failed = [
        name
        for name in options.targets or NAMES
        if subprocess.run([sys.executable, __file__, name, *flags]).returncode
    ]
    sys.exit(f"findings in: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
