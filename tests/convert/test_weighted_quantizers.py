"""The search and the error feedback. The gguf package decodes what they pack."""

import ctypes
from functools import cache

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_kernels.formats.quantize import quantize
from ailia_kernels.formats.quantize_feedback import ErrorFeedback
from ailia_kernels.formats.quantize_search import SCHEMES

each_type = pytest.mark.parametrize("type", SCHEMES, ids=lambda type: type.name)
ONES = torch.ones(512)


def noise(seed, rows=16, columns=512):
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(seed))


def decoded(packed, type):
    return torch.from_numpy(gguf.dequantize(packed.numpy(), type))


def weighted_error(packed, type, values, importance):
    return ((decoded(packed, type) - values).square() * importance).sum()


@cache
def correlated(columns):
    """Second moments with a few strong directions, and columns of unlike sizes."""
    mixing = noise(1, 24, columns) * (0.5 * noise(2, 1, columns)).exp()
    moments = mixing.T @ mixing
    return moments + 0.1 * moments.diagonal().diag()


@each_type
@settings(max_examples=4)
@given(seed=st.integers(0, 2**32), exponent=st.floats(-1.5, 4), shift=st.floats(-1, 1))
def test_error_is_below_that_of_even_steps_at_any_magnitude(type, seed, exponent, shift):
    values, scheme = (noise(seed) + shift) * 10**exponent, SCHEMES[type]
    peaks = values.view(-1, scheme.group_size).abs().amax(1)
    step = 2 * peaks.square().mean().sqrt() / (len(scheme.levels) - 1)
    error = decoded(quantize(values, type, ONES), type) - values
    assert error.square().mean().sqrt() < step / 12**0.5


@each_type
def test_zeros_constants_and_extremes(type):
    values = torch.tensor([0, 0.3, -0.3, 65504, -65504, 1e-40, 0])[:, None].repeat(1, 256)
    values[-1, ::2], values[-1, 1::2] = 65504, -65504
    uneven = torch.cat([torch.zeros(64), (8 * noise(0, 1, 192)[0]).exp()])
    for importance in (ONES[:256], uneven):
        restored = decoded(quantize(values, type, importance), type)
        assert not restored[0].any() and restored.isfinite().all()
        torch.testing.assert_close(restored[:-1], values[:-1], rtol=0.01, atol=1e-6)


@each_type
def test_important_columns_get_less_error(type):
    values, importance = noise(0), (2 * noise(1, 1)[0]).exp()
    weighted, even = (
        weighted_error(quantize(values, type, each), type, values, importance)
        for each in (importance, ONES)
    )
    assert weighted < 0.75 * even


@each_type
def test_feedback_lowers_the_error_of_the_output(type):
    columns = 512 if SCHEMES[type].block_size == 256 else 288
    values, moments = noise(0, columns=columns), correlated(columns)
    fed = ErrorFeedback(moments).quantize(values, type)
    errors = [decoded(p, type) - values for p in (fed, quantize(values, type, moments.diagonal()))]
    with_feedback, without = ((error @ moments * error).sum() for error in errors)
    assert with_feedback < 0.35 * without


@pytest.mark.parametrize("type", [Type.Q3_K, Type.Q4_K, Type.Q4_0], ids=lambda type: type.name)
def test_feedback_without_correlations_is_the_weighted_search(type):
    values, importance = noise(0), noise(1, 1)[0].exp()
    fed = ErrorFeedback(importance.diag()).quantize(values, type)
    differ = decoded(fed, type) != decoded(quantize(values, type, importance), type)
    assert differ.float().mean() < 0.01  # sums run in another order, which may break a tie


def test_what_cannot_be_held_is_refused():
    values = noise(0, columns=256)
    with pytest.raises(ValueError, match=r"256 columns cannot have an importance \[512\]"):
        quantize(values, Type.Q3_K, ONES)
    with pytest.raises(ValueError, match="not negative"):
        quantize(values, Type.Q3_K, -ONES[:256])
    values[3, 100] = float("nan")
    with pytest.raises(ValueError, match="cannot hold"):
        quantize(values, Type.Q3_K, ONES[:256])
    with pytest.raises(ValueError, match="cannot hold"):
        ErrorFeedback(torch.eye(256)).quantize(values, Type.Q3_K)


@pytest.mark.slow
@each_type
@pytest.mark.parametrize("tails", [0.0, 0.5])
@pytest.mark.parametrize("spread", [0.0, 1.0])
def test_error_is_within_two_percent_of_ggml(type, tails, spread):
    library = pytest.importorskip("llama_cpp._ggml").libggml
    values = 0.05 * noise(0, 256) * (tails * noise(1, 256)).exp()
    importance = (spread * noise(2, 1)[0]).exp()
    ours = quantize(values, type, importance)
    theirs = torch.empty_like(ours)
    source, target, weights = (ctypes.c_void_p(x.data_ptr()) for x in (values, theirs, importance))
    sizes = map(ctypes.c_int64, (0, *values.shape))
    library.ggml_quantize_chunk(int(type), source, target, *sizes, weights)
    errors = [weighted_error(each, type, values, importance).sqrt() for each in (ours, theirs)]
    assert errors[1] < 0.4 * (values.square() * importance).sum().sqrt()
    assert errors[0] < 1.02 * errors[1]
