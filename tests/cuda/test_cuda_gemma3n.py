"""Gemma 3n on fake CUDA tensors, which refuse to be read on the host. Nothing here computes."""

import pytest
import torch

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

from ailia_kernels import ops
from ailia_kernels.cuda import graph
from ailia_loaders.gguf.file import GGUFFile
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.models import read_model
from support.fake_cuda import fake_file, fake_gpu
from support.tiny_gemma3n import tiny_gemma3n

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


def test_cuda_gemma3n_steps_can_be_captured(monkeypatch):
    file, traces = GGUFFile(tiny_gemma3n().gguf("Q8_0")), []
    layout = dict(file.metadata), {name: (t.shape, t.type) for name, t in file.tensors.items()}
    with fake_gpu(monkeypatch) as trace:

        def capture(function, device, beside):
            graph._capturable.set(True)
            with trace() as traced:
                result = function()
            assert graph._capturable.get() and traced.launches and not traced.on_cpu
            traces.append(traced)
            return result, lambda: result

        monkeypatch.setattr(ops, "capture", capture)
        monkeypatch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        model = read_model(fake_file(layout), "cuda")
        runner = Runner(model, PagedCache(model, 4096, memory=1 << 30))
        for tokens in (512, 1):
            logits, _ = runner.run([Chunk(0, [5] * tokens, 1)], may_replay=True)
            assert logits.is_cuda and logits.shape == (1, 800)
    assert len(traces) == 2
