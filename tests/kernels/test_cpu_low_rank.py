"""The CPU's LoRA kernels against the reference."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_kernels import LowRankTable, ops
from ailia_kernels.cpu import isa, low_rank
from ailia_kernels.cpu.compiler import Specialization, machine_code
from ailia_kernels.selfcheck import compare
from support.low_rank import ragged_case

CPU = torch.device("cpu")


@pytest.mark.slow
@settings(max_examples=25)
@given(
    tokens=st.integers(1, 50),
    columns=st.sampled_from([16, 80, 4096, 20]),
    outputs=st.lists(st.sampled_from([16, 48, 2048, 7]), min_size=1, max_size=3),
    ranks=st.lists(st.sampled_from([3, 16, 19, 48]), min_size=1, max_size=3),
    several=st.booleans(),
    normed=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_shapes(**case):
    assert compare("add_low_rank", ragged_case(**case), CPU) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("rank", range(1, 16))
def test_each_rank_that_fills_no_vector(rank):
    assert compare("add_low_rank", ragged_case(3, 32, [32], [rank], False), CPU) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("name", isa.INSTRUCTION_SETS)
def test_every_instruction_set_runs_or_at_least_compiles(name, monkeypatch):
    if name in isa.runnable():
        monkeypatch.setenv("AILIA_PY_ISA", name)
        assert compare("add_low_rank", ragged_case(7, 32, [32], [19], False), CPU) < 1e-5
        return
    triple = "aarch64-linux-gnu" if name.startswith("arm") else "x86_64-linux-gnu"
    pointers = *[torch.float32] * 3, torch.int64, torch.int64
    for kernel, types, constants in (
        (low_rank.shrink, (*pointers, torch.float32, *[int] * 4), ()),
        (low_rank.expand, (*pointers, *[int] * 5), (("rest", 3),)),
    ):
        assert machine_code(Specialization(kernel.source, types, constants, name), triple)


def test_a_row_has_the_same_bits_in_any_batch():
    [product], x, [table], numbers, norm = ragged_case(40, 256, [64], [3, 16], several=True)
    [mixed] = ops.add_low_rank([product.clone()], x, [table], numbers, norm)
    for row, number in enumerate(numbers):
        alone = product[row : row + 1]
        if member := table.members[number]:
            ops.add_low_rank([alone], x[row : row + 1], [member], None, norm)
        assert torch.equal(alone[0], mixed[row])


def test_operands_that_do_not_fit_are_refused():
    [product], x, [table], numbers, _ = ragged_case(4, 32, [16], [3], several=True)
    with pytest.raises(ValueError, match="a number for each row"):
        ops.add_low_rank([product], x, [table], numbers[:3])
    with pytest.raises(IndexError, match="adapter numbers"):
        ops.add_low_rank([product], x, [table], numbers + 3)
    with pytest.raises(ValueError, match="do not fit"):
        ops.add_low_rank([product], x[:, :16], [table.widest])
    with pytest.raises(ValueError, match="padded"):
        LowRankTable([None, table.widest._replace(a=table.widest.a[:3])])
