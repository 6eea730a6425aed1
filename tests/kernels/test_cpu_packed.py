import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_kernels import FORMATS, ops, reference
from ailia_kernels.cpu import isa, packed, prefill
from ailia_kernels.cpu.compiler import Specialization, machine_code
from support.blocks import eight_bit, error, gguf_values, random_packed

each_type = pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
seeds = st.integers(0, 2**31)

# Minimums, groups of 16, eight-bit codes with a codebook, and a grid.
REPRESENTATIVE = {Type.Q4_K, Type.Q6_K, Type.IQ4_XS, Type.IQ3_S}


def in_tiers(names, few=False):
    """Compiling takes the time, so only this processor's best set gets every type in CI."""

    def marks(name, type):
        if name == isa.runnable()[0]:
            return () if not few or type in REPRESENTATIVE else pytest.mark.slow
        return () if type in ({Type.Q6_K} if few else REPRESENTATIVE) else pytest.mark.slow

    return [
        pytest.param(name, type, marks=marks(name, type), id=f"{name}-{type.name}")
        for name in names
        for type in FORMATS
    ]


each_kernel = pytest.mark.parametrize(("instructions", "type"), in_tiers(isa.runnable()))


@each_type
@settings(max_examples=4)
@given(rows=st.integers(1, 40), blocks=st.integers(1, 3), seed=seeds)
def test_both_layouts_dequantize_as_the_gguf_package_does(type, rows, blocks, seed):
    stored = random_packed(type, rows, blocks * FORMATS[type].block_size, seed)
    tiled = ops.tile(stored)
    ids = torch.randint(rows, (7,), generator=torch.Generator().manual_seed(seed))
    assert torch.equal(tiled.data, reference.tile(stored).data)
    assert torch.equal(reference.file_rows(tiled, torch.arange(rows)), stored.data)
    for table in (stored, tiled):
        assert torch.equal(reference.lookup(table, ids), gguf_values(stored)[ids])
        assert torch.equal(ops.lookup(table, ids), gguf_values(stored)[ids])


@each_type
@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")  # MXFP4's largest scales
def test_every_scale_and_grid_entry_dequantizes_exactly(type):
    stored, ids = random_packed(type, 1024, FORMATS[type].block_size), torch.arange(1024)
    if type in (Type.MXFP4, Type.NVFP4):  # with subnormals, and the code for NaN
        stored.data[:, 0] = ids % 256
    for lookup in (reference.lookup, ops.lookup):
        assert torch.equal(lookup(stored, ids), gguf_values(stored))


@each_kernel
@settings(max_examples=6)
@given(
    rows=st.integers(1, 70), blocks=st.integers(1, 4), tokens=st.sampled_from([1, 31]), seed=seeds
)
def test_products_match_the_gguf_package(
    monkeypatch, instructions, type, rows, blocks, tokens, seed
):
    monkeypatch.setenv("AILIA_PY_ISA", instructions)
    stored = random_packed(type, rows, blocks * FORMATS[type].block_size, seed)
    x = torch.randn(tokens, stored.shape[1], generator=torch.Generator().manual_seed(seed))
    [product] = ops.project(x, [ops.tile(stored)])
    weights = gguf_values(stored).double()
    bound = 1e-5 * (x.abs().double() @ weights.abs().T)
    assert ((product - eight_bit(x).double() @ weights.T).abs() <= bound).all()


@each_kernel
def test_the_largest_codes_do_not_overflow(monkeypatch, instructions, type):
    monkeypatch.setenv("AILIA_PY_ISA", instructions)
    stored = random_packed(type, 256, FORMATS[type].block_size)
    for offset, size in stored.format.fields():
        if size == 4 and not (type == Type.IQ1_M and offset >= 48):  # those hold its float16
            stored.data[:, offset : offset + 4] = torch.arange(256)[:, None]
    signs, weights = (-1.0) ** torch.arange(31)[:, None], gguf_values(stored).double()
    x = signs.expand(-1, stored.shape[1])
    sizes = weights.abs().sum(1)
    bound = 1e-5 * sizes.clamp(min=sizes.median())
    for tokens in (1, 4, 31):
        [product] = ops.project(x[:tokens], [ops.tile(stored)])
        assert ((product - signs[:tokens] * weights.sum(1)).abs() <= bound).all()


@pytest.mark.parametrize("types", [[Type.Q4_K], [Type.IQ4_XS, Type.Q8_0]])
def test_a_row_gives_the_same_result_in_any_batch(types):
    weights, x = [ops.tile(random_packed(type, 48, 512)) for type in types], torch.randn(19, 512)
    whole = torch.cat(ops.project(x, weights), 1)
    for count in (1, 2, 3, 9):
        assert error(torch.cat(ops.project(x[:count], weights), 1), whole[:count]) < 1e-6


@pytest.mark.parametrize(("instructions", "type"), in_tiers(isa.runnable(), few=True))
@settings(max_examples=3)
@given(rows=st.integers(1, 40), width=st.sampled_from([2816, 256, 4608]), seed=seeds)
def test_unpacking_once_changes_no_bit(monkeypatch, instructions, type, rows, width, seed):
    monkeypatch.setenv("AILIA_PY_ISA", instructions)
    weight = ops.tile(random_packed(type, rows, width, seed))
    x = torch.randn(71, width, generator=torch.Generator().manual_seed(seed))
    assert prefill.pays(weight.format, len(x) // isa.selected().rows)
    one_by_one = torch.cat([ops.project(row, [weight])[0] for row in x.split(1)])
    assert torch.equal(ops.project(x, [weight])[0], one_by_one)


def test_zeros_give_zeros_and_nan_is_not_hidden():
    weight, x = ops.tile(random_packed(Type.Q4_0, 16, 64)), torch.zeros(2, 64)
    x[1, 5] = torch.nan
    [product] = ops.project(x, [weight])
    assert (product[0] == 0).all()
    assert product[1].isnan().all()


def test_wrong_widths_and_ids_are_refused():
    weight = ops.tile(random_packed(Type.Q8_0, 16, 64))
    with pytest.raises(ValueError, match="rows of 32"):
        ops.project(torch.ones(1, 32), [weight])
    with pytest.raises(IndexError, match="0 to 15"):
        ops.lookup(weight, torch.tensor([16]))


ARM, X86 = "aarch64-linux-gnu", "x86_64-linux-gnu"
TRIPLES = {"portable": ARM, "avx-vnni": X86, "avx512": X86}


@pytest.mark.parametrize(("instructions", "type"), in_tiers(TRIPLES, few=True))
@pytest.mark.parametrize("kernel", [packed.matmul, prefill.matmul], ids=["packed", "prefill"])
def test_products_compile_for_other_processors(instructions, type, kernel):
    triple = TRIPLES[instructions]
    types = (torch.uint8, torch.uint8, torch.float32, int, int, int)
    constants = (("type", type), ("panel_rows", 1))
    code = machine_code(Specialization(kernel.source, types, constants, instructions), triple)
    assert code[:4] == b"\x7fELF"
    assert code[18] == (183 if "aarch64" in triple else 62)


@each_type
def test_gradients_pass_through_a_packed_matrix(type):
    stored = random_packed(type, 40, 256)
    x, upstream = torch.randn(2, 4, 256, requires_grad=True), torch.randn(2, 4, 40)
    ops.linear(x, ops.tile(stored)).backward(upstream)
    assert error(x.grad, upstream @ gguf_values(stored)) < 1e-5


def test_the_default_device_does_not_matter():
    weight = random_packed(next(iter(FORMATS)), 32, 256)
    x, ids = torch.randn(3, 256), torch.tensor([31, 0])

    def results():
        tiled = ops.tile(weight)
        return ops.project(x, [tiled])[0], ops.lookup(tiled, ids)

    with torch.device("meta"):
        elsewhere = results()
    torch.testing.assert_close(elsewhere, results(), rtol=0, atol=0)
