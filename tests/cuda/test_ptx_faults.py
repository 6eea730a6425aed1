"""Faults that are planted in our compiled kernels, and in captured steps, fail the executor."""

import re

import pytest
import torch
from gguf import GGMLQuantizationType as Type

pytest.importorskip("triton")

import ptx
from ailia_kernels import Scoring, ops
from ailia_kernels.selfcheck import EXACT, HALF, ROUNDED, Operands, compare, last_places

pytestmark = ptx.needs_compiler
CPU = torch.device("cpu")


def product():
    make = Operands()
    return compare("project", (make.floats(1, 512), [make.matrix(Type.Q4_K, 32, 512)]), CPU) / EXACT


def matmul():
    make = Operands()
    arguments = make.floats(70, 1024), [make.matrix(Type.Q4_K, 32, 1024)]
    return compare("project", arguments, CPU) / ROUNDED


def attention():
    make, lengths = Operands(), [700]
    arguments = make.floats(1, 8, 256), make.cache(lengths, 1, 256), last_places(lengths, [1])
    return compare("cached_attention", (*arguments, Scoring(1 / 16)), CPU, in_pages=True) / HALF


def planted(pattern, replacement):
    return ptx.card(edit=lambda code: re.sub(pattern, replacement, code))


def shifted(opcode, distance):
    """Moves the address of each such instruction."""
    pattern = rf"({opcode}[^;\[]*\[ ?%\w+) ?\+? ?(\d*) ?\]"
    return pattern, lambda found: f"{found[1]}+{int(found[2] or 0) + distance}]"


FAULTS = {
    "a load past its tensor": (product, *shifted(r"ld\.global", 16), "out of bounds"),
    "a store before its tensor": (product, *shifted(r"st\.global", -16), "out of bounds"),
    "a misaligned load": (product, *shifted(r"ld\.global\S*\.v4", 4), "misaligned"),
    "a copy past its tensor": (matmul, r"(cp\.async\.c.*\+ )0 ", r"\g<1>16 ", "out of bounds"),
    "a load past its page": (attention, *shifted(r"ld\.global\S*\.v4", 512), "out of bounds"),
    "a store past shared memory": (attention, *shifted(r"st\.shared", 1 << 17), "shared byte"),
    "a misaligned matrix": (attention, *shifted("ldmatrix", 8), "misaligned"),
    "no barriers": (attention, r"bar\.sync\s+0;", "", "race: shared"),
    "no barrier behind a wait": (
        matmul,
        r"(cp\.async\.wait_group\s+\d+;\s+)bar\.sync\s+0;",
        r"\1",
        "read after another thread wrote it",
    ),
    "no wait": (matmul, r"cp\.async\.wait_group\s+\d+;", "", "before its cp.async was waited"),
    "a wait for too few": (matmul, r"(wait_group\s+)\d+", r"\g<1>99", "before its cp.async"),
    "a sum that does not wait for its splits": (
        matmul,
        r"acq_rel",
        "relaxed",
        "nothing to order them",
    ),
    "a count that does not release": (attention, "acq_rel", "acquire", "nothing to order them"),
    "a count that does not acquire": (attention, "acq_rel", "release", "nothing to order them"),
}


@pytest.mark.parametrize("check", [product, matmul, attention])
def test_ptx_of_the_intact_kernels_passes(check):
    with ptx.card():
        assert check() < 1


@pytest.mark.parametrize("name", FAULTS)
def test_ptx_with_a_planted_fault_fails(name):
    check, pattern, replacement, message = FAULTS[name]
    with planted(pattern, replacement), pytest.raises(ptx.Fault, match=message):
        check()


@pytest.mark.parametrize(
    ("check", "pattern", "replacement"),
    [
        (product, r"add(\.rn)?\.f32", "sub.f32"),
        (attention, r"\.x4\.trans", ".x4"),
        (attention, r"f16\.f16\.f32", "bf16.bf16.f32"),
    ],
)
def test_ptx_with_wrong_arithmetic_misses_the_tolerance(check, pattern, replacement):
    with planted(pattern, replacement):
        assert check() > 1


def two_warps(body):
    """`%own` and `%other` are a thread's word of shared memory, and one of the other warp's."""
    source = f"""
        .extern .shared .align 16 .b8 words[];
        .visible .entry kernel() .reqntid 64 {{
            .reg .b32 %own, %other, %value;
            shl.b32 %own, %tid.x, 2;
            xor.b32 %other, %own, 128;
            {body};
            ret;
        }}"""
    ptx.Program(source, shared_bytes=256).run([1], [], [])


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("st.shared.b32 [%own], 1", "ld.shared.b32 %value, [0]", "read after another thread wrote"),
        ("ld.shared.b32 %value, [128]", "st.shared.b32 [%own], 1", "after another thread read"),
        ("st.shared.b32 [%own], 1", "st.shared.b32 [%other], 2", "different values"),
    ],
)
def test_ptx_races_of_each_kind_need_a_barrier(first, second, message):
    two_warps(f"{first}; bar.sync 0; {second}")
    with pytest.raises(ptx.Fault, match=message):
        two_warps(f"{first}; {second}")


def test_ptx_faults_name_the_line_of_python():
    with planted(*shifted(r"st\.global", 1 << 20)), pytest.raises(ptx.Fault) as caught:
        product()
    assert re.search(r"block \d+, warp \d+, lane \d+ of \w+ \(\w+\.py:\d+\): ", str(caught.value))


@pytest.fixture
def card():
    with ptx.card() as card:
        yield card


def test_ptx_graphs_replay_work_and_not_python(card):
    x, total, numbers = torch.ones(3), torch.zeros(3), [2]
    result, replay = ops.capture(lambda: total.add_(x * numbers[0])[1:].double(), CPU)
    assert result.tolist() == [4, 4]  # a first run and a replay; the capture added nothing
    numbers[0] = 100
    x.fill_(3)
    assert replay() is result and result.tolist() == [10, 10]


def test_ptx_graphs_refuse_a_read_on_the_host(card):
    x = torch.ones(3)
    with pytest.raises(ptx.Fault, match="on the host"):
        ops.capture(lambda: x * x.sum().item(), CPU)


def test_ptx_graphs_do_not_keep_their_inputs_alive(card):
    inputs = [torch.ones(3)]
    _, replay = ops.capture(lambda: inputs[0] + 1, CPU)
    inputs[0] = torch.ones(3)
    with pytest.raises(ptx.Fault, match="freed"):
        replay()


def test_ptx_graphs_spoil_the_results_in_their_pool(card):
    x = torch.ones(3)
    _, first = ops.capture(lambda: x + 1, CPU)
    result, second = ops.capture(lambda: x + 2, CPU, [first])
    first()
    assert result.isnan().all() and second().tolist() == [3, 3, 3]
