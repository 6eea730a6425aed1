"""The other engines of `gpu.py`. Neither samples: they are timed on forward passes alone."""

import json
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import TYPE_CHECKING

import torch
from gpu_kernels import wait

if TYPE_CHECKING:
    from gpu import Job

Rows = Iterator[tuple[str, str]]


def _speeds(job: "Job", reset: Callable[[], object], feed: Callable[[list[int]], object]) -> Rows:
    def timed(before: int, steps: list[list[int]]) -> float:
        reset()
        if before:
            feed(job.ids(before))
        wait(job.device)
        start = time.perf_counter()
        for ids in steps:
            feed(ids)
        wait(job.device)
        return time.perf_counter() - start

    tokens = [[token] for token in job.ids(min(job.reply, 32))]  # they are too slow for more
    for depth in (0, job.depth):
        seconds = job.median(lambda depth=depth: timed(depth, tokens))
        yield f"decode at depth {depth:,}", f"{len(tokens) / seconds:,.0f} tokens/s"
    seconds = job.median(lambda: timed(0, [job.ids(job.prompt)]))
    yield f"prefill of {job.prompt}", f"{job.prompt / seconds:,.0f} tokens/s"


def transformers_rows(job: "Job") -> Rows:
    """A bfloat16 model of the same shape, with its own random weights, not compiled."""
    import transformers

    shape, depth = job.shape, len(job.shape.mlp_widths)
    kinds = ["sliding_attention" if shape.is_sliding(i) else "full_attention" for i in range(depth)]
    config = transformers.Gemma4TextConfig(
        vocab_size=shape.vocabulary,
        vocab_size_per_layer_input=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp_widths[0],
        use_double_wide_mlp=shape.mlp_widths[-1] != shape.mlp_widths[0],
        num_hidden_layers=depth,
        layer_types=kinds,
        num_kv_shared_layers=shape.shared_layers,
        sliding_window=shape.window,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_size,
        global_head_dim=2 * shape.head_size,
        hidden_size_per_layer_input=256,
        final_logit_softcapping=30.0,
    )
    with job.device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    state = {}

    @torch.no_grad()
    def feed(ids: list[int]) -> None:
        inputs = torch.tensor([ids], device=job.device)
        output = model(inputs, use_cache=True, logits_to_keep=1, **state)
        state["cache"] = output.cache

    yield from _speeds(job, state.clear, feed)


def llama_cpp_rows(job: "Job") -> Rows:
    """Through `llama-bench` if it is on the PATH, or else llama-cpp-python."""
    if program := shutil.which("llama-bench"):
        yield from _llama_bench(job, program)
        return
    if not find_spec("llama_cpp"):
        yield "not run", "neither llama-bench nor llama-cpp-python is installed"
        return
    import llama_cpp

    if job.device.type == "cuda" and not llama_cpp.llama_supports_gpu_offload():
        yield "not run", "llama-cpp-python was built without CUDA"
        return
    model = llama_cpp.Llama(
        str(job.model),
        n_gpu_layers=-1 if job.device.type == "cuda" else 0,
        split_mode=llama_cpp.LLAMA_SPLIT_MODE_NONE,
        main_gpu=job.device.index or 0,
        n_ctx=job.depth + job.prompt,
        n_threads=torch.get_num_threads(),
        n_threads_batch=torch.get_num_threads(),
        flash_attn=True,
        verbose=False,
    )

    def feed(ids: list[int]) -> None:
        model.eval(ids)
        llama_cpp.llama_synchronize(model.ctx)

    yield from _speeds(job, model.reset, feed)
    model.close()


def _llama_bench(job: "Job", program: str) -> Rows:
    options = {"-m": job.model, "-p": job.prompt, "-n": job.reply, "-d": f"0,{job.depth}"}
    options |= {"-r": job.repeats, "-ngl": 99 if job.device.type == "cuda" else 0, "-fa": 1}
    options |= {"-t": torch.get_num_threads(), "-o": "json"}
    command = [program, *(str(word) for option in options.items() for word in option)]
    for test in json.loads(subprocess.check_output(command)):
        what = "decode" if test["n_gen"] else f"prefill of {test['n_prompt']}"
        speed = f"{test['avg_ts']:,.0f} tokens/s ({test['backends']})"
        yield f"{what} at depth {test['n_depth']:,}", speed
