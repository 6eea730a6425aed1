"""Mistakes that must end in an error, because kernels check no address."""

import pytest
import torch

from ailia_py import Engine, KVCache, load_model
from ailia_py.chat import Prompt
from ailia_py.errors import InvalidInputError
from support.tiny import tiny_llama

IDS = torch.arange(5, 45)[None]


@pytest.fixture
def model():
    return load_model(tiny_llama().gguf("Q4_K_M"), "cpu")


def test_a_step_must_fit_the_tokens_and_the_model(model):
    with pytest.raises(InvalidInputError, match=r"\[1, 1\] tokens, not \[1, 40\]"):
        model(IDS, KVCache(model).step(1))
    other = load_model(tiny_llama(hidden_size=128).gguf(), "cpu")
    with pytest.raises(InvalidInputError, match="another model"):
        model(IDS, KVCache(other).step(40))


def test_a_step_stays_inside_the_cache(model):
    cache = KVCache(model)
    with pytest.raises(InvalidInputError, match="slot must be from 0 to 0, not -1"):
        cache.step(4, slot=-1)
    cache.lengths[0] -= 3
    with pytest.raises(InvalidInputError, match="sequence of -3"):
        cache.step(4)


@pytest.mark.parametrize("column", ["slots", "positions"])
@pytest.mark.parametrize("shift", [-1, 1 << 20])
def test_a_step_edited_to_point_outside_the_cache_is_refused(model, column, shift):
    step = KVCache(model).step(40)
    getattr(step.places, column).add_(shift)
    with pytest.raises(IndexError, match=f"{column} must be from 0"):
        model(IDS, step)


@pytest.mark.parametrize(("ids", "cause"), [([], "empty"), ([512], "id 512"), ([5, -1], "id -1")])
def test_a_prompt_of_no_tokens_or_unknown_ones_is_refused(model, ids, cause):
    with pytest.raises(InvalidInputError, match=cause):
        Engine(model).submit(Prompt(ids))


def test_a_packed_weight_cannot_be_swapped_for_another_size(model):
    block = model.blk[0]
    block.ffn_down.weight = block.attn_k.weight
    with pytest.raises(InvalidInputError, match="replace the layer"):
        model(IDS)
