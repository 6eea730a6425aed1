"""Triton, where the user has installed it: on Windows, from the package `triton-windows`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from gguf import GGMLQuantizationType as Type

from ailia_kernels import ops, reference, targets
from ailia_kernels.selfcheck import Operands

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def triton():
    return pytest.importorskip("triton")


@pytest.mark.parametrize("tokens", [1, 64])
def test_a_gpus_product_is_a_kernel_that_compiles(triton, tokens, monkeypatch):
    import torch

    from support.fake_cuda import variants

    launches = []

    def record(kernel, *arguments, grid, warmup, **options):
        launches.append((kernel, arguments, options, grid))

    monkeypatch.setattr(triton.JITFunction, "run", record)
    monkeypatch.setattr(targets, "of", lambda device: targets.Target(89))
    weight = reference.tile(Operands().stored(Type.Q4_K, 256, 512))
    ops._implementation("project", "cuda")(torch.ones(tokens, 512), [weight])
    built = [triton.compile(*variant) for variant in variants(launches, 89).values()]
    assert built and all(each.asm["cubin"].startswith(b"\x7fELF") for each in built)


def test_some_kernels_match_the_reference_under_the_interpreter():
    cases = Path(__file__).parents[1] / "cuda" / "test_triton_kernels.py"
    chosen = "(test_triton_products and Q4_K) or test_triton_norms"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases, "-k", chosen]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout[-4000:] + done.stderr
