"""Qwen3-VL and its encoder on fake CUDA tensors."""

import pytest
import torch

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.models import read_model
from ailia_py.models.weights import Weights
from ailia_py.projectors import Projector
from support.fake_cuda import fake_file, fake_gpu
from support.tiny_qwen3vl import tiny_qwen_vision

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


def layout_of(path):
    file = GGUFFile(path)
    return file.metadata, {name: (info.shape, info.type) for name, info in file.tensors.items()}


def test_cuda_images_stay_on_the_device(monkeypatch):
    tiny = tiny_qwen_vision(architecture="qwen3vl")
    decoder, encoder = layout_of(tiny.gguf("Q8_0")), layout_of(tiny.mmproj("Q8_0"))
    monkeypatch.setattr(budget, "_free_memory", lambda device: 1 << 40)
    with fake_gpu(monkeypatch) as trace:
        tower = Projector(Weights(fake_file(encoder), "packed", torch.device("cuda"))).vision
        model = read_model(fake_file(decoder), "cuda")
        runner = Runner(model, PagedCache(model, 256, memory=1 << 26))
        pixels = torch.empty(3, 96, 224, device="cuda")
        with trace() as encoding:
            rows = tower(pixels)
        with trace() as prefill:
            logits, _ = runner.run([Chunk(0, [5, *[-1] * 21, 6], 1, rows)], may_replay=False)
    assert logits.is_cuda and encoding.launches and prefill.launches
    # Only the pixels' mean and deviation, and the step's table, are sent from the host.
    assert set(encoding.on_cpu + prefill.on_cpu) <= {"_to_copy.default", "lift_fresh.default"}
