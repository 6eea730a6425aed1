"""Which calls take the kernels in 16-bit integers, and how far the encoders say that they are."""

import numpy as np
import pytest
import torch

from ailia_kernels import ops
from ailia_loaders.media import open_audio, open_image
from ailia_py import progress
from ailia_py.projectors import gemma4a, load_projector
from support.blocks import error
from support.pictures import noise
from support.tiny import tiny_gemma4, tiny_idefics3

TOWERS = {
    "idefics3": (tiny_idefics3, "vision", (3, 64, 64)),
    "gemma4v": (tiny_gemma4, "vision", (3, 96, 144)),
    "gemma4a": (tiny_gemma4, "audio", (9000,)),
}


@pytest.fixture
def used(monkeypatch):
    """The names of the encoders' operations that ran, on any processor."""
    names = set()
    monkeypatch.setattr(ops, "fast_int16", lambda device: True)
    for name in ("encoder_linear", "encoder_attention", "activate"):
        run = getattr(ops, name)
        monkeypatch.setattr(ops, name, lambda *a, name=name, run=run: names.add(name) or run(*a))
    return names


def tower_and_input(name, weights="packed"):
    tiny, attribute, shape = TOWERS[name]
    tower = getattr(load_projector(tiny().mmproj("F16"), "cpu", weights), attribute)
    return tower, torch.rand(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", TOWERS)
def test_only_packed_weights_with_no_gradient_take_the_kernels(used, name):
    exact, x = tower_and_input(name, "float32")
    truth = exact(x)
    assert not used
    tower, _ = tower_and_input(name)
    assert tower(x.clone().requires_grad_()).requires_grad
    assert used <= ({"encoder_linear"} if name == "gemma4a" else set())  # its table of distances
    assert 0 < error(tower(x), truth) < 3e-3
    assert len(used) == (1 if name == "gemma4a" else 3)


def test_a_trained_bias_gets_its_gradient(used):
    tower, x = tower_and_input("idefics3")
    bias = tower.blk[-1].ffn_up.bias.requires_grad_()
    tower(x).square().sum().backward()
    assert bias.grad.abs().sum() > 0


def test_a_hook_on_a_layer_changes_nothing_and_keeps_what_it_saw(used):
    tower, x = tower_and_input("idefics3")
    plain, layer, seen = tower(x), tower.blk[0].ffn_up, []
    with layer.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output])):
        assert torch.equal(tower(x), plain)
    assert torch.equal(seen[1], layer(seen[0]))


def test_an_edited_weight_counts_at_once(used):
    tower, x = tower_and_input("idefics3")
    tower(x)
    tower.mm["fc"].weight.data.zero_()
    assert not tower(torch.stack([x] * 3)).any()


def test_progress_is_even_over_tiles_pieces_and_blocks(monkeypatch):
    monkeypatch.setattr(gemma4a, "PIECE", 1000)
    cases = [
        (tiny_idefics3, open_image(noise(64, 48)), 13),
        (tiny_gemma4, open_image(noise(5, 5)), 1),
        (tiny_gemma4, open_audio((np.zeros(2001), 16000)), 3),
        (tiny_gemma4, open_audio((np.zeros(2000), 16000)), 2),
    ]
    for tiny, media, pieces in cases:
        projector, heard = load_projector(tiny().mmproj(), "cpu", "float32"), []
        with progress.listening(heard.append):
            projector.encode(media)
        steps = pieces * len(next(projector.children()).blk)
        assert heard == sorted(heard)
        assert sorted(set(heard)) == pytest.approx([step / steps for step in range(steps + 1)])
