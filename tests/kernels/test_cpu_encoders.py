import re
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from llvmlite import binding

from ailia_kernels import ops, reference
from ailia_kernels.cpu import int16, isa
from ailia_kernels.cpu.compiler import Specialization, machine_code
from support.blocks import error

seeds = st.integers(0, 2**31)
CPU = torch.device("cpu")


@pytest.fixture(params=["best", pytest.param("wide panels", marks=pytest.mark.slow)])
def instructions(request, monkeypatch):
    """The portable kernels, with panels of AVX-512's size, stand in for a processor with VNNI."""
    if request.param != "best":
        wide = replace(isa.INSTRUCTION_SETS["portable"], name="portable-wide-panels")
        monkeypatch.setitem(isa.INSTRUCTION_SETS, wide.name, wide)
        monkeypatch.setattr(isa, "selected", lambda: wide)
        monkeypatch.setattr(int16, "panel_rows", lambda _: 12)


@given(
    rows=st.sampled_from([1, 11, 12, 13, 300]),
    width=st.sampled_from([16, 48, 100, 1040]),
    outputs=st.sampled_from([16, 30, 144]),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    biased=st.booleans(),
    seed=seeds,
)
@example(rows=300, width=1040, outputs=144, dtype=torch.float16, biased=True, seed=0)
def test_each_product_is_within_the_rounding_of_its_two_rows(
    instructions, rows, width, outputs, dtype, biased, seed
):
    torch.manual_seed(seed)
    x = torch.randn(rows, width) ** 3 * 10 ** (4 * torch.randn(rows, 1).clamp(-2, 2))
    weight = (torch.randn(outputs, width) * 10 ** torch.randn(outputs, 1).clamp(-2, 2)).to(dtype)
    bias = torch.randn(outputs) if biased else None
    truth = reference.encoder_linear(x.double(), weight, bias)
    lengths = x.norm(dim=1)[:, None] * weight.float().norm(dim=1)
    missed = (ops.encoder_linear(x, weight, bias) - truth).abs()
    assert (missed <= 7e-5 * lengths + 1e-6 * truth.abs()).all()  # over five deviations


def test_no_sum_overflows(instructions):
    """Parallel rows give the largest product, whether their length is spread or in one place."""
    x = torch.cat([torch.ones(1, 16384), torch.eye(6, 16384), torch.zeros(1, 16384)])
    x = torch.cat([x, -x])
    torch.testing.assert_close(ops.encoder_linear(x, x.half()), x @ x.T, rtol=4e-3, atol=0)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, 1e30])
def test_what_cannot_be_rounded_spoils_its_own_results(fault):
    x, weight = torch.ones(13, 32), torch.ones(16, 32).bfloat16()
    x[3, 20] = weight[5, 7] = fault
    spoiled = (torch.arange(13) == 3)[:, None] | (torch.arange(16) == 5)
    assert torch.equal(~ops.encoder_linear(x, weight).isfinite(), spoiled)
    for operand in range(3):
        heads = torch.ones(3, 1, 300, 2, 16)
        heads[operand, 0, 299, 1, 2] = fault
        finite = ops.encoder_attention(*heads, 0.25).isfinite()
        assert finite[0, :, 0].all() and not finite[0, 299, 1, 2]


def test_operands_that_do_not_match_are_refused():
    x, weight = torch.ones(12, 32), torch.ones(16, 32).half()
    for wrong in [(x, weight[:, :16]), (x, weight, torch.ones(32))]:
        with pytest.raises(RuntimeError):
            ops.encoder_linear(*wrong)


@given(
    batch=st.integers(1, 2),
    length=st.sampled_from([1, 15, 47, 49, 256, 257, 530]),
    heads=st.integers(1, 3),
    size=st.sampled_from([12, 16, 72]),
    sharpness=st.sampled_from([0, 1, 8]),
    seed=seeds,
)
@example(batch=2, length=530, heads=3, size=72, sharpness=8, seed=0)
def test_attention(instructions, batch, length, heads, size, sharpness, seed):
    torch.manual_seed(seed)
    operands = *torch.randn(batch, length, 3, heads, size).unbind(2), sharpness * size**-0.5
    assert error(ops.encoder_attention(*operands), reference.encoder_attention(*operands)) < 1e-3


@pytest.mark.parametrize("sink", [0, 2047])
def test_a_key_that_takes_most_attention_leaves_the_others_theirs(sink):
    """The others have 2% together, and each less than half a step of the sink's weight."""
    queries, keys, values = torch.zeros(3, 1, 2048, 1, 16)
    queries[..., 0], keys[0, sink, 0, 0] = 1, 11.5
    values[:], values[0, sink] = 1, 0
    operands = queries, keys, values, 1.0
    lost = reference.encoder_attention(*operands) - ops.encoder_attention(*operands)
    assert lost.abs().max() < 255 / 2**16  # at most, the rest of the sink's own block


@pytest.mark.parametrize("width", [48, 50])
def test_gelu(width):
    x = torch.linspace(-12, 12, 5 * width).view(5, width)
    torch.testing.assert_close(ops.activate(x.clone(), "gelu"), reference.activate(x, "gelu"))


@pytest.mark.parametrize("name", ["avx-vnni", "avx512-vnni"])
def test_vnni_takes_one_instruction_for_a_product_and_spills_nothing(monkeypatch, name):
    monkeypatch.setattr(binding.TargetMachine, "emit_object", binding.TargetMachine.emit_assembly)
    types = (torch.int16, torch.float32) * 2 + (torch.float32,) * 2 + (int,) * 4
    text = machine_code(Specialization(int16.multiply.source, types, (), name), "x86_64-linux-gnu")
    assert (text.count("vpdpwssd"), text.count("vpmaddwd")) == (12, 0)
    assert not re.search(r"[yz]mm\d+, -?\d*\(%rsp", text)


@pytest.mark.parametrize("bfloat16", [False, True])
def test_integers_are_chosen_only_where_they_are_faster(monkeypatch, bfloat16):
    monkeypatch.setattr(isa, "fast_bfloat16", lambda: bfloat16)
    chosen = set()
    for name, each in isa.INSTRUCTION_SETS.items():
        monkeypatch.setattr(isa, "selected", lambda each=each: each)
        chosen |= {name} if ops.fast_int16(CPU) else set()
    assert chosen == (set() if bfloat16 else {"avx2", "avx-vnni", "avx512-vnni"})
    assert not ops.fast_int16(torch.device("meta"))
