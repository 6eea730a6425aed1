"""Seeded tiny models, through `convert`, against the transformers models they came from."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from ailia_loaders.media import ImageMedia, open_audio, open_image
from ailia_py.projectors import load_projector
from ailia_py.projectors.gemma4a import log_mel
from support.pictures import noise, picture
from support.tiny import tiny_gemma4, tiny_idefics3

sides = st.integers(1, 9000)


def error(ours, reference):
    assert ours.shape == reference.shape
    return float((ours.float() - reference).norm() / reference.norm())


def sized(width, height):
    return ImageMedia("", width, height, lambda: pytest.fail("a layout decodes nothing"))


def chirp(samples):
    time = np.arange(samples) / 16000
    hiss = np.random.default_rng(0).normal(0, 0.01, samples)
    return np.float32(0.4 * np.sin(2 * np.pi * (200 + 900 * time) * time) + hiss)


def gemma_image_features(tiny, image):
    processor = transformers.Gemma4ImageProcessorPil(max_soft_tokens=70)
    inputs = processor(image, return_tensors="pt")
    features = tiny.reference.model.get_image_features(
        inputs["pixel_values"], inputs["image_position_ids"]
    )
    return torch.cat(list(features.pooler_output)).reshape(-1, 256)


def gemma_audio_features(tiny, signal):
    inputs = transformers.Gemma4AudioFeatureExtractor()([signal], return_tensors="pt")
    features = tiny.reference.model.get_audio_features(
        inputs["input_features"], inputs["input_features_mask"]
    )
    return features.pooler_output[features.attention_mask]


@pytest.fixture(scope="module")
def idefics3_processor():
    folder = tiny_idefics3().folder
    return transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessorPil.from_pretrained(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        image_seq_len=4,
    )


def idefics3_features(processor, image):
    pixels = processor.image_processor(image, return_tensors="pt")["pixel_values"]
    features = tiny_idefics3().reference.model.get_image_features(pixels).pooler_output
    return torch.cat(list(features)).reshape(-1, 256)


@pytest.mark.parametrize("vision", [{}, {"standardize": True, "use_clipped_linears": False}])
def test_gemma4v(vision):
    tiny = tiny_gemma4(vision=vision) if vision else tiny_gemma4()
    projector = load_projector(tiny.mmproj(), "cpu", "float32", image_tokens=70)
    assert (projector.vision.std_bias is not None) == bool(vision)
    for image in (noise(200, 130), picture().rotate(90, expand=True)):
        assert error(projector.encode_image(image), gemma_image_features(tiny, image)) < 1e-3


@pytest.mark.parametrize("samples", [161, 801, 5000, 32_000])
def test_gemma4a(samples):
    tiny = tiny_gemma4()
    ours = load_projector(tiny.mmproj(), "cpu", "float32").encode_audio((chirp(samples), 16000))
    assert error(ours, gemma_audio_features(tiny, chirp(samples))) < 1e-3


@pytest.mark.parametrize("size", [(640, 480), (100, 333), (50, 50), (1, 1), (8000, 20)])
def test_idefics3(idefics3_processor, size):
    image = noise(*size)
    ours = load_projector(tiny_idefics3().mmproj(), "cpu", "float32").encode_image(image)
    assert error(ours, idefics3_features(idefics3_processor, image)) < 1e-3


@pytest.mark.parametrize("weights", ["float32", "packed", "bfloat16"])
@pytest.mark.parametrize("type", ["F32", "F16", "BF16", "Q8_0"])
def test_every_file_type_in_every_mode(idefics3_processor, type, weights):
    tiny, image, signal = tiny_gemma4(), noise(90, 60), chirp(8000)
    gemma = load_projector(tiny.mmproj(type), "cpu", weights, image_tokens=70)
    idefics = load_projector(tiny_idefics3().mmproj(type), "cpu", weights)
    assert error(gemma.encode_image(image), gemma_image_features(tiny, image)) < 0.03
    assert error(gemma.encode_audio((signal, 16000)), gemma_audio_features(tiny, signal)) < 0.03
    assert error(idefics.encode_image(image), idefics3_features(idefics3_processor, image)) < 0.03


@pytest.mark.parametrize("samples", [161, 320, 321, 16_000])
def test_mel_features(samples):
    signal = chirp(samples)
    signal[samples // 2 :] *= 1e-4  # quiet enough for the floor to show
    inputs = transformers.Gemma4AudioFeatureExtractor()([signal], return_tensors="pt")
    reference = inputs["input_features"][inputs["input_features_mask"]]
    torch.testing.assert_close(log_mel(torch.from_numpy(signal)), reference, atol=1e-3, rtol=0)


def test_idefics3_markers(idefics3_processor):
    projector = load_projector(tiny_idefics3().mmproj(), "cpu")

    @given(st.integers(1, 700), st.integers(1, 700))
    @example(640, 480)
    @example(257, 64)
    def check(width, height):
        ids = idefics3_processor(text="<image>", images=[Image.new("RGB", (width, height))])
        parts = projector.layout(sized(width, height))
        text = "".join(part if isinstance(part, str) else "<image>" * part for part in parts)
        assert text == idefics3_processor.tokenizer.decode(ids["input_ids"][0])

    check()


def test_idefics3_keeps_to_a_budget():
    for budget, expected in [(4, 4), (19, 4), (20, 20), (40, 40), (51, 40), (10**6, 52)]:
        projector = load_projector(tiny_idefics3().mmproj(), "cpu", image_tokens=budget)
        media = open_image(noise(64, 48))
        counted = sum(part for part in projector.layout(media) if isinstance(part, int))
        assert counted == len(projector.encode(media)) == expected


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_a_gemma4_budget_sizes_as_transformers_does(budget):
    projector = load_projector(tiny_gemma4().mmproj(), "cpu", image_tokens=budget)

    @given(sides, sides)
    def check(width, height):
        rows, columns = get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
        assert projector.layout(sized(width, height))[1] == rows * columns // 48**2 <= budget

    check()


@pytest.mark.parametrize(
    ("size", "tokens"),
    [
        ((512, 512), 121),
        ((640, 480), 130),
        ((1920, 1080), 920),
        ((504, 504), 121),  # halves round upward
        ((1, 1), 81),
        ((8000, 20), 167),
        ((8000, 6000), 1064),
        ((200_000, 1), 1120),
    ],
)
def test_gemma4_sizes_near_native_by_default(size, tokens):
    projector = load_projector(tiny_gemma4().mmproj(), "cpu")
    assert projector.layout(sized(*size)) == ["<|image>", tokens, "<image|>"]


@pytest.mark.parametrize(
    ("samples", "tokens"), [(1, 1), (80, 1), (480_000, 750), (480_080, 751), (720_000, 1125)]
)
def test_audio_is_encoded_in_independent_pieces(samples, tokens):
    projector = load_projector(tiny_gemma4().mmproj(), "cpu", "float32")
    signal = chirp(samples)
    media = open_audio((signal, 16000))
    embeddings = projector.encode(media)
    assert projector.layout(media) == ["<|audio>", tokens, "<audio|>"]
    assert embeddings.shape == (tokens, 256)
    assert embeddings.isfinite().all()
    if samples > 480_000:
        assert torch.equal(embeddings[750:], projector.encode_audio((signal[480_000:], 16000)))


def test_an_audio_layout_counts_the_embeddings():
    projector = load_projector(tiny_gemma4().mmproj(), "cpu", "float32")

    @given(st.integers(1, 3000))
    @example(800)
    @example(801)
    def check(samples):
        media = open_audio((chirp(samples), 16000))
        assert projector.layout(media)[1] == len(projector.encode(media))

    check()
