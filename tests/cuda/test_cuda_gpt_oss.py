"""A layer of gpt-oss-20b's size on fake CUDA tensors, and its attention compiled."""

import pytest
import torch

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

import seeded_moe
from gguf import GGMLQuantizationType as Type

from ailia_kernels import ops
from ailia_kernels.cuda import graph
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.models import read_model
from support.fake_cuda import build, fake_file, fake_gpu, variants

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
WIDTH, EXPERTS = 2880, 32


def layout():
    metadata, _ = seeded_moe.model_layout(seeded_moe.Shape(layers=1, vocabulary=512))
    metadata = {key: value for key, value in metadata.items() if key.startswith("tokenizer")}
    settings = {"block_count": 1, "context_length": 4096, "embedding_length": WIDTH}
    settings |= {"expert_count": EXPERTS, "expert_used_count": 4}
    settings |= {"expert_feed_forward_length": WIDTH, "attention.layer_norm_rms_epsilon": 1e-5}
    settings |= {"attention.head_count": 64, "attention.head_count_kv": 8}
    settings |= {"attention.key_length": 64, "attention.sliding_window": 128}
    metadata |= {f"gpt-oss.{key}": value for key, value in settings.items()}
    tensors = {f"{name}.weight": ((512, WIDTH), Type.Q8_0) for name in ("token_embd", "output")}
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.post_attention_norm"):
        tensors[f"{name}.weight"] = (WIDTH,), Type.F32
    tensors["blk.0.attn_sinks.weight"] = (64,), Type.F32
    layers = {"attn_q": ((4096, WIDTH), Type.Q8_0), "attn_output": ((WIDTH, 4096), Type.Q8_0)}
    layers |= dict.fromkeys(("attn_k", "attn_v"), ((512, WIDTH), Type.Q8_0))
    layers["ffn_gate_inp"] = (EXPERTS, WIDTH), Type.F32
    for role in ("gate", "up", "down"):
        layers[f"ffn_{role}_exps"] = (EXPERTS, WIDTH, WIDTH), Type.MXFP4
    for name, (shape, type) in layers.items():
        tensors[f"blk.0.{name}.weight"] = shape, type
        tensors[f"blk.0.{name}.bias"] = shape[:-1], Type.F32
    return metadata | {"general.architecture": "gpt-oss"}, tensors


@pytest.mark.parametrize("tokens", [1, pytest.param(512, marks=pytest.mark.slow)])
def test_cuda_captures_a_gpt_oss_step_and_its_attention_compiles(tokens):
    found = []
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:

        def capture(function, device, beside):
            graph._capturable.set(True)
            with trace() as traced:
                result = function()
            assert graph._capturable.get() and not traced.on_cpu
            found.extend(traced.launches)
            return result, lambda: result

        patch.setattr(ops, "capture", capture)
        patch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        model = read_model(fake_file(layout()), "cuda")
        runner = Runner(model, PagedCache(model, 4096, memory=1 << 30))
        runner.run([Chunk(0, [5] * tokens, 1)], may_replay=True)
    assert [each.kernel.__name__ for each in found].count("expert_product_kernel") == 2
    attention = [each for each in found if each.kernel.__module__.endswith("attention_kernels")]
    [kernel] = map(build, variants(attention, 89).values())
    assert not kernel.spilled and kernel.shared <= 99 << 10
