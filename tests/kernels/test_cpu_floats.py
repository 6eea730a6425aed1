import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_kernels import LayerCache, Norm, Rotation, Scoring, SlotMapping, ops, reference
from ailia_kernels.cpu import isa, matmul
from ailia_kernels.selfcheck import paged
from support.blocks import error

seeds = st.integers(0, 2**31)
widths = st.sampled_from([16, 48, 100, 256])
CPU = torch.device("cpu")


@pytest.fixture(params=sorted({isa.runnable()[0], "avx2", "portable"} & {*isa.runnable()}))
def instructions(request, monkeypatch):
    monkeypatch.setenv("AILIA_PY_ISA", request.param)


@settings(max_examples=20)
@given(rows=st.integers(1, 9), width=widths, weighted=st.booleans(), seed=seeds)
def test_norms(instructions, rows, width, weighted, seed):
    torch.manual_seed(seed)
    x, residual = torch.randn(2, rows, width) * 30
    norm, scale = Norm(torch.randn(width) if weighted else None, 1e-6), torch.rand(1)
    assert error(ops.rms_norm(x, norm), reference.rms_norm(x, norm)) < 1e-6
    for arguments in [(residual, x), (residual, x, norm, scale)]:
        assert error(ops.add_norm(*arguments), reference.add_norm(*arguments)) < 1e-6


@settings(max_examples=20)
@given(
    rows=st.sampled_from([1, 3]),
    width=widths,
    outputs=st.sampled_from([4, 30, 64]),
    dtype=st.sampled_from([torch.float32, torch.float16, torch.bfloat16]),
    activation=st.sampled_from(["gelu", "silu"]),
    magnitude=st.sampled_from([0.1, 100]),
    seed=seeds,
)
def test_unquantized_products(
    instructions, rows, width, outputs, dtype, activation, magnitude, seed
):
    torch.manual_seed(seed)
    x, values = torch.randn(rows, width) * magnitude, torch.randn(rows, outputs)
    gate, up = torch.randn(2, outputs, width).to(dtype)
    for name, arguments in {
        "gated_project": (x, gate, up, activation),
        "gate_values": (x, gate, values, activation),
        "capped_project": (x, gate, 30.0),
    }.items():
        ours, truth = getattr(ops, name)(*arguments), getattr(reference, name)(*arguments)
        torch.testing.assert_close(ours, truth, rtol=1e-4, atol=1e-5 * max(1, truth.abs().max()))


@pytest.mark.parametrize(("narrow", "bound"), [(False, 1e-6), (True, 2**-8)])
def test_many_rows_times_a_16_bit_matrix(monkeypatch, narrow, bound):
    monkeypatch.setattr(isa, "fast_bfloat16", lambda: narrow)
    torch.manual_seed(0)
    x, weight = torch.randn(20, 96), torch.randn(30, 96).bfloat16()
    assert error(ops.project(x, [weight])[0], x @ weight.float().T) < bound


def test_a_large_16_bit_matrix_is_widened_in_parts_also_in_a_replay(monkeypatch):
    monkeypatch.setattr(isa, "fast_bfloat16", lambda: False)
    monkeypatch.setattr(matmul, "_WIDENED_BYTES", 7 * 96 * 4)
    torch.manual_seed(0)
    x, weight = torch.randn(20, 96), torch.randn(30, 96).half()
    first, replay = ops.capture(lambda: ops.project(x, [weight])[0], x.device)
    assert error(first, x @ weight.float().T) < 1e-6
    x.normal_()
    assert error(replay(), x @ weight.float().T) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_prompts_of_every_length_give_onednn_few_shapes(monkeypatch, dtype):
    monkeypatch.setattr(isa, "fast_bfloat16", lambda: True)
    linear, sizes = torch.nn.functional.linear, []
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, w: sizes.append(len(x)) or linear(x, w)
    )
    lengths, weight = range(9, 501), torch.ones(4, 16).bfloat16()
    for length in lengths:
        [product] = ops.project(torch.ones(length, 16, dtype=dtype), [weight])
        assert product.tolist() == [[16] * 4] * length
    assert len(set(sizes)) <= 24
    assert all(size - n < max(16, n / 8) for n, size in zip(lengths, sizes, strict=True))


def test_a_large_result_is_aligned_and_may_be_edited_in_a_graph():
    x = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0))
    out = ops.rms_norm(x, Norm(None, 1e-6))
    assert out.data_ptr() % 64 == 0
    torch.testing.assert_close(out, reference.rms_norm(x, Norm(None, 1e-6)))
    assert out.mul_(torch.ones(1, requires_grad=True)).requires_grad


@pytest.mark.parametrize(
    ("features", "fast"),
    [
        ("sse4a avx512bf16", True),  # Zen 4
        ("sse4a", False),  # Zen 3
        ("avx512bf16 amx-bf16", True),  # Sapphire Rapids
        ("avx512bf16", False),  # the same, where a virtual machine hides its tiles
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_faster(monkeypatch, features, fast):
    host = dict.fromkeys(features.split(), True)
    monkeypatch.setattr(isa.binding, "get_host_cpu_features", lambda: host)
    assert isa.fast_bfloat16.__wrapped__() is fast


def poisoned_cache(key_heads, size, dtype):
    return LayerCache(*torch.full((2, 3, key_heads, 200, size), torch.nan, dtype=dtype))


@settings(max_examples=15)
@given(
    size=st.sampled_from([24, 64, 96]),
    pairs=st.sampled_from([12, 16, 32]),
    interleaved=st.booleans(),
    normed=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float16]),
    seed=seeds,
)
def test_rotation_and_cache_writes(instructions, size, pairs, interleaved, normed, dtype, seed):
    torch.manual_seed(seed)
    heads = [torch.randn(5, count, size) for count in (6, 2, 2)]
    norms = [Norm(weight, 1e-6) if normed else None for weight in (*torch.randn(2, size), None)]
    angles, positions = torch.randn(5, min(pairs, size // 2)), torch.randperm(200)[:5]
    rotation = Rotation(angles.cos(), angles.sin(), interleaved)
    places = SlotMapping(torch.randint(3, (5,)), positions, positions + 1)
    ours, truth = poisoned_cache(2, size, dtype), poisoned_cache(2, size, dtype)
    queries = ops.rotate_and_store(heads, norms, rotation, ours, places)
    assert error(queries, reference.rotate_and_store(heads, norms, rotation, truth, places)) < 1e-6
    torch.testing.assert_close(ours, truth, equal_nan=True)
    pages = paged(poisoned_cache(2, size, dtype))
    ops.rotate_and_store(heads, norms, rotation, pages, places)
    for slot in range(3):
        rows = reference.gather(pages, slot, slice(0, 200))
        torch.testing.assert_close(rows, [part[slot] for part in truth], equal_nan=True)


@settings(max_examples=20)
@given(
    shape=st.sampled_from([(1, 8, 64), (3, 3, 96), (2, 1, 64)]),
    lengths=st.lists(st.integers(1, 200), min_size=3, max_size=3),
    tokens=st.integers(1, 40),
    window=st.sampled_from([0, 1, 40]),
    cap=st.sampled_from([0, 2.0]),
    has_sinks=st.booleans(),
    seed=seeds,
)
def test_attention_ignores_unwritten_rows(
    instructions, shape, lengths, tokens, window, cap, has_sinks, seed
):
    torch.manual_seed(seed)
    key_heads, group, size = shape
    cache = poisoned_cache(key_heads, size, torch.float16)
    for slot, length in enumerate(lengths):
        for part in cache:
            part[slot, :, :length] = torch.randn(key_heads, length, size)
    slots = torch.randint(3, (tokens,)).sort().values
    positions = (torch.rand(tokens) * torch.tensor(lengths)[slots]).long()
    arguments = (
        torch.randn(tokens, key_heads * group, size),
        cache,
        SlotMapping(slots, positions, positions + 1),
    )
    scoring = Scoring(0.3, window, cap)
    sinks = 4 * torch.randn(key_heads * group) if has_sinks else None
    explicit = reference.cached_attention(*arguments, scoring, lambda weights: weights, sinks)
    assert error(reference.cached_attention(*arguments, scoring, None, sinks), explicit) < 1e-5
    assert error(ops.cached_attention(*arguments, scoring, None, sinks), explicit) < 1e-5
    queries, _, places = arguments
    for attend in (ops.cached_attention, reference.cached_attention):
        assert error(attend(queries, paged(cache), places, scoring, None, sinks), explicit) < 1e-5
    narrow = paged(LayerCache(*(part.bfloat16() for part in cache)))
    assert (
        error(
            ops.cached_attention(queries.bfloat16(), narrow, places, scoring, None, sinks).float(),
            explicit,
        )
        < 0.03
    )


def test_a_replay_reads_new_inputs_without_running_python():
    x, weight, calls = torch.randn(2, 32), torch.randn(32, 32), []

    def step():
        calls.append(1)
        [product] = ops.project(x * 2, [weight], Norm(None, 1e-6))
        return ops.add_norm(x, product.sin().mul_(3))

    _, replay = ops.capture(step, CPU)
    x.normal_()
    replayed = replay()
    assert len(calls) == 1
    assert torch.equal(replayed, step())


def test_a_step_that_reads_values_is_run_again_instead():
    x = torch.ones(16)
    _, replay = ops.capture(lambda: x * x[0].item(), CPU)
    x.fill_(3)
    assert replay().tolist() == [9] * 16


@pytest.mark.slow
def test_a_damaged_or_unwritable_kernel_cache_changes_nothing(tmp_path):
    program = (
        "import torch; from ailia_kernels import ops\n"
        "print(ops.add_norm(torch.ones(1, 16), torch.ones(1, 16)).sum().item())"
    )

    def output(folder):
        environment = {**os.environ, "AILIA_PY_CACHE": str(folder)}
        return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)

    assert output(tmp_path) == "32.0\n"
    stored = list(tmp_path.glob("kernels/*"))
    for path in stored:
        path.write_bytes(path.read_bytes()[:-100])
    assert output(tmp_path) == output(stored[0] / "not a folder") == "32.0\n"


def test_a_tensor_on_another_device_is_refused():
    with pytest.raises(ValueError, match="on meta"):
        ops.rms_norm(torch.ones(1, 16), Norm(torch.ones(16, device="meta"), 1e-6))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")
def test_a_forked_child_computes_on_threads_of_its_own():
    program = (
        "import os, signal, torch; from ailia_kernels import ops\n"
        "torch.set_num_threads(2); x = torch.ones(512, 512); ops.add_norm(x, x)\n"
        "child = os.fork(); signal.alarm(300)\n"
        "print(ops.add_norm(x, x).sum().item(), flush=True)\n"
        "os.wait() if child else os._exit(0)"  # as multiprocessing ends its workers
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.count("524288.0") == 2
