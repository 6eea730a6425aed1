"""Choosing a device, graph capture, `doctor` and the benchmark."""

import contextlib
import gc
import weakref

import gpu
import gpu_kernels
import pytest
import seeded_models
import torch
from torch.utils._pytree import tree_leaves

from ailia_kernels import ops, selfcheck
from ailia_py import load_model, load_projector, models
from ailia_py.cli import execute
from ailia_py.compat.status import Status, status_of
from ailia_py.models.weights import Weights

TINY = seeded_models.SHAPES["tiny"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def small_gpu(monkeypatch):
    """One that takes a single matrix. Gives weak references to what it took."""
    held, linear = [], Weights.linear

    def tight_linear(self, *arguments):
        if self.device.type == "cuda" and held:
            raise torch.OutOfMemoryError("CUDA out of memory")
        module = linear(on_cpu(self), *arguments)
        if self.device.type == "cuda":
            held.append(weakref.ref(module))
        return module

    def on_cpu(weights):
        return type(weights)(weights.file, weights.mode, torch.device("cpu"), weights.prefix)

    for name in ("tensor", "embedding", "mapped_table"):
        method = getattr(Weights, name)
        monkeypatch.setattr(Weights, name, lambda w, *a, m=method, **k: m(on_cpu(w), *a, **k))
    monkeypatch.setattr(Weights, "linear", tight_linear)
    monkeypatch.setattr(models, "pick_device", lambda device: torch.device(device or "cuda"))
    return held


@pytest.fixture
def model_path(tmp_path):
    return seeded_models.write(tmp_path / "tiny.gguf", seeded_models.model_layout(TINY))


def test_cuda_too_small_and_not_chosen_means_the_cpu(small_gpu, model_path):
    with pytest.warns(RuntimeWarning, match="tiny.gguf does not fit .* runs on the CPU"):
        model = load_model(model_path)
    assert model(torch.tensor([[300]])).isfinite().all()
    assert [taken() for taken in small_gpu] == [None]


def test_cuda_too_full_to_start_means_the_cpu_and_other_errors_pass():
    def build_after(problem):
        def build(device):
            if device.type == "cuda":
                raise RuntimeError(f"CUDA error: {problem}")
            return device.type

        return models.build_on(build, torch.device("cuda"), False, "tiny.gguf")

    with pytest.warns(RuntimeWarning, match="runs on the CPU"):
        assert build_after("out of memory") == "cpu"
    with pytest.raises(RuntimeError, match="illegal"):
        build_after("an illegal memory access was encountered")


def test_cuda_too_small_and_chosen_is_an_error_that_holds_no_memory(small_gpu, model_path):
    with pytest.raises(torch.OutOfMemoryError, match=r"tiny\.gguf does not fit") as caught:
        load_model(model_path, "cuda")
    assert status_of(caught.value) == Status.MEMORY_INSUFFICIENT
    assert [taken() for taken in small_gpu] == [None]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_cuda_too_small_for_a_tower(small_gpu, tmp_path, monkeypatch, device):
    path = seeded_models.write(tmp_path / "mmproj.gguf", seeded_models.projector_layout(TINY))
    projector = load_projector(path, device).cpu()
    monkeypatch.setattr(type(projector), "device", torch.device("cuda"))
    if device is None:
        with pytest.warns(RuntimeWarning, match="audio encoder .* runs on the CPU"):
            assert projector.audio(torch.zeros(1600)).shape == (3, TINY.width)
    else:
        with pytest.raises(torch.OutOfMemoryError, match="audio encoder"):
            projector.audio(torch.zeros(1600))
    assert [taken() for taken in small_gpu] == [None]


@pytest.mark.parametrize("reads_on_host", [False, True])
def test_cuda_capture_runs_once_first_and_spares_steps_that_read_values(monkeypatch, reads_on_host):
    graph = pytest.importorskip("ailia_kernels.cuda.graph")
    events = []

    class Graph:
        def replay(self):
            events.append("replay")

    @contextlib.contextmanager
    def capturing(*arguments, **options):
        events.append("capture with the collector on" if gc.isenabled() else "capture")
        yield

    def step():
        events.append("run")
        if reads_on_host:
            graph.forbid_capture()
        return torch.zeros(1), None

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capturing)
    monkeypatch.setattr(torch.cuda, "Stream", object)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    result, replay = graph.capture(step)
    assert gc.isenabled() and (replay() is result) != reads_on_host
    assert events == (["run"] * 2 if reads_on_host else ["run", "capture", "run", *["replay"] * 2])


def test_cuda_tuning_keeps_the_cheapest_settings(monkeypatch):
    pytest.importorskip("triton")
    import gpu_tune

    from ailia_kernels import cuda
    from support.interpreter import use_backend

    def launch(kernel, grid, output, *arguments, num_warps, **options):
        launched.append(num_warps)
        output.fill_(1)

    def seconds(step, device):
        step()
        return 1 / launched[-1]

    def step_of(case):
        return lambda: tree_leaves(getattr(ops, case.operation)(*case.arguments))[0]

    launched, known = [], {}
    for module in (cuda.products, cuda.attention, cuda.rows):
        monkeypatch.setattr(module, "launch", launch)
    use_backend(monkeypatch, cuda)
    monkeypatch.setattr(gpu_kernels, "seconds", seconds)
    for tokens in (1, 70):
        cases = *gpu_kernels.products(TINY, tokens), *gpu_kernels.attention(TINY, tokens, 80)
        for case in cases:
            gpu_tune.tune(step_of(case), tokens, torch.device("cpu"), known)
    for_other_cards = {"exact_matmul", "small_decode_attention", "small_prefill_attention"}
    assert {key[0] for key in known} == cuda.launch.table().keys() - for_other_cards
    assert known["packed_matvec", 1, 512, 256]["num_warps"] == 16
    assert known["packed_matmul", 70, 256, 256]["num_warps"] == 8
    assert known["decode_attention", 1, 64]["num_warps"] == 8


@pytest.mark.parametrize("faulty", [False, True])
def test_doctor_finds_a_faulty_cuda_or_cpu_kernel(monkeypatch, capsys, faulty):
    checks, add_norm = selfcheck.checks, ops.add_norm

    def only_norms(device):
        return (check for check in checks(device) if "norm" in check.operation)

    monkeypatch.setattr(selfcheck, "_products", lambda *_: ())
    monkeypatch.setattr(selfcheck, "_heads", lambda *_: ())
    monkeypatch.setattr(selfcheck, "checks", only_norms)
    monkeypatch.setattr(ops, "add_norm", lambda *a: add_norm(*a) * (1.01 if faulty else 1))
    assert execute(["doctor", "--device", "cpu"]) == faulty
    output = capsys.readouterr().out
    assert torch.__version__.partition("+")[0] in output
    assert f"cpu: {3 if faulty else 6} of 6 checks passed" in output


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_gpu)]
)
def test_doctor_and_the_cuda_benchmark_pass(device, capsys):
    assert execute(["doctor", "--device", device]) == 0
    assert gpu.main(["--device", device, "--shapes", "tiny"]) == 0
    assert "first token after 3 s of audio" in capsys.readouterr().out
