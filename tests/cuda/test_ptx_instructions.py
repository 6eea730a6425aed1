"""The executor's instructions, against PyTorch and against the PTX ISA's rules on Python's ints."""

import itertools
import math
import random

import pytest
import torch

pytest.importorskip("triton")

import triton
import triton.language as tl

import ptx

pytestmark = ptx.needs_compiler

EDGES = [0, 1, 7, 8, 31, 32, 33, 0x80, 0x7FFF, 0x8000, 2**31 - 1, 2**31, 2**32 - 1]
FLOATS = [0.0, -0.0, 0.5, 1.5, -2.5, 3e9, -3e9, 1e-40, 65519.9, 65520, math.inf, math.nan]


def execute(body, *columns):
    """Thread i runs `body` with the 32 bits of each column's row i in %a, %b and %c. Gives %d."""
    count = len(columns[0])
    table = torch.zeros(-(-count // 32) * 32, 4, dtype=torch.int32)
    for index, column in enumerate(columns):
        table[:count, index] = column.view(torch.int32)
    source = f"""
        .visible .entry kernel(.param .u64 table) .reqntid 32 {{
            .reg .pred %p, %q; .reg .b16 %h, %k; .reg .b32 %a, %b, %c, %d; .reg .b64 %at, %w;
            ld.param.u64 %at, [table];
            mad.lo.s32 %a, %ctaid.x, 32, %tid.x;
            mad.wide.s32 %at, %a, 16, %at;
            ld.global.v4.b32 {{%a, %b, %c, %d}}, [%at];
            {body};
            st.global.b32 [%at+12], %d;
            ret;
        }}"""
    extent = table.data_ptr(), table.data_ptr() + table.nbytes
    ptx.Program(source).run([len(table) // 32], extent[:1], [extent])
    return table[:count, 3].clone()


@pytest.fixture(scope="module", autouse=True)
def _compiled_together():
    """One run of the C compiler in place of one for each test."""
    execute("; ".join([*INTEGERS, *REALS]), torch.zeros(1))


def signed(x, bits=32):
    return (x + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def bytes_of(x, is_signed=False):
    return [signed(byte, 8) if is_signed else byte for byte in x.to_bytes(4, "little")]


def permuted(a, b, c):
    picks = [(c >> 4 * i & 8, (bytes_of(a) + bytes_of(b))[c >> 4 * i & 7]) for i in range(4)]
    return int.from_bytes([255 * (x >= 128) if by_sign else x for by_sign, x in picks], "little")


def field(a, start, length, is_signed):
    start, length = start & 255, length & 255
    sign = is_signed and length > 0 and a >> min(start + length - 1, 31) & 1
    bits = (a >> start + i & 1 if i < length and start + i < 32 else sign for i in range(32))
    return sum(bit << i for i, bit in enumerate(bits))


def inserted(a, b, c):
    bits = (a >> i - (c & 255) if 0 <= i - (c & 255) < 9 else b >> i for i in range(32))
    return sum((bit & 1) << i for i, bit in enumerate(bits))


def dot(left, right):
    return sum(x * y for x, y in zip(left, right, strict=True))


INTEGERS = {
    "mad.lo.s32 %d, %a, %b, %c": lambda a, b, c: a * b + c,
    "mul.hi.s32 %d, %a, %b": lambda a, b, c: signed(a) * signed(b) >> 32,
    "mul.hi.u32 %d, %a, %b": lambda a, b, c: a * b >> 32,
    "mul.wide.s32 %w, %a, -3; mov.b64 {_, %d}, %w": lambda a, b, c: signed(a) * -3 >> 32,
    "mov.b64 %w, {%a, %b}; mul.hi.u64 %w, %w, -5; cvt.u32.u64 %d, %w": lambda a, b, c: (
        (b << 32 | a) * (2**64 - 5) >> 64
    ),
    "or.b32 %b, %b, 1; div.s32 %d, %a, %b": lambda a, b, c: int(signed(a) / signed(b | 1)),
    "or.b32 %b, %b, 1; rem.u32 %d, %a, %b": lambda a, b, c: a % (b | 1),
    "min.s32 %d, %a, %b": lambda a, b, c: min(signed(a), signed(b)),
    "max.u32 %d, %a, %b": lambda a, b, c: max(a, b),
    "shl.b32 %d, %a, %b": lambda a, b, c: a << min(b, 32),
    "shr.u32 %d, %a, %b": lambda a, b, c: a >> b,
    "shr.s32 %d, %a, %b": lambda a, b, c: signed(a) >> b,
    "cvt.u16.u32 %h, %a; shr.s16 %h, %h, %b; cvt.s32.s16 %d, %h": lambda a, b, c: (
        signed(a, 16) >> b
    ),
    "shf.l.wrap.b32 %d, %a, %b, %c": lambda a, b, c: b << c % 32 | a >> 32 - c % 32,
    "shf.r.clamp.b32 %d, %a, %b, %c": lambda a, b, c: b << 32 - min(c, 32) | a >> min(c, 32),
    "bfe.u32 %d, %a, %b, %c": lambda a, b, c: field(a, b, c, False),
    "bfe.s32 %d, %a, %b, %c": lambda a, b, c: field(a, b, c, True),
    "bfi.b32 %d, %a, %b, %c, 9": inserted,
    "prmt.b32 %d, %a, %b, %c": permuted,
    "lop3.b32 %d, %a, %b, %c, 0xea": lambda a, b, c: a & b | c,
    "popc.b32 %d, %a": lambda a, b, c: a.bit_count(),
    "clz.b32 %d, %a": lambda a, b, c: 32 - a.bit_length(),
    "brev.b32 %d, %a": lambda a, b, c: int(f"{a:032b}"[::-1], 2),
    "dp4a.u32.s32 %d, %a, %b, %c": lambda a, b, c: dot(bytes_of(a), bytes_of(b, True)) + c,
    "dp2a.hi.s32.u32 %d, %a, %b, %c": lambda a, b, c: (
        dot([signed(a, 16), signed(a >> 16, 16)], bytes_of(b)[2:]) + c
    ),
    "cvt.s32.s8 %d, %a": lambda a, b, c: signed(a, 8),
    "cvt.sat.u8.s32 %d, %a": lambda a, b, c: min(max(signed(a), 0), 255),
    "ld.global.s8 %d, [%at+1]": lambda a, b, c: signed(a >> 8, 8),
    "atom.global.cas.b32 %d, [%at], %b, %c; ld.global.b32 %d, [%at]": lambda a, b, c: (
        c if a == b else a
    ),
    "setp.lt.s32 %p, %a, %b; setp.lo.or.u32 %q, %b, %c, %p; @!%q mov.b32 %d, 5": lambda a, b, c: (
        0 if signed(a) < signed(b) or b < c else 5
    ),
    "{ .reg .b32 %a; mov.b32 %a, 3; add.s32 %d, %a, %b; } add.s32 %d, %d, %a": lambda a, b, c: (
        3 + b + a
    ),
}


@pytest.mark.parametrize("body", INTEGERS)
def test_ptx_integers(body):
    draw = random.Random(0).getrandbits
    rows = [*itertools.product(EDGES, repeat=3), *((draw(32), draw(32), draw(32)) for _ in EDGES)]
    found = execute(body, *torch.tensor(rows).int().T.contiguous())
    assert found.tolist() == [signed(INTEGERS[body](*row)) for row in rows]


def flushed(x):
    return torch.where(x.abs() < 2**-126, 0, x)


TRUTH = "selp.f32 %d, 1.0, 0f00000000, %p"
REALS = {
    "mul.rn.f32 %c, %a, %b; neg.f32 %c, %c; fma.rn.f32 %d, %a, %b, %c": lambda a, b, c: (
        a.double() * b - a * b
    ),
    "mul.ftz.f32 %d, %a, %b": lambda a, b, c: flushed(flushed(a) * flushed(b)),
    "div.full.f32 %d, %a, %b": lambda a, b, c: a / b,
    "max.f32 %d, %a, %b": lambda a, b, c: a.fmax(b),
    "min.NaN.f32 %d, %a, %b": lambda a, b, c: a.minimum(b),
    "copysign.f32 %d, %a, %b": lambda a, b, c: b.copysign(a),
    f"setp.ne.f32 %p, %a, %b; {TRUTH}": lambda a, b, c: (a < b) | (a > b),
    f"setp.geu.f32 %p, %a, %b; {TRUTH}": lambda a, b, c: ~(a < b),
    "cvt.rni.f32.f32 %d, %a": lambda a, b, c: a.round(),
    "cvt.rzi.s32.f32 %d, %a; cvt.rn.f32.s32 %d, %d": lambda a, b, c: (
        a.nan_to_num().trunc().clamp(-(2**31), 2**31)
    ),
    "cvt.rn.f16.f32 %h, %a; cvt.f32.f16 %d, %h": lambda a, b, c: a.half(),
    "cvt.rn.bf16x2.f32 %d, %a, %b; mov.b32 {%h, %k}, %d; cvt.f32.bf16 %d, %k": lambda a, b, c: (
        a.bfloat16()
    ),
    "cvt.rn.f16x2.f32 %a, %a, %b; cvt.rn.f16x2.f32 %b, %c, %a; sub.f16x2 %d, %a, %b;"
    "mov.b32 {%h, %k}, %d; cvt.f32.f16 %d, %k": lambda a, b, c: a.half() - c.half(),
}


@pytest.mark.parametrize("body", REALS)
def test_ptx_floats(body):
    generator = torch.Generator().manual_seed(0)
    sizes = 2.0 ** torch.randint(-30, 20, (3, 2000), generator=generator)
    edges = torch.tensor([*itertools.product(FLOATS, repeat=3)]).T
    columns = torch.cat([edges, torch.randn(3, 2000, generator=generator) * sizes], 1)
    found, wanted = execute(body, *columns).view(torch.float32), REALS[body](*columns).float()
    torch.testing.assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_ptx_rounds_at_and_between_all_narrow_floats(name, dtype):
    every = torch.arange(2**16).short().view(dtype).float()
    values = torch.cat([every, every[1:] / 2 + every[:-1] / 2])
    found = execute(f"cvt.rn.{name}.f32 %h, %a; cvt.f32.{name} %d, %h", values)
    wanted = values.to(dtype).float()
    torch.testing.assert_close(found.view(torch.float32), wanted, rtol=0, atol=0, equal_nan=True)


ODD = "and.b32 %b, %a, 1; setp.ne.b32 %p, %b, 0"
BY_LANE = {
    "shfl.sync.bfly.b32 %d, %a, 5, 31, -1": lambda lane: lane ^ 5,
    "shfl.sync.up.b32 %d, %a, 2, 0, -1": lambda lane: lane - 2 * (lane >= 2),
    "shfl.sync.down.b32 %d|%p, %a, 3, 0x181f, -1; @!%p mov.b32 %d, -1": lambda lane: (
        lane + 3 if lane % 8 < 5 else -1
    ),
    "shfl.sync.idx.b32 %d, %a, 6, 0x1c1f, -1": lambda lane: lane // 4 * 4 + 2,
    "redux.sync.add.s32 %d, %a, -1": lambda lane: 496,
    f"{ODD}; vote.sync.ballot.b32 %d, %p, -1": lambda lane: signed(0xAAAAAAAA),
    "atom.global.add.u32 %d, [%at], 2; ld.global.b32 %b, [%at]; add.s32 %d, %d, %b": lambda lane: (
        2 * lane + 2
    ),
    # Each lane leaves the loop at its own time.
    "again: add.s32 %d, %d, %a; sub.s32 %a, %a, 1; setp.gt.s32 %p, %a, 0; @%p bra again;"
    "shfl.sync.bfly.b32 %d, %d, 1, 31, -1": lambda lane: sum(range((lane ^ 1) + 1)),
    # The odd lanes' path lies behind the place where all meet.
    f"{ODD}; @%p bra odd; meet: shfl.sync.bfly.b32 %d, %a, 1, 31, -1; bra end;"
    "odd: neg.s32 %a, %a; bra meet; end:": lambda lane: lane - 1 if lane % 2 else -lane - 1,
}


@pytest.mark.parametrize("body", BY_LANE)
def test_ptx_lanes_part_and_meet(body):
    assert execute(body, torch.arange(32).int()).tolist() == list(map(BY_LANE[body], range(32)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (f"{ODD}; @%p bra odd; bar.sync 0; ret; odd: bar.sync 0", "wait at different instructions"),
        (f"{ODD}; @%p ret; shfl.sync.bfly.b32 %d, %a, 1, 31, -1", "a lane stays out"),
        ("again: bra again", "does not end"),
    ],
)
def test_ptx_that_would_hang_a_card_is_a_fault(body, message):
    with pytest.raises(ptx.Fault, match=message):
        execute(body, torch.arange(32).int())


@pytest.mark.parametrize(
    "body",
    [
        "wgmma.fence.sync.aligned",
        "add.rz.f32 %d, %a, %b",
        "add.sat.s32 %d, %a, %b",
        "prmt.b32.f4e %d, %a, %b, %c",
        "ld.local.b32 %d, [%at]",
        "mov.u32 %d, %clock",
        "setp.eq.s32 %p|%q, %a, %b",
        "bar.sync 1, 32",
        "bra end; sad.s32 %d, %a, %b, %c; end:",
    ],
)
def test_ptx_that_is_unknown_is_an_error(body):
    with pytest.raises(ptx.UnknownInstruction):
        execute(body, torch.arange(32).int())


@triton.jit
def dot_kernel(out, left, right):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 32)[None, :]
    a, b = tl.load(left + 32 * rows + columns), tl.load(right + 32 * rows + columns)
    tl.store(out + 32 * rows + columns, tl.dot(a, b))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.int8])
def test_ptx_tensor_cores_multiply_as_pytorch_does(dtype):
    """Triton lays out the fragments, so this checks our reading of mma and ldmatrix against its."""
    generator, seen = torch.Generator().manual_seed(0), []
    left, right = torch.randint(-128, 128, (2, 32, 32), generator=generator)
    out = torch.empty(32, 32, dtype=torch.int32)
    out = out.float() if dtype.is_floating_point else out
    with ptx.card(edit=lambda code: seen.append(code) or code):
        dot_kernel[1,](out, left.to(dtype), right.to(dtype))
    assert "mma.sync" in seen[0] and torch.equal(out.long(), left @ right)
