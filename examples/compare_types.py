"""Quantize one model to several types, and measure what each costs against the original.

python examples/compare_types.py [SOURCE] [--text FILE] [--types Q8_0 Q4_K_M] [--windows 2]
"""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import ailia_py
from ailia_loaders.convert import requantize
from ailia_loaders.hub.sources import resolve_model
from ailia_loaders.text_file import read_text
from ailia_py.research.evaluation import evaluate

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct:BF16")
parser.add_argument("--text", help="by default, a chapter of Python's own manual")
parser.add_argument("--types", nargs="+", default=["Q8_0", "Q4_K_M", "Q4_0"])
parser.add_argument("--windows", type=int, default=2, help="of 512 tokens each")
arguments = parser.parse_args()

text = read_text(arguments.text) if arguments.text else topics["execmodel"]
source = resolve_model(arguments.source)
original = ailia_py.load_model(source)

print(f"{'type':8} {'MiB':>7} {'perplexity':>11} {'KL':>8} {'same top token':>15}")
with tempfile.TemporaryDirectory() as folder:
    for type in arguments.types:
        path = Path(folder, f"{type}.gguf")
        requantize(source, path, type)
        result = evaluate(ailia_py.load_model(path), text, original, windows=arguments.windows)
        print(
            f"{type:8} {path.stat().st_size / 2**20:7.1f} {result.perplexity.value:11.3f} "
            f"{result.against.kl_divergence.value:8.4f} "
            f"{result.against.top_token_agreement.value:15.1%}"
        )
print(
    f"{'original':8} {source.stat().st_size / 2**20:7.1f} {result.against.perplexity.value:11.3f}"
)
