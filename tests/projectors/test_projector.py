import copy

import gguf
import numpy as np
import pytest
import torch
from torch import nn

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import open_audio, open_image
from ailia_py.errors import BrokenFileError, InvalidInputError, StateError, UnsupportedError
from ailia_py.projectors import layers, load_projector
from support.pictures import LOSSLESS, encode, noise
from support.tiny import tiny_gemma4, tiny_idefics3

TOWERS = {
    "idefics3": (tiny_idefics3, "vision", (3, 64, 64)),
    "gemma4v": (tiny_gemma4, "vision", (3, 96, 144)),
    "gemma4a": (tiny_gemma4, "audio", (9000,)),
}
each_tower = pytest.mark.parametrize("name", TOWERS)


def tower_and_input(name, type="F32", weights="float32"):
    tiny, attribute, shape = TOWERS[name]
    tower = getattr(load_projector(tiny().mmproj(type), "cpu", weights), attribute)
    return tower, torch.rand(shape, generator=torch.Generator().manual_seed(0))


def loaded(projector):
    return [name for name, _ in projector.named_children()]


def edited(source, path, metadata=None, rename=lambda name: name):
    """A copy of an F32 file. None, as a value or as a new name, drops the entry."""
    file = GGUFFile(source)
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in (file.metadata | (metadata or {})).items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, info in file.tensors.items():
        if rename(name):
            writer.add_tensor(rename(name), info.data.numpy().view(np.float32).reshape(info.shape))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def test_a_tower_is_loaded_when_first_used():
    projector = load_projector(tiny_gemma4().mmproj(), "cpu").eval()
    assert (projector.width, projector.has_vision, projector.has_audio) == (256, True, True)
    projector.layout(open_image(noise(5, 5)))
    assert loaded(projector) == []
    assert "audio not yet loaded" in repr(projector)
    projector.encode_audio((np.zeros(800), 16000))
    assert loaded(projector) == ["audio"]
    assert "vision.blk.1.attn_q" in dict(projector.named_modules())


def test_moving_before_loading():
    projector = load_projector(tiny_gemma4().mmproj(), "cpu", "float32").to(torch.bfloat16)
    assert projector.encode_image(noise(5, 5)).dtype == torch.bfloat16
    projector.to("meta")
    assert loaded(projector) == ["vision"]
    assert {parameter.device.type for parameter in projector.audio.parameters()} == {"meta"}


@each_tower
def test_no_tensor_stays_on_the_cpu(name):
    tower, x = tower_and_input(name)
    assert tower.to("meta")(x).device.type == "meta"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@each_tower
@pytest.mark.parametrize("type", ["F16", "Q8_0"])
def test_cuda_agrees_with_the_cpu(name, type):
    tower, x = tower_and_input(name, type, "packed")
    expected = tower(x)
    assert (tower.cuda()(x).cpu() - expected).norm() < 0.03 * expected.norm()


def test_copies_and_state():
    original = load_projector(tiny_gemma4().mmproj("Q8_0"), "cpu")
    other = load_projector(tiny_gemma4(seed=1).mmproj("Q8_0"), "cpu")
    twin = copy.deepcopy(original)
    other.load_state_dict(original.state_dict())
    expected = original.encode_image(noise(5, 5))
    for projector in (twin, other, copy.deepcopy(original)):
        assert torch.equal(projector.encode_image(noise(5, 5)), expected)


def test_every_lossless_format_gives_the_same_embeddings():
    projector = load_projector(tiny_idefics3().mmproj(), "cpu")
    first, *others = (projector.encode_image(encode(format)) for format in LOSSLESS)
    assert all(torch.equal(first, other) for other in others)


@each_tower
def test_a_batch_equals_its_items(name):
    tower, x = tower_and_input(name)
    expected = torch.stack([tower(x), tower(1 - x)])
    torch.testing.assert_close(tower(torch.stack([x, 1 - x])), expected, atol=1e-4, rtol=0)


@each_tower
def test_gradients_reach_pixels_and_waveforms(name):
    def gradient(tower, x):
        return torch.autograd.grad(tower(x.requires_grad_()).sin().sum(), x)[0].flatten()

    tower, x = tower_and_input(name)
    exact = gradient(tower, x.clone())
    step = (exact / exact.norm()).view_as(x) * 1e-3
    slope = (tower(x + step).sin().double() - tower(x - step).sin()).sum() / 2e-3
    assert float(slope) == pytest.approx(float(exact.norm()), rel=0.05)
    for type in ("BF16", "Q8_0"):
        with torch.inference_mode():  # as when generation is the first use
            tower, _ = tower_and_input(name, type, "packed")
        assert torch.cosine_similarity(gradient(tower, x.clone()), exact, 0) > 0.95


def test_silence_has_a_finite_gradient():
    tower, _ = tower_and_input("gemma4a")
    silence = torch.zeros(900, requires_grad=True)
    tower(silence).sum().backward()
    assert silence.grad.isfinite().all()


@each_tower
def test_hooks_fire_everywhere_and_keep_what_they_saw(name):
    tower, x = tower_and_input(name, "BF16", "packed")
    plain = tower(x)
    seen = {}
    modules = [m for m in tower.modules() if not isinstance(m, nn.ModuleList | nn.ModuleDict)]
    for module in modules:
        module.register_forward_hook(lambda m, _, out: seen.update({m: (out, out.clone())}))
    assert (tower(x) - plain).norm() < 0.02 * plain.norm()
    assert set(seen) == set(modules)
    assert all(torch.equal(kept, snapshot) for kept, snapshot in seen.values())
    weights, _ = seen[tower.blk[0].attention.weights]
    torch.testing.assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))


@each_tower
def test_a_hook_can_replace_attention_weights(name):
    tower, x = tower_and_input(name)
    attention = tower.blk[0].attention
    with attention.register_forward_hook(lambda *call: call[-1] * 0):
        expected = tower(x)
    assert not torch.allclose(tower(x), expected)
    with attention.weights.register_forward_hook(lambda *call: call[-1] * 0):
        assert torch.equal(tower(x), expected)


def test_attention_in_blocks_of_queries(monkeypatch):
    monkeypatch.setattr(layers, "_SCORES_AT_ONCE", 500)
    q, k, v = torch.randn(3, 2, 4, 53, 16, generator=torch.Generator().manual_seed(0)) / 2
    expected = nn.functional.scaled_dot_product_attention(q, k, v, scale=1.0)
    assert (layers._attend_by_head(q, k, v) - expected).norm() < 0.01 * expected.norm()


@each_tower
def test_a_wrong_tensor_is_refused(name):
    tower, x = tower_and_input(name)
    for wrong in ((255 * x).byte(), x[..., :0] if name == "gemma4a" else x[..., 1:]):
        with pytest.raises(InvalidInputError, match="must be floats shaped"):
            tower(wrong)


def test_a_kind_that_the_projector_lacks():
    projector = load_projector(tiny_idefics3().mmproj(), "cpu")
    audio = open_audio((np.zeros(800), 16000))
    assert not projector.has_audio
    assert not hasattr(projector, "audio")
    for use in (projector.layout, projector.encode, lambda _: projector.audio):
        with pytest.raises(StateError, match="has no audio encoder"):
            use(audio)


def test_a_model_is_not_a_projector():
    with pytest.raises(BrokenFileError, match=r"is a model \(llama\), not a projector"):
        load_projector(tiny_idefics3().gguf())


def test_an_unknown_type_lists_the_supported_ones(tmp_path):
    path = edited(tiny_gemma4().mmproj(), tmp_path / "p", {"clip.vision.projector_type": "pixtral"})
    with pytest.raises(UnsupportedError, match=r"'pixtral'.*gemma4v, idefics3"):
        load_projector(path)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("clip.vision.projector_type", None, "projector_type"),
        ("clip.audio.block_count", None, "clip.audio.block_count"),
        ("clip.audio.block_count", 10**9, "lacks the tensor a.blk.2"),
        ("clip.vision.patch_size", 0, "patch_size must be"),
        ("clip.vision.patch_size", "16", "patch_size must be"),
        ("clip.vision.attention.head_count", 3, "multiple of 12"),
        ("clip.vision.feed_forward_length", 77, "ffn_gate.weight has the shape"),
    ],
)
def test_bad_metadata_is_refused_at_open(tmp_path, key, value, cause):
    with pytest.raises(BrokenFileError, match=cause):
        load_projector(edited(tiny_gemma4().mmproj(), tmp_path / "p", {key: value}))


def test_a_missing_tensor_is_refused_at_open(tmp_path):
    gone = "a.blk.1.conv_dw.weight"
    path = edited(tiny_gemma4().mmproj(), tmp_path / "p", rename=lambda n: n != gone and n)
    with pytest.raises(BrokenFileError, match=gone):
        load_projector(path)


def test_an_older_smolvlm_file(tmp_path):
    def swap(name):
        return name.replace("_up", "_down") if "_up" in name else name.replace("_down", "_up")

    source = tiny_idefics3().mmproj()
    old = edited(source, tmp_path / "p", {"clip.vision.preproc_image_size": None}, swap)
    new, same = (load_projector(path, "cpu").encode_image(noise(9, 5)) for path in (source, old))
    assert torch.equal(new, same)


@pytest.mark.parametrize("tiny", [tiny_gemma4, tiny_idefics3])
def test_bad_token_budgets(tiny):
    for budget in (0, -1, 1.5, True, 1121 if tiny is tiny_gemma4 else 3):
        with pytest.raises(InvalidInputError, match="image_tokens"):
            load_projector(tiny().mmproj(), image_tokens=budget)
