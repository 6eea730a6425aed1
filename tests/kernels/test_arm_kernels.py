"""Arm's kernels, from any machine: compiled for it, run with stand-ins, and run under qemu."""

from contextlib import nullcontext
from dataclasses import replace

import arm_qemu
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from ailia_kernels import FORMATS, ops, reference
from ailia_kernels.cpu import compiler, isa, launch, matmul, neon, packed, prefill
from ailia_kernels.cpu.compiler import Specialization, machine_code
from ailia_kernels.cpu.language import I32, Builder, Value
from ailia_kernels.selfcheck import Operands
from support.blocks import eight_bit, error, gguf_values, random_packed

LINUX, MACOS = "aarch64-linux-gnu", "arm64-apple-darwin23"
# The fixed bits of an instruction, and their values.
SDOT_BY_ELEMENT, SMMLA = (0xFFC0F400, 0x4F80E000), (0xFFE0FC00, 0x4E80A400)
LDADDAL, YIELD = (0xFFE0FC00, 0xF8E00000), (0xFFFFFFFF, 0xD503203F)


def count(code, instruction):
    words = memoryview(code[: len(code) // 4 * 4]).cast("I")
    return sum(word & instruction[0] == instruction[1] for word in words)


@pytest.mark.parametrize(
    ("triple", "name", "kernel", "rows", "expected"),
    [
        # 16 outputs by 32 columns are 32 of `sdot` for a row, and as many of `smmla` for two.
        (LINUX, "arm-sdot", packed.matmul, 1, {SDOT_BY_ELEMENT: 32, SMMLA: 0}),
        (MACOS, "arm-i8mm", prefill.matmul, 2, {SDOT_BY_ELEMENT: 0, SMMLA: 32}),
    ],
)
def test_q8_0_takes_the_fewest_instructions(triple, name, kernel, rows, expected):
    types = (torch.uint8, torch.uint8, torch.float32, int, int, int)
    constants = (("type", Type.Q8_0), ("panel_rows", rows))
    code = machine_code(Specialization(kernel.source, types, constants, name), triple)
    assert code.startswith(b"\x7fELF" if triple == LINUX else b"\xcf\xfa\xed\xfe\x0c\0\0\x01")
    assert {instruction: count(code, instruction) for instruction in expected} == expected


@pytest.mark.parametrize("triple", [LINUX, MACOS])
def test_the_workers_yield_and_add_atomically(triple):
    worker = Specialization(launch._work, (), (("data_argument", 0),), "arm-sdot")
    code = machine_code(worker, triple)
    assert count(code, YIELD) and count(code, LDADDAL)


def test_the_tasks_share_the_tiles_evenly():
    @launch.Kernel
    def bounds(k, out, tiles):
        out[2 * k.task], out[2 * k.task + 1] = neon.share(k, tiles)

    for tiles, tasks in [(1, 1), (3, 2), (36, 8), (96, 64), (16384, 288), (7, 7)]:
        out = torch.empty(tasks, 2, dtype=torch.int64)
        launch.run(bounds(tasks, out, tiles))
        firsts, lasts = out.T.tolist()
        assert [*firsts, tiles] == [0, *lasts]
        assert set(out.diff().flatten().tolist()) <= {tiles // tasks, -(-tiles // tasks)}


def check_products(type, width, batches):
    """The products are right, and a row's is the same to the bit in each of `batches`.

    A batch is a context manager in which to multiply, and a number of rows.
    """
    stored = random_packed(type, 40, width)
    weight, weights, alike = reference.tile(stored), gguf_values(stored).double(), []
    for context, rows in batches:
        x = Operands().floats(16, width)[:rows]
        x[-1] = x[0]  # so that both places in a pair are compared
        with context:
            [product] = ops.project(x, [weight])
        bound = 1e-5 * (x.abs().double() @ weights.abs().T)
        assert ((product - eight_bit(x).double() @ weights.T).abs() <= bound).all()
        alike += [product[0], product[-1]]
    assert all(torch.equal(row, alike[0]) for row in alike)


# With stand-ins: each Arm instruction is written out from its definition, and runs here.


def multiply_and_add(total, a, b, a_words, b_words):
    """Each lane gains the dot products of the words that `a_words` and `b_words` list for it."""
    a, b = (each.convert("sext", I32) for each in (a, b))
    for i, j in zip(a_words, b_words, strict=True):
        for byte in range(4):
            total += a.pick([4 * n + byte for n in i]) * b.pick([4 * n + byte for n in j])
    return total


def look_up(kept, table, indices):
    shuffled = table.k.call("llvm.x86.ssse3.pshuf.b.128", table.ir.type, table, indices)
    return (indices.convert("zext", I32) > 15).where(kept, shuffled)


STAND_INS = {
    "sdot": lambda *operands: multiply_and_add(*operands, [range(4)], [range(4)]),
    "smmla": lambda *operands: multiply_and_add(
        *operands, [(0, 0, 2, 2), (1, 1, 3, 3)], [(0, 2, 0, 2), (1, 3, 1, 3)]
    ),
    "tbx1": look_up,
}


class StandIn(isa.InstructionSet):
    is_neon = has_i8mm = True


@pytest.mark.skipif("avx2" not in isa.runnable(), reason="the stand-ins need AVX2")
@pytest.mark.parametrize(("type", "rows"), [(Type.Q4_0, 6), (Type.Q4_K, 8)], ids=["Q4_0", "Q4_K"])
def test_products_with_stand_ins(monkeypatch, type, rows):
    def call(k, name, result, *operands, call=Builder.call):
        if name.startswith("llvm.aarch64.neon."):
            return STAND_INS[name.split(".")[3]](*operands)
        return call(k, name, result, *operands)

    stand_in = StandIn(
        **vars(replace(isa.INSTRUCTION_SETS["avx2"], name="stand-in", row_dots=None))
    )
    monkeypatch.setitem(isa.INSTRUCTION_SETS, stand_in.name, stand_in)
    monkeypatch.setattr(isa, "selected", lambda: stand_in)
    monkeypatch.setattr(compiler, "_cached_machine_code", machine_code)
    monkeypatch.setattr(Builder, "call", call)
    monkeypatch.setattr(Value, "pinned", lambda value: value)
    check_products(type, 2304, [(nullcontext(), 1), (nullcontext(), rows)])


# Under qemu.


@pytest.fixture(scope="module")
def qemu():
    if arm_qemu.MISSING:
        pytest.skip(f"needs {' and '.join(arm_qemu.MISSING)}")
    with arm_qemu.emulator() as emulator:
        yield emulator


@pytest.mark.slow
@pytest.mark.parametrize("type", FORMATS, ids=lambda type: type.name)
def test_products_under_qemu(qemu, type):
    batches = [("arm-sdot", 1), ("arm-sdot", 3), ("arm-sdot", 12), ("arm-i8mm", 6)]
    check_products(type, 2816, [(qemu.using(name), rows) for name, rows in batches])  # 2 stretches


@pytest.mark.slow
@pytest.mark.parametrize(
    "type", [Type.Q8_0, Type.Q6_K, Type.Q5_K, Type.IQ4_XS], ids=lambda t: t.name
)
def test_the_largest_sums_stay_exact_under_qemu(qemu, type):
    stored = random_packed(type, 256, FORMATS[type].block_size)
    for offset, size in stored.format.fields():
        if size == 4:
            stored.data[:, offset : offset + 4] = torch.arange(256)[:, None]
    x = torch.tensor([1, -1, 0, torch.nan]).repeat(2)[:, None].expand(-1, stored.shape[1])
    weights = gguf_values(stored).double()
    sizes = weights.abs().sum(1)
    with qemu.using("arm-i8mm"):
        [whole] = ops.project(x, [reference.tile(stored)])
        singly = torch.cat([ops.project(row, [reference.tile(stored)])[0] for row in x.split(1)])
    torch.testing.assert_close(whole, singly, rtol=0, atol=0, equal_nan=True)
    errors = whole[:3] - x[:3].double() @ weights.T
    assert (errors.abs() <= 1e-5 * sizes.clamp(min=sizes.median())).all()
    assert whole[3].isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tokens"), [("arm-sdot", 5), ("arm-sdot", 27), ("arm-i8mm", 1), ("arm-i8mm", 27)]
)
def test_experts_under_qemu(qemu, name, tokens):
    make = Operands()
    experts = make.experts((Type.Q4_K, Type.Q4_K, Type.Q4_0), (3, 32, 256))
    x, routing = make.floats(tokens, 256), reference.route(make.floats(tokens, 3), 2)
    with qemu.using(name):
        ours = ops.mix_experts(x, experts, routing)
    assert error(ours, reference.mix_experts(x, experts, routing, matmul.project)) < 2e-3
