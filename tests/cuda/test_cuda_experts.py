"""A full-size mixture of experts on fake CUDA tensors, and its kernels compiled."""

import pytest
import torch

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

import seeded_moe
from gguf import GGMLQuantizationType as Type

from ailia_kernels import FORMATS, ops, reference
from ailia_kernels.cuda import expert_kernels, graph
from ailia_kernels.selfcheck import Operands, moved
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.models import read_model
from support.fake_cuda import build, fake_file, fake_gpu, variants

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
SLOW = pytest.mark.slow


@pytest.fixture(scope="module")
def steps():
    """The trace of each captured step, by its tokens, with whether it may be replayed."""
    found = {}
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:

        def capture(function, device, beside):
            graph._capturable.set(True)
            with trace() as traced:
                result = function()
            found[tokens] = traced, graph._capturable.get()
            return result, lambda: result

        patch.setattr(ops, "capture", capture)
        patch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        layout = seeded_moe.model_layout(seeded_moe.Shape(layers=1, vocabulary=512))
        model = read_model(fake_file(layout), "cuda")
        runner = Runner(model, PagedCache(model, 4096, memory=1 << 30))
        for tokens in (512, 1):
            runner.run([Chunk(0, [5] * tokens, 1)], may_replay=True)
    return found


def built(trace, capability):
    own = [each for each in trace.launches if each.kernel.__module__ == expert_kernels.__name__]
    assert own
    return [build(variant) for variant in variants(own, capability).values()]


def test_cuda_experts_are_routed_inside_the_graph(steps):
    for trace, capturable in steps.values():
        assert capturable and not trace.on_cpu
    names = {n: [each.kernel.__name__ for each in steps[n][0].launches] for n in (1, 512)}
    assert names[1].count("expert_product_kernel") == names[512].count("expert_product_kernel") == 2
    assert "group_kernel" in names[512] and "group_kernel" not in names[1]


@pytest.mark.slow
@pytest.mark.parametrize("capability", [89, *(pytest.param(n, marks=SLOW) for n in (80, 90))])
@pytest.mark.parametrize("tokens", [1, pytest.param(512, marks=SLOW)])
def test_triton_expert_kernels_compile_without_spills(steps, tokens, capability):
    for kernel in built(steps[tokens][0], capability):
        assert not kernel.spilled and kernel.shared <= 99 << 10


@SLOW
@pytest.mark.parametrize("type", [*FORMATS, Type.BF16], ids=lambda type: type.name)
def test_triton_experts_of_every_type_compile(type):
    make, gpu = Operands(), torch.device("cuda")
    experts = make.experts((type,) * 3, (2, 256, 256), "clamped_swiglu", terms=True)
    cases = [(make.floats(n, 256), experts, reference.route(make.floats(n, 2), 2)) for n in (1, 9)]
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:
        traced = trace()
        for arguments in cases:
            ops.mix_experts(*moved(arguments, gpu))
    assert len(built(traced, 90)) >= 5
