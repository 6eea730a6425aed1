"""Choosing a device, graph capture, `doctor` and the benchmark."""

import contextlib
import gc

import gpu
import gpu_kernels
import pytest
import seeded_models
import torch
from torch.utils._pytree import tree_leaves

from ailia_kernels import ops, reference, selfcheck
from ailia_py.cli import execute
from ailia_py.models.placement import build_on

TINY = seeded_models.SHAPES["tiny"]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_cuda_too_full_to_start_means_the_cpu_and_other_errors_pass():
    def build_after(problem):
        def build(device):
            if device.type == "cuda":
                raise RuntimeError(f"CUDA error: {problem}")
            return device.type

        return build_on(build, torch.device("cuda"), False, "tiny.gguf")

    with pytest.warns(RuntimeWarning, match="runs on the CPU"):
        assert build_after("out of memory") == "cpu"
    with pytest.raises(RuntimeError, match="illegal"):
        build_after("an illegal memory access was encountered")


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


@pytest.mark.parametrize("operation", ["causal_conv", "delta_rule"])
@pytest.mark.parametrize("faulty", [False, True])
def test_doctor_finds_a_cuda_or_cpu_kernel_that_keeps_no_state(monkeypatch, operation, faulty):
    def kernel(*arguments):
        if faulty:  # its result is still right
            arguments = selfcheck.moved(arguments, cpu)
        return getattr(reference, operation)(*arguments)

    cpu = torch.device("cpu")
    for others in ("_products", "_rows", "_heads"):
        monkeypatch.setattr(selfcheck, others, lambda *_: ())
    monkeypatch.setattr(ops, operation, kernel)
    checks = [check for check in selfcheck.checks(cpu) if check.operation == operation]
    assert [check.error(cpu) > check.tolerance for check in checks] == [faulty] * 2


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=needs_gpu)]
)
def test_doctor_and_the_cuda_benchmark_pass(device, capsys):
    assert execute(["doctor", "--device", device]) == 0
    assert gpu.main(["--device", device, "--shapes", "tiny"]) == 0
    output = capsys.readouterr().out
    assert "first token after 3 s of audio" in output and "32 at once, 32 requests" in output
