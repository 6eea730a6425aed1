"""The CPU's kernels for a mixture of experts."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from hypothesis import given, settings
from hypothesis import strategies as st

from ailia_kernels import FORMATS, Routing, ops, reference
from ailia_kernels.cpu import matmul
from ailia_kernels.selfcheck import Operands
from support.blocks import error

SMALL = (5, 32, 64)


def one_by_one(x, experts, routing):
    """The ordinary matmul rounds its activations in the same way, so the match is close."""
    return reference.mix_experts(x, experts, routing, matmul.project)


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(1, 300), st.integers(1, 8), st.booleans(), st.integers(0, 99))
def test_routing_matches_the_reference(tokens, experts, used, scaled, seed):
    make = Operands(seed)
    scales = make.floats(experts) if scaled else None
    arguments = 30 * make.floats(tokens, experts), min(used, experts), 0.3, scales
    ours, truth = ops.route(*arguments), reference.route(*arguments)
    assert torch.equal(ours.chosen, truth.chosen) and error(ours.shares, truth.shares) < 1e-5


def test_ties_and_non_numbers_still_choose_distinct_experts():
    scores = torch.tensor([[1, 2, 2, 2], [torch.nan] * 4, [-torch.inf, 0, -torch.inf, -torch.inf]])
    chosen, shares = ops.route(scores, 2)
    assert chosen.tolist() == [[1, 2], [0, 1], [1, 0]]
    assert shares[0].tolist() == [0.5, 0.5] and shares[1].isnan().all() and shares[2, 0] == 1


@settings(max_examples=15)
@given(
    st.sampled_from([Type.Q4_0, Type.F16]),
    st.integers(1, 40),
    st.integers(1, 5),
    st.sampled_from([("silu", False), ("clamped_swiglu", True)]),
)
def test_groups_of_any_size(down, tokens, used, kind):
    make = Operands(tokens)
    experts = make.experts((Type.Q4_0, down, down), SMALL, *kind)
    x, routing = make.floats(tokens, 64), reference.route(make.floats(tokens, 5), used)
    assert error(ops.mix_experts(x, experts, routing), one_by_one(x, experts, routing)) < 2e-3


QUICK = (Type.Q4_K, Type.MXFP4)


@pytest.mark.parametrize(
    "type",
    [t if t in QUICK else pytest.param(t, marks=pytest.mark.slow) for t in FORMATS],
    ids=lambda type: type.name,
)
@pytest.mark.parametrize("tokens", [9, 101], ids=["few", "unpacked once"])
def test_every_packed_type(type, tokens):
    make = Operands()
    experts = make.experts((type,) * 3, (3, 256, 512))
    x, routing = make.floats(tokens, 512), reference.route(make.floats(tokens, 3), 2)
    ours = ops.mix_experts(x, experts, routing)
    assert error(ours, one_by_one(x, experts, routing)) < 2e-3
    assert error(ours, reference.mix_experts(x, experts, routing)) < 0.03


def test_wide_and_unchosen_experts_when_unpacking_once():
    make = Operands()
    experts = make.experts((Type.Q4_K,) * 3, (3, 256, 2816))
    scores = make.floats(131, 3) - torch.tensor([0, 100, 0])
    x, routing = make.floats(131, 2816), reference.route(scores, 2)
    assert error(ops.mix_experts(x, experts, routing), one_by_one(x, experts, routing)) < 2e-3


def test_the_clamped_activation_is_that_of_gpt_oss():
    from transformers.models.gpt_oss import modeling_gpt_oss as theirs

    config = theirs.GptOssConfig(num_local_experts=1, hidden_size=2, intermediate_size=2)
    both = 9 * Operands().floats(4, 64)
    ours = reference.apply_gate(both[:, ::2], both[:, 1::2], "clamped_swiglu")
    assert error(ours, theirs.GptOssExperts(config)._apply_gate(both)) < 1e-6


def test_a_routing_that_does_not_fit_is_refused():
    make = Operands()
    experts, x = make.experts((Type.Q4_0,) * 3, SMALL), make.floats(1, 64)
    with pytest.raises(IndexError, match="from 0 to 4"):
        ops.mix_experts(x, experts, Routing(torch.tensor([[5]]), torch.ones(1, 1)))
    with pytest.raises(ValueError, match="take 64 inputs"):
        ops.mix_experts(x[:, :32], experts, Routing(torch.tensor([[0]]), torch.ones(1, 1)))
