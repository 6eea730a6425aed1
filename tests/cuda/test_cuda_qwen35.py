"""Four blocks of Qwen 3.5 4B on fake CUDA tensors, and the recurrent kernels compiled."""

from types import SimpleNamespace

import pytest
import torch

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

import seeded_models

from ailia_kernels import ops
from ailia_kernels.cuda import graph, recurrence
from ailia_py.engine import Sampler, Sampling
from ailia_py.engine.cache import PagedCache, budget
from ailia_py.engine.runner import Chunk, Runner
from ailia_py.engine.speculation import Drafter
from ailia_py.models import read_model
from ailia_py.models.qwen35_assistant import Qwen35Assistant
from support.fake_cuda import build, fake_file, fake_gpu, variants

SLOW = pytest.mark.slow

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


@pytest.fixture(scope="module")
def traces():
    """Of the captured steps: a prompt's, a draft's, and one that verifies."""
    found = []
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch) as trace:

        def capture(function, device, beside):
            graph._capturable.set(True)
            with trace() as traced:
                result = function()
            assert graph._capturable.get()
            found.append(traced)
            return result, lambda: result

        patch.setattr(ops, "capture", capture)
        patch.setattr(budget, "_free_memory", lambda device: 1 << 40)
        file = fake_file(seeded_models.qwen35_layout(depth=4, vocabulary=512))
        assistant = Qwen35Assistant(file, model := read_model(file, "cuda"))
        cache = PagedCache(model, 4096, 1, 1 << 30, assistant.layer_states(), drafts=2)
        runner = Runner(model, cache, assistant)
        _, hidden = runner.run([Chunk(0, [5] * 100, 1)], may_replay=True)
        sampler = Sampler(Sampling())
        sampler.distribution, sampler.draw = lambda _: None, lambda _: 5
        reply = SimpleNamespace(hidden=hidden[0], sequence=[5] * 101, room=9, sampler=sampler)
        reply.is_plain = False
        Drafter(assistant, 2).draft(runner, reply, 0, 9, may_replay=True)
        runner.run([Chunk(0, [5] * 3, 3, drafts=2)], may_replay=True)
    return found


def test_cuda_steps_are_captured_and_stay_on_the_device(traces):
    assert len(traces) == 3 and all(trace.launches and not trace.on_cpu for trace in traces)


@pytest.mark.parametrize("capability", [90, *(pytest.param(n, marks=SLOW) for n in (80, 89))])
@pytest.mark.parametrize(
    ("kernel", "most_spilled"),
    [("conv", 0), ("delta_decode", 0), pytest.param("delta_prefill", 256, marks=SLOW)],
)
def test_triton_recurrent_kernels_compile(traces, kernel, most_spilled, capability):
    wanted = getattr(recurrence, f"{kernel}_kernel")
    launch = next(each for each in traces[0].launches if each.kernel is wanted)
    [built] = map(build, variants([launch], capability).values())
    assert built.shared <= 48 << 10 and built.spilled <= most_spilled
