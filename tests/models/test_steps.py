"""Rotary positions apart from the cache's rows, and the released ways to call a model's parts."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch

from ailia_kernels import ops
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import KVCache, load_model
from ailia_py.errors import InvalidInputError
from ailia_py.models import ForwardContext, blocks
from ailia_py.models.config import Hyperparameters
from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.models.step import Run
from support.assistant import tiny_assistant
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_lfm2, tiny_phi4_mini

IDS = torch.randint(5, 450, (1, 14), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.tensor([0, 1, 2, 2, 2, 2, 9, 10, 11, 30, 31, 35, 35, 40])


@pytest.mark.parametrize("last_only", [False, True])
@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4, tiny_lfm2, tiny_phi4_mini])
def test_positions_turn_the_rotary_while_rows_decide_what_is_seen(build, last_only):
    model, reference = (
        load_model(build().gguf(), "cpu", "float32"),
        copy.deepcopy(build().reference),
    )
    mask = torch.ones_like(IDS)  # or it takes a jump for the start of another sequence
    expected = reference(IDS, position_ids=POSITIONS[None], attention_mask=mask).logits
    assert error(model(IDS), expected) > 0.01
    cache = KVCache(model)
    for start, stop in ((0, 10), (10, 11), (11, 14)):
        step = cache.step(stop - start, last_only=last_only)
        logits = model(IDS[:, start:stop], replace(step, positions=POSITIONS[start:stop]))
        assert error(logits, expected[:, stop - 1 if last_only else start : stop]) < 1e-4


def test_the_assistant_takes_positions_too():
    model = load_model(tiny_gemma4().gguf(), "cpu", "float32")
    assistant = Gemma4Assistant(GGUFFile(tiny_assistant()[1]), model)

    def draft(shift, own_shift):
        step = KVCache(model).step(14)
        model(IDS, shifted := replace(step, positions=step.places.positions + shift))
        own = replace(step, positions=step.places.positions + own_shift)
        return assistant(model.embed(IDS), shifted.hidden[None], own)[0]

    # Only distances count.
    assert error(draft(50, 50), draft(0, 0)) < 1e-4 < 0.01 < error(draft(50, 0), draft(0, 0))


@pytest.mark.parametrize("build", [tiny_llama, tiny_gemma4])
def test_a_decode_step_reads_nothing_on_the_host(build):
    model = load_model(build().gguf("Q8_0"), "cpu")
    step = partial(model, IDS[:, :1], KVCache(model).step(1))
    assert ops.capture(step, model.device)[1] is not step


def test_positions_must_be_one_for_each_token():
    model = load_model(tiny_llama().gguf(), "cpu")
    with pytest.raises(InvalidInputError, match=r"positions and rows must all be \[14\]"):
        model(IDS, replace(KVCache(model).step(14), positions=POSITIONS[:3]))


def test_released_names_and_a_loop_by_hand_still_work():
    model = load_model(tiny_llama().gguf(), "cpu", "float32")
    assert Run is ForwardContext
    assert model.read_config(keys=Hyperparameters(GGUFFile(model.path))) == model.config
    step, x = KVCache(model).step(14), model.embed(IDS)
    whole = model.transform(run=Run(False, step.places.positions[None]), ids=IDS, x=x)
    run = Run(fused=True, positions=step.places.positions[None], step=step)
    for block in model.blk:
        x = block(x, run=run, rotary=model.rotary)
    assert error(x, whole) < 1e-5
    logits = blocks.logits(run=run, x=model.output_norm(x), head=model.output, cap=0)
    assert error(logits, model(IDS)) < 1e-5
