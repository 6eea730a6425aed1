"""The convolution and the delta rule, plain and on the CPU, against their definitions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_kernels import ops, reference
from ailia_kernels.cpu import isa
from support.recurrence import RUNS, conv_error, delta_error, step_rows


@pytest.mark.parametrize("backend", [ops, reference], ids=["cpu", "reference"])
@settings(max_examples=12)
@given(RUNS, st.sampled_from([0, 3]), st.sampled_from([2, 4]), st.sampled_from([24, 320]))
def test_convolution(backend, runs, padding, taps, width):
    assert conv_error(backend.causal_conv, runs, padding, taps, width) < 1e-5


@pytest.mark.parametrize("backend", [ops, reference], ids=["cpu", "reference"])
@settings(max_examples=12)
@given(RUNS, st.sampled_from([0, 3]), st.sampled_from([24, 32, 32]), st.booleans())
def test_delta_rule(backend, runs, padding, size, alike):
    assert delta_error(backend.delta_rule, runs, padding, size, alike) < 1e-5


@pytest.mark.parametrize("name", sorted({isa.runnable()[0], "portable"}))
def test_delta_rule_with_the_published_head_size(name, monkeypatch):
    monkeypatch.setenv("AILIA_PY_ISA", name)
    assert delta_error(ops.delta_rule, [20, 1], 0, 128, False) < 1e-5


def test_rows_that_a_kernel_would_overrun_are_refused():
    x, rows = torch.ones(2, 16), step_rows([2], 0, (3, 16), "cpu")
    with pytest.raises(ValueError, match=r"\(4, 16\), not \(3, 16\)"):
        ops.causal_conv(x, torch.ones(16, 5), rows)
    with pytest.raises(IndexError, match="rows of state"):
        ops.causal_conv(x, torch.ones(16, 4), rows._replace(after=rows.after + 9))
