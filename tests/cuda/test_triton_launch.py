"""Launches on a card with less shared memory than their settings ask for."""

import pytest
import torch

pytest.importorskip("triton")
if torch.version.cuda is None:
    pytest.skip("fake CUDA tensors need a PyTorch built for CUDA", allow_module_level=True)

from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from ailia_kernels import ops
from ailia_kernels.targets import Target
from support.fake_cuda import build, fake_gpu, variants

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


def gated_product(needs, tried):
    """F32 beside F16 on sm_89, which refuses a launch as Triton does. Notes each one's stages."""
    most = Target(89).shared_memory
    with pytest.MonkeyPatch.context() as patch, fake_gpu(patch, 89) as trace:
        launches = trace().launches

        def run(kernel, *arguments, note=JITFunction.run, **options):
            note(kernel, *arguments, **options)
            if kernel.__name__ == "product_kernel":
                tried.append(options["num_stages"])
                if (shared := needs(launches[-1])) > most:
                    raise OutOfResources(shared, most, "shared memory")

        patch.setattr(JITFunction, "run", run)
        x, gate = (torch.empty(rows, 2048, device="cuda") for rows in (32, 8192))
        ops.gated_project(x, gate, gate.half(), "silu")


def test_triton_launch_gives_up_stages_until_it_fits():
    gated_product(lambda launch: launch.options["num_stages"] * 90_000, tried := [])
    assert tried == [3, 2, 1]


def test_triton_launch_fails_if_one_stage_is_too_much():
    with pytest.raises(OutOfResources):
        gated_product(lambda launch: 1 << 20, tried := [])
    assert tried == [3, 2, 1]


@pytest.mark.slow
def test_triton_launch_of_wide_weights_fits_sm_89_as_compiled():
    gated_product(lambda launch: build(*variants([launch], 89).values()).shared, tried := [])
    assert tried == [3, 2]
