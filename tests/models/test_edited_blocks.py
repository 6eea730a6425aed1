"""A block's position in `blk`, and nothing in the block, picks its cache."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import ailia_py
from ailia_loaders.gguf.file import GGUFFile
from ailia_py import KVCache, load_model
from ailia_py.errors import InvalidInputError, UnsupportedError
from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.models.state import KeysAndValues, RecurrentState
from support.assistant import tiny_assistant
from support.blocks import error
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_families import tiny_decoder, tiny_gemma2, tiny_gemma3, tiny_lfm2

pytestmark = pytest.mark.filterwarnings("ignore:.*the kernels do not know")

IDS = torch.randint(5, 450, (1, 16), generator=torch.Generator().manual_seed(0))
FAMILIES = {
    "llama": tiny_llama,
    "phi3": lambda: tiny_decoder(model_type="phi3"),
    "gemma2": tiny_gemma2,
    "gemma3": lambda: tiny_gemma3(
        vision=False, num_hidden_layers=2, layer_types=["full_attention", "sliding_attention"]
    ),
    "gemma4": tiny_gemma4,
    "lfm2": tiny_lfm2,
}


class Wrapper(nn.Module):
    def __init__(self, *blocks):
        super().__init__()
        self.inner = nn.ModuleList(blocks)

    def forward(self, x, *others):
        for block in self.inner:
            x = block(x, *others)
        return x


# From the file's blocks to the new ones.
EDITS = {
    "copied": lambda b: [*b[:2], copy.deepcopy(b[1]), *b[3:]],
    "inserted": lambda b: [copy.deepcopy(b[1]), *b],
    "deleted": lambda b: b[1:] if len(b) < 3 else [*b[:2], *b[3:]],
    "repeated": lambda b: [*b, b[0], b[-1]],
    "reordered": lambda b: [b[1], b[0], *b[:1:-1]],
    "wrapped": lambda b: [Wrapper(), *map(Wrapper, b)],
}


def load(build):
    return load_model(build().gguf(), "cpu", "float32")


def cached(model):
    """The logits of IDS' last five tokens, after chunks that want one row or none."""
    cache = KVCache(model)
    model(IDS[:, :6], replace(cache.step(6), wanted=torch.zeros(0, dtype=torch.long)))
    parts = IDS[:, 6:].split([6, 1, 3], 1)
    return torch.cat([model(x, cache.step(x.shape[1], last_only=x is parts[0])) for x in parts], 1)


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("family", FAMILIES)
def test_cached_logits_equal_uncached_ones(family, edit):
    model = load(FAMILIES[family])
    before = model(IDS)
    model.blk = nn.ModuleList(EDITS[edit](list(model.blk)))
    after = model(IDS)
    assert error(cached(model), after[:, -5:]) < 1e-4
    assert error(after, before) < 1e-4 if edit == "wrapped" else error(after, before) > 0.01


def test_a_block_takes_its_window_and_rotary_along():
    model, reference = load(FAMILIES["gemma3"]), copy.deepcopy(FAMILIES["gemma3"]().reference)
    model.blk.insert(0, model.blk.pop(1))
    reference.model.layers.insert(0, reference.model.layers.pop(1))
    reference.config.layer_types.reverse()
    assert error(model(IDS), reference(IDS, use_cache=False).logits) < 1e-4


def test_a_block_takes_its_per_layer_input_along():
    model, skipping = load(tiny_gemma4), load(tiny_gemma4)
    del model.blk[0]
    skipping.blk[0].forward = lambda x, *_: x
    assert error(model(IDS), skipping(IDS)) < 1e-4


def test_the_states_follow_the_list():
    model = load(tiny_lfm2)
    conv, attention = RecurrentState((2, 256)), KeysAndValues(2, 32)
    assert model.layer_states()[0] == conv
    del model.blk[:2]
    model.blk.insert(1, Wrapper())
    assert model.layer_states() == {0: attention, 2: conv, 3: attention}


def test_a_cache_from_before_an_edit_is_refused():
    model = load(tiny_llama)
    cache, layout = KVCache(model), model.layout()
    model(IDS, replace(cache.step(16), layout=layout))
    for edit in ("inserted", "deleted", "reordered"):
        edited = load(tiny_llama)
        edited.blk = nn.ModuleList(EDITS[edit](list(edited.blk)))
        step = replace(cache.step(16), layout=layout if edit == "reordered" else None)
        with pytest.raises(InvalidInputError, match="before its blocks were changed"):
            edited(IDS, step)


def test_two_calls_at_one_position_have_no_cache():
    model, unrolled = load(tiny_llama), load(tiny_llama)
    model.blk = nn.ModuleList([Wrapper(*model.blk)])
    assert error(model(IDS), unrolled(IDS)) < 1e-4
    with pytest.raises(InvalidInputError, match=r"blk\.0 would write one cache twice"):
        cached(model)


def test_a_hook_may_run_its_block_again():
    model = load(tiny_llama)
    model.blk[0].register_forward_hook(lambda block, args, _: block.forward(-args[0], *args[1:]))
    with pytest.warns(RuntimeWarning, match="later tokens see the last call"):
        assert error(cached(model), model(IDS)[:, -5:]) < 1e-4


def hide(blocks):
    wrapper = Wrapper()
    wrapper.forward = blocks[0].forward
    return [wrapper, *blocks[1:]]


def skip_owner(blocks):
    blocks[2].forward = lambda x, *_: x
    return blocks


@pytest.mark.parametrize("run", [cached, lambda model: model(IDS)], ids=["cached", "uncached"])
@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda b: b[::-1], "blk.0 has no keys and values of its own, and no global block"),
        (lambda b: [Wrapper(*b[:2]), *b[2:]], "blk.0 runs a block that is not the first"),
        (hide, "make the block a submodule"),
        (skip_owner, "blk.4 reads the keys and values of blk.2, which did not run"),
    ],
)
def test_an_edit_without_a_meaning_is_refused(edit, cause, run):
    model = load(tiny_gemma4)
    model.blk = nn.ModuleList(edit(list(model.blk)))
    with pytest.raises(InvalidInputError, match=cause):
        run(model)


def test_the_assistant_follows_its_targets_blocks():
    model = load(tiny_gemma4)
    assistant = Gemma4Assistant(GGUFFile(tiny_assistant()[1]), model)

    def draft():
        cache = KVCache(model)
        model(IDS, step := cache.step(16, last_only=True))
        last = step.places._make(column[-1:] for column in step.places)
        inputs = model.embed(IDS[:, -1:]), step.hidden[None]
        return assistant(*inputs, replace(step, places=last, wanted=None))[0]

    before = draft()
    model.blk.insert(0, Wrapper())
    assistant.blk.insert(1, Wrapper())
    assert error(draft(), before) < 1e-4


def test_a_repeated_block_is_recorded_and_checkpointed_at_each_position():
    model = load(tiny_llama)
    model.blk.append(model.blk[0])
    with ailia_py.record(model, attention=True) as passes, ailia_py.gradient_checkpointing(model):
        model(IDS)
    assert [(len(states), len(weights)) for states, weights in passes] == [(4, 3)]


def test_moved_blocks_are_saved_only_if_the_metadata_still_holds(tmp_path):
    llama, gemma, path = load(tiny_llama), load(tiny_gemma4), tmp_path / "out.gguf"
    llama.blk.append(llama.blk.pop(0))
    ailia_py.save_model(llama, path)
    assert error(load_model(path, "cpu", "float32")(IDS), llama(IDS)) < 1e-5
    gemma.blk[2] = copy.deepcopy(gemma.blk[0])
    with pytest.raises(UnsupportedError, match=r"blk\.2 .* another per-layer input"):
        ailia_py.save_model(gemma, path)
