"""The rows of the 8-bit cache, and the CPU's kernels on them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_kernels import LayerCache, Norm, Rotation, Scoring, SlotMapping, ops, reference
from ailia_kernels.cpu import isa
from ailia_kernels.q8_rows import hadamard, pack, unpack
from ailia_kernels.selfcheck import last_places, paged
from support.blocks import error

BEST = isa.runnable()[0]
SHAPES = [(1, 8, 64), (3, 3, 96), (2, 1, 32), (1, 5, 512), (2, 2, 40)]  # key heads, group, size
CASES = [
    pytest.param(name, shape, marks=() if (name, shape) == (BEST, SHAPES[0]) else pytest.mark.slow)
    for name in isa.runnable()
    for shape in SHAPES
]


def poisoned(key_heads, size):
    """Unwritten rows have a scale of NaN."""
    return LayerCache(*torch.full((2, 3, key_heads, 200, size + 4), 255, dtype=torch.uint8))


def test_the_rotation_is_sylvesters_matrix():
    signs = [[(-1.0) ** (i & j).bit_count() for j in range(32)] for i in range(32)]
    torch.testing.assert_close(
        hadamard(torch.eye(96)), torch.block_diag(*[torch.tensor(signs)] * 3) / 32**0.5
    )


@given(
    size=st.sampled_from([7, 64, 80, 256]),
    magnitude=st.sampled_from([1e-12, 1, 1e12]),
    outlier=st.sampled_from([0, 300]),
    seed=st.integers(0, 2**31),
)
def test_a_row_survives_at_any_magnitude(size, magnitude, outlier, seed):
    x = torch.randn(2, 9, size, generator=torch.Generator().manual_seed(seed))
    x[..., 3] += outlier
    rows = pack(x * magnitude)
    assert (rows.dtype, rows.shape) == (torch.uint8, (2, 9, size + 4))
    assert error(unpack(rows) / magnitude, x) < 0.01


def test_an_outlier_does_not_swamp_the_other_channels():
    x = torch.randn(50, 256, generator=torch.Generator().manual_seed(0))
    x[:, 0] = 300  # unturned, a step would be 2.4, and the others' error 0.7
    assert error(unpack(pack(x))[:, 1:], x[:, 1:]) < 0.06


@pytest.mark.parametrize(("name", "shape"), CASES)
@settings(max_examples=12)
@given(
    lengths=st.lists(st.integers(1, 200), min_size=3, max_size=3),
    tokens=st.integers(1, 40),
    window=st.sampled_from([0, 1, 41]),
    has_extras=st.booleans(),
    seed=st.integers(0, 2**31),
)
def test_writing_and_attending(monkeypatch, name, shape, lengths, tokens, window, has_extras, seed):
    monkeypatch.setenv("AILIA_PY_ISA", name)
    torch.manual_seed(seed)
    key_heads, group, size = shape
    rows = last_places(lengths, lengths)
    heads = [torch.randn(sum(lengths), n, size) for n in (key_heads * group, key_heads, key_heads)]
    heads[2] *= torch.randn(sum(lengths), key_heads, 1).exp()
    angles, norms = torch.randn(sum(lengths), size // 2), [None, Norm(None, 1e-6), None]
    operands = heads, norms, Rotation(angles.cos(), angles.sin())
    ours, truth = paged(poisoned(key_heads, size)), poisoned(key_heads, size)
    queries = ops.rotate_and_store(*operands, ours, rows)
    assert error(queries, reference.rotate_and_store(*operands, truth, rows)) < 1e-6
    for slot, length in enumerate(lengths):
        found, wanted = (reference.gather(each, slot, slice(0, 200)) for each in (ours, truth))
        for part, true_part in zip(found, wanted, strict=True):
            assert part[:, length:].isnan().all()
            assert error(part[:, :length], true_part[:, :length]) < 3e-3  # a rare tie

    chosen = torch.randint(sum(lengths), (tokens,)).sort().values
    places = SlotMapping(*(column[chosen] for column in rows))
    scoring = Scoring(2 * size**-0.5, window, 2.0 if has_extras else 0)
    sinks = 4 * torch.randn(key_heads * group) if has_extras else None
    arguments = queries[chosen], ours, places, scoring, None, sinks
    together = ops.cached_attention(*arguments)
    assert error(together, reference.cached_attention(*arguments)) < 3e-4
    if (
        tokens <= 16 and size % 32 == 0
    ):  # in the kernels, a draft's rows are those of decoding, to the bit
        last = SlotMapping(*(column[-1:] for column in places))
        alone = ops.cached_attention(queries[chosen[-1:]], ours, last, *arguments[3:])
        assert torch.equal(alone, together[-1:])


@pytest.mark.parametrize("part", [0, 1, 2])
@pytest.mark.parametrize("value", [0.0, torch.nan, torch.inf])
def test_zeros_stay_numbers_and_faults_do_not(part, value):
    torch.manual_seed(0)
    heads, places = [torch.randn(3, n, 64) for n in (8, 1, 1)], last_places([3], [3])
    heads[part][2, :, : 1 if value else None] = value
    operands = heads, [None] * 3, Rotation(torch.ones(3, 32), torch.zeros(3, 32))
    for module in (ops, reference):
        mixed = module.rotary_attention(*operands, paged(poisoned(1, 64)), places, Scoring(0.1))
        assert mixed[2].isfinite().all() if value == 0 else mixed[2].isnan().all()


@pytest.mark.parametrize("size", [64, pytest.param(1024, marks=pytest.mark.slow)])
def test_the_largest_codes_overflow_no_sum(size):
    flat = hadamard(torch.ones(size))  # every code is the largest
    keys = torch.stack([flat] * 127 + [-flat])[None, None]
    cache = paged(LayerCache(pack(keys), pack(keys)))
    mixed = ops.cached_attention(flat.repeat(1, 8, 1), cache, last_places([128], [1]), Scoring(1.0))
    assert error(mixed, flat.expand(1, 8, size)) < 1e-5
