"""The ways into a pool of threads, and the workers that run there."""

import ctypes
import ctypes.util
import os
import subprocess
import sys
import threading

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from ailia_kernels import ops
from ailia_kernels.cpu import isa, launch, openmp
from ailia_kernels.cpu.compiler import Specialization, machine_code
from support.blocks import random_packed


def llvm_runtime():
    """What PyTorch brings on macOS. On Windows it brings Intel's, which has the same functions."""
    name = sys.platform == "linux" and ctypes.util.find_library("omp")
    return ctypes.CDLL(name) if name else pytest.skip("LLVM's OpenMP runtime is not installed")


POOLS = {
    "pytorch": openmp.pool,
    "python": lambda: openmp.PYTHON_POOL,
    "llvm as on macOS": lambda: openmp.gnu_pool(llvm_runtime()),
    "llvm as on Windows": lambda: openmp.kmp_pool(llvm_runtime()),
}


@pytest.fixture(params=POOLS)
def pool(request):
    return POOLS[request.param]()


def test_pytorch_s_threads_are_found():
    assert openmp.pool().name == ("__kmpc_fork_call" if os.name == "nt" else "GOMP_parallel")


def test_each_thread_gets_the_data(pool):
    seen, all_here = {}, threading.Barrier(3)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (pool.data_argument + 1))
    def work(*arguments):
        seen[threading.get_native_id()] = arguments[-1]
        all_here.wait(30)

    pool.run(ctypes.cast(work, ctypes.c_void_p).value, 0x7123_4567_89AB, 3)
    assert list(seen.values()) == [0x7123_4567_89AB] * 3


def test_any_number_of_threads_gives_the_same_result(monkeypatch, pool):
    weight, x = ops.tile(random_packed(Type.Q4_K, 1000, 1024)), torch.randn(31, 1024)
    [expected] = ops.project(x, [weight])
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(openmp, "pool", lambda: pool)
    assert torch.equal(ops.project(x, [weight])[0], expected)


@launch.Kernel
def _add_neighbour(k, source, target):
    target[k.task] = source[k.task] + source[(k.task + 1) % k.tasks]


def test_a_launch_waits_for_the_one_before_it(monkeypatch, pool):
    rows = torch.zeros(50, 7, dtype=torch.int64)
    rows[0] = torch.arange(7)
    expected = rows.clone()
    for i in range(49):
        expected[i + 1] = expected[i] + expected[i].roll(-1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    monkeypatch.setattr(openmp, "pool", lambda: pool)
    program = launch.Program([_add_neighbour(7, rows[i], rows[i + 1]) for i in range(49)])
    for _ in range(10):
        rows[1:] = 0
        program()
        assert torch.equal(rows, expected)


def test_arm_s_workers_yield_while_they_wait():
    assert "neon" in isa.INSTRUCTION_SETS["arm-sdot"].features
    worker = Specialization(launch._work, (), (("data_argument", 0),), "arm-sdot")
    assert (0xD503203F).to_bytes(4, "little") in machine_code(worker, "aarch64-linux-gnu")


@pytest.mark.skipif(sys.platform != "linux" or os.uname().machine != "x86_64", reason="x86 Linux")
@pytest.mark.parametrize(
    ("given", "spins"),
    [({}, "10000"), ({"GOMP_SPINCOUNT": "7"}, "7"), ({"OMP_WAIT_POLICY": "ACTIVE"}, "None")],
)
def test_openmp_s_spinning_is_shortened_unless_the_user_chose(given, spins):
    environment = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
    command = [sys.executable, "-c", "import os, ailia_py; print(os.getenv('GOMP_SPINCOUNT'))"]
    assert subprocess.check_output(command, env=environment | given, text=True).strip() == spins
