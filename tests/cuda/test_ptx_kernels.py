"""The doctor's checks, ragged products and the recurrent kernels, on their compiled PTX."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

pytest.importorskip("triton")

import ptx
from ailia_kernels import ops
from ailia_kernels.selfcheck import EXACT, ROUNDED, Operands, compare
from ptx import doctor
from support.low_rank import ragged_case
from support.recurrence import conv_error, delta_error

pytestmark = ptx.needs_compiler
SLOW = pytest.mark.slow
CPU = torch.device("cpu")
PRODUCTS = r"^(\w*project\w*|gate_values|mix_experts):"


@SLOW
@pytest.mark.parametrize(
    ("capability", "pattern"), [(89, ""), (75, PRODUCTS)], ids=["all on 89", "products on 75"]
)
def test_ptx_passes_the_doctor(capability, pattern):
    with ptx.card(capability) as card:
        assert not doctor.failures(pattern)
    assert card.launches


def three_matrices(make, x):
    sizes = (Type.Q5_0, 72), (Type.Q5_0, 24), (Type.Q8_0, 7)
    return "project", (x, [make.matrix(*size, x.shape[1]) for size in sizes], make.norm(x.shape[1]))


def gated(make, x):
    gate, up = (make.matrix(Type.Q4_K, 40, x.shape[1]) for _ in range(2))
    return "gated_project", (x, gate, up, "silu", make.norm(x.shape[1]))


def added(make, x):
    residual, weight = make.floats(len(x), 50), make.matrix(Type.Q6_K, 50, x.shape[1])
    return "project_and_add", (residual, x, weight, make.norm(50), torch.tensor([0.7]))


def plain(make, x):
    return "project", (x, [make.matrix(Type.Q4_0, 21, x.shape[1])])


RAGGED = {three_matrices: 2592, gated: 2816, added: 2816}  # columns that no split divides


@pytest.mark.parametrize(
    ("capability", "case", "columns", "counts"),
    [
        (89, plain, 2592, [2, 3, 4]),
        (75, plain, 2592, [1, 19]),
        *(
            pytest.param(capability, case, columns, counts, marks=SLOW)
            for capability, counts in [(89, [1, 2, 3, 4, 5, 16, 17, 64]), (75, [1, 3, 16, 17])]
            for case, columns in RAGGED.items()
        ),
    ],
)
def test_ptx_products_of_ragged_sizes(capability, case, columns, counts):
    """Rows fill no tile, and so few of them make the products split their columns."""
    make = Operands()
    for tokens in counts:
        with ptx.card(capability) as card:
            error = compare(*case(make, make.floats(tokens, columns)), CPU)
        assert error < (EXACT if tokens <= 4 else ROUNDED), f"{tokens} tokens"
        if capability == 89:
            assert card.ran("atom.global") and card.ran("mma.sync") == (tokens > 1)
        else:
            assert card.launches["expand_kernel" if tokens > 16 else "product_kernel"]


@SLOW
@pytest.mark.parametrize(("runs", "padding"), [([1, 4], 2), ([15, 16, 17, 70], 1)])
def test_ptx_recurrent_kernels(runs, padding):
    with ptx.card() as card:
        assert conv_error(ops.causal_conv, runs, padding, 4, 600) < 1e-5
        assert delta_error(ops.delta_rule, runs, padding, 128, alike=False) < 1e-5
    assert card.launches.total() >= 2


@SLOW
@pytest.mark.parametrize("several", [False, True])
@pytest.mark.parametrize("tokens", [3, 37])
def test_ptx_adapters_of_ragged_sizes(tokens, several):
    with ptx.card() as card:
        case = ragged_case(tokens, 2200, [70, 1, 130, 20], [1, 19, 16], several)
        assert compare("add_low_rank", case, CPU) < 1e-5
    assert card.launches == {"lora_shrink_kernel": 2, "lora_expand_kernel": 2}
