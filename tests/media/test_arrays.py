"""A picture or a sound in memory is the same as in a file, in each form that libraries give it."""

import base64
import io
import json
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import ailia_py
from ailia_loaders.errors import AiliaError, InvalidInputError, MediaBufferError
from ailia_loaders.media import open_audio, open_image
from ailia_py.chat import messages_from_json

RGBA = np.random.default_rng(0).integers(0, 256, (9, 14, 4), dtype=np.uint8)
RGB = RGBA[..., :3]
STEREO = np.random.default_rng(1).integers(-9000, 9000, (3000, 2), dtype=np.int16)
FLOATS = STEREO / 32768


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def wav():
    soundfile.write(file := io.BytesIO(), STEREO, 22_050, format="WAV")
    return file.getvalue()


def opened(part, **options):
    return messages_from_json([{"role": "user", "content": [part]}], **options)[0].media[0]


SCALES = [
    lambda x: x,
    lambda x: x.astype(np.int64),
    lambda x: x.astype(np.float32),
    lambda x: x / 255,
    lambda x: (x / 255).astype(np.float16),
    lambda x: (x.astype(np.uint16) * 257).astype(">u2"),
    lambda x: torch.tensor(x),
    lambda x: (torch.tensor(x) / 255).requires_grad_(),
    lambda x: torch.tensor(x).bfloat16(),
]


@given(st.integers(5, 12), st.integers(5, 12), st.integers(1, 4), st.booleans(), st.booleans())
def test_an_array_is_the_picture_that_its_file_is(height, width, channels, first, batched):
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, channels), np.uint8)
    truth = open_image(png(pixels.squeeze())).decode()
    pixels = pixels.transpose(2, 0, 1) if first else pixels
    for scale in SCALES:
        assert np.array_equal(
            open_image(scale(pixels[None] if batched else pixels)).decode(), truth
        )


@pytest.mark.parametrize(
    "pixels", [RGB[..., 0], RGB[..., 0] > 99, RGB[..., 0].astype(np.uint16) * 199, RGB[::-1, ::2]]
)
def test_grey_masks_deep_pixels_and_views(pixels):
    assert np.array_equal(open_image(pixels).decode(), open_image(png(pixels)).decode())


def test_overshoot_is_clipped_and_the_pixels_are_copied():
    pixels = np.full((5, 6), 1.05)
    pixels[0] = -0.05
    image = open_image(pixels)
    pixels[:] = 0.5
    assert np.array(image.decode())[:2, 0, 0].tolist() == [0, 255]


@pytest.mark.parametrize(
    ("pixels", "cause"),
    [
        (RGB / 127.5 - 1, "undo their normalization"),
        ((RGB / 255 - 0.45) / 0.225, "undo their normalization"),
        (RGB - 120.0, "undo their normalization"),
        (RGB / 50, "from 0 to 1 or to 255.*scale them"),
        (RGB * 9.0, "scale them"),
        (RGB * np.nan, "NaN"),
        (RGB.astype(np.uint16), "may be 8-bit"),
        (RGB.astype(np.int32) * 257, "overflow"),
        ((RGB > 99).astype(np.int64), "may be a mask"),
        (RGB * 1j, "integers or floats"),
        (RGB[:3], "channels first or last"),
        (np.stack([RGB, RGB]), "a batch or a video"),
        (np.zeros((9, 9, 9)), r"shaped \[9, 9, 9\]"),
        (RGB.flatten(), "is \\[height, width\\]"),
        (np.broadcast_to(np.float32(0), (20_000, 20_000)), "the limits are"),
    ],
)
def test_an_ambiguous_array_names_the_cause(pixels, cause):
    with pytest.raises(InvalidInputError, match=rf"messages\[0\].content\[0\]: .*{cause}"):
        opened({"type": "image", "image": pixels})


def test_an_empty_array_is_no_picture():
    with pytest.raises(MediaBufferError, match="no pixels"):
        open_image(np.zeros((0, 9, 3), np.uint8))


@pytest.mark.parametrize("openai", [False, True])
def test_every_form_of_an_image_part(openai, tmp_path):
    (path := tmp_path / "a.png").write_bytes(data := png(RGB))
    text = base64.b64encode(data).decode()
    forms = [
        *({"image": x} for x in (Image.fromarray(RGB), RGB, torch.tensor(RGB), path, str(path))),
        {"image": data},
        {"image": {"bytes": data, "path": None}},
        {"image": {"bytes": None, "path": str(path)}},
        {"image": RGB, "text": None, "audio": None, "url": None},
        {"data": RGB},
        {"file_path": str(path), "url": "where it came from"},
        {"data": open_image(RGB)},
        {"path": str(path)},
        {"url": str(path)},
        {"url": f"data:image/png;base64,{text}"},
        {"base64": text},
    ]
    for form in forms:
        assert np.array_equal(opened({"type": "image", **form}, openai=openai).decode(), RGB)


@pytest.mark.parametrize("openai", [False, True])
def test_every_form_of_an_audio_part(openai):
    tensor = torch.tensor(FLOATS.T)
    samples = SimpleNamespace(data=tensor, sample_rate=22_050)  # as torchcodec's
    forms = [
        {"audio": (STEREO, 22_050)},
        {"audio": (np.int64(22_050), STEREO)},
        {"data": (tensor[None], 22_050.0)},
        {"audio": {"array": FLOATS.mean(1).tolist(), "sampling_rate": 22_050, "path": "gone.wav"}},
        {"data": {"raw": FLOATS, "sampling_rate": 22_050}},
        {"audio": {"waveform": tensor, "sample_rate": 22_050}},
        {"audio": FLOATS, "sampling_rate": 22_050},
        {"audio": list(FLOATS.T), "sampling_rate": 22_050},
        {"data": tensor, "sample_rate": 22_050},
        {"audio": samples},
        {"audio": SimpleNamespace(get_all_samples=lambda: samples)},
        {"audio": wav()},
    ]
    truth = open_audio(wav()).decode()
    for form in forms:
        assert torch.equal(opened({"type": "audio", **form}, openai=openai).decode(), truth)


@pytest.mark.parametrize(
    ("part", "options", "cause"),
    [
        ({"type": "audio", "audio": FLOATS}, {}, "needs its sample rate"),
        ({"type": "audio", "audio": {"array": FLOATS}}, {}, "'array' and 'sampling_rate'"),
        ({"type": "audio", "audio": Image.fromarray(RGB)}, {}, "cannot read audio data"),
        ({"type": "image"}, {}, "it has none"),
        ({"type": "image", "image": RGB, "path": "a.png"}, {}, "it has image and path"),
        ({"type": "image", "url": "https://example.invalid/a.png"}, {}, "never fetched"),
        ({"type": "image", "image": __file__}, {"allow_paths": False}, "local files are not read"),
        (
            {"type": "image", "image": {"bytes": None, "path": __file__}},
            {"allow_paths": False},
            "local files are not read",
        ),
        (Image.fromarray(RGB), {}, 'write {"type": "image"'),
    ],
)
def test_a_bad_part_names_the_cause(part, options, cause):
    with pytest.raises(AiliaError, match=cause):
        opened(part, **options)


def test_json_text_keeps_ailia_s_rules():
    history = json.dumps([{"role": "user", "content": [{"type": "image", "path": __file__}]}])
    with pytest.raises(InvalidInputError, match=r"exactly one of file_path and data$"):
        messages_from_json(history)


@pytest.mark.slow
def test_each_python_front_end_answers_a_tensor_as_it_does_the_file(tmp_path):
    from support.tiny import tiny_gemma4

    (path := tmp_path / "a.png").write_bytes(png(RGB))
    llm = ailia_py.AiliaLLM()
    llm.open(str(tiny_gemma4().gguf()), n_ctx=400)
    llm.open_multimodal_projector(str(tiny_gemma4().mmproj()))

    def answers(image, sound):
        parts = [{"type": "image", "image": image}, {"type": "audio", "audio": sound}]
        messages = [{"role": "user", "content": parts}]
        entries = [{"data": image}, {"media_type": "audio", "data": sound}]
        struct = {"role": "user", "content": "<__media__><__media__>", "media_data": entries}
        streams = llm.generate_json(messages), llm.generate([struct])
        return (
            [[piece for piece, _ in zip(each, range(4), strict=False)] for each in streams],
            ailia_py.generate(
                llm.model, messages, llm.projector, max_tokens=2, logprobs=True
            ).logprobs,
        )

    tensor, sound = (
        torch.tensor(RGB).permute(2, 0, 1) / 255,
        {"array": FLOATS, "sample_rate": 22_050},
    )
    assert answers(tensor, sound) == answers(path, wav()) != answers(1 - tensor, sound)
