"""`smollm3`, `granite` and `mistral3` on fake CUDA tensors. They use Llama's kernels."""

import pytest
import torch

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

from ailia_kernels.cuda import graph
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import KVCache
from ailia_py.models import read_model
from support.fake_cuda import fake_file, fake_gpu
from support.tiny_llama_kin import tiny_granite, tiny_ministral3, tiny_smollm3

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


@pytest.mark.parametrize("build", [tiny_smollm3, tiny_granite, tiny_ministral3])
def test_cuda_decode_stays_on_the_device_and_can_be_captured(build, monkeypatch):
    file = GGUFFile(build().gguf("Q8_0"))
    tensors = {name: (each.shape, each.type) for name, each in file.tensors.items()}
    with fake_gpu(monkeypatch) as trace:
        model = read_model(fake_file((file.metadata, tensors)), "cuda")
        ids, step = torch.empty(1, 1, dtype=torch.long, device="cuda"), KVCache(model).step(1)
        graph._capturable.set(True)
        with trace() as traced:
            assert model(ids, step).is_cuda
    assert traced.launches and not traced.on_cpu and graph._capturable.get()
