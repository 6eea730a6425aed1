import base64
import gc
import os
import weakref
from itertools import islice

import numpy as np
import pytest
import soundfile

from ailia_loaders.media import images
from ailia_py import AiliaLLM
from ailia_py.compat import capi
from support import pictures
from support.c_client import Client, media
from support.tiny import tiny_gemma4

PICTURE = pictures.picture().resize((160, 120), 0)
QUESTION = "Describe this image."


@pytest.fixture
def llm():
    with AiliaLLM() as llm:
        llm.open(tiny_gemma4().gguf())
        llm.open_multimodal_projector(tiny_gemma4().mmproj())
        yield llm


def struct(**entry):
    return [{"role": "user", "content": f"<__media__>{QUESTION}", "media_data": [entry]}]


def history(**part):
    return [{"role": "user", "content": [part, {"type": "text", "text": QUESTION}]}]


def start(llm, messages):
    """The length of the prompt, and the text of the first tokens of its reply."""
    generate = llm.generate if "media_data" in messages[0] else llm.generate_json
    text = "".join(islice(generate(messages, temp=0), 4))
    return llm.prompt_token_count(), text


def embeddings_of(llm, ways):
    """What the encoder gives for each way, with the start of the reply."""
    found = []
    with llm.projector.register_forward_hook(lambda _, __, output: found.append(output)):
        replies = [start(llm, messages) for messages in ways]
    assert len(found) == len(ways)
    return {(reply, each.numpy().tobytes()) for reply, each in zip(replies, found, strict=True)}


def test_one_picture_gives_the_same_tokens_in_every_way_and_lossless_format(llm, tmp_path):
    PICTURE.save(path := tmp_path / "図 1.png")
    data, (width, height) = path.read_bytes(), PICTURE.size
    entries = [{"file_path": str(path)}, {"file_path": path, "width": 320, "height": 400}]
    entries += [{"data": each} for each in (data, path, PICTURE)]
    entries += [{"data": PICTURE.tobytes(), "width": width, "height": height}]
    entries += [{"data": pictures.encode(name, PICTURE)} for name in pictures.LOSSLESS]
    parts = [{"file_path": str(path)}, {"file_path": path}]
    parts += [{"data": each} for each in (base64.b64encode(data).decode(), data, PICTURE)]
    ways = [struct(**entry) for entry in entries] + [history(type="image", **p) for p in parts]
    [(reply, _)] = embeddings_of(llm, ways)
    assert start(llm, struct(data=pictures.noise(width, height))) != reply

    client = Client(capi)
    client.ok(client.open(tiny_gemma4().gguf())).ok(client.open_projector(tiny_gemma4().mmproj()))
    raw = media(data=PICTURE.tobytes(), width=width, height=height)
    for entry in media(path=path), media(data=data), raw:
        client.ok(client.sampling(temp=0)).ok(client.prompt_media(f"<__media__>{QUESTION}", entry))
        text = b"".join(client.deltas(4)).decode(errors="ignore")
        assert (client.number("GetPromptTokenCount"), text) == reply
    client.Destroy()


def test_one_sound_gives_the_same_tokens_in_every_way(llm, tmp_path):
    samples = (8000 * np.sin(np.arange(8000) / 6)).astype(np.int16)
    soundfile.write(path := tmp_path / "tone.wav", samples, 16_000)
    sources = [{"file_path": path}, {"data": path.read_bytes()}, {"data": (samples, 16_000)}]
    ways = [struct(media_type="audio", **source) for source in sources]
    assert len(embeddings_of(llm, ways + [history(type="audio", **s) for s in sources])) == 1


def test_a_follow_up_encodes_and_prefills_nothing_again(llm, tmp_path, monkeypatch):
    encoded, generations = [], []
    encode, submit = llm.projector.encode, llm.engine.submit
    monkeypatch.setattr(llm.projector, "encode", lambda item: encoded.append(1) or encode(item))
    monkeypatch.setattr(
        llm.engine, "submit", lambda *a, **k: generations.append(submit(*a, **k)) or generations[-1]
    )
    PICTURE.save(path := tmp_path / "picture.bmp")
    first = struct(file_path=path)
    length, _ = start(llm, first)
    second = [*first, {"role": "assistant", "content": "Shapes"}, {"role": "user", "content": "?"}]
    start(llm, second)
    assert len(encoded) == 1
    assert generations[-1].cached_tokens >= length

    before = path.stat()
    pictures.noise(*PICTURE.size).save(path)  # the same name, size and time
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    start(llm, second)
    assert len(encoded) == 2
    assert generations[-1].cached_tokens < 10

    next(llm.generate([{"role": "user", "content": "No media, so none is kept."}]))
    start(llm, second)
    assert len(encoded) == 3


def test_pixels_are_freed_once_the_prompt_is_set(llm, monkeypatch):
    opened, raw_rgb = [], images.raw_rgb

    def watched(*arguments):
        opened.append(weakref.ref(item := raw_rgb(*arguments)))
        return item

    monkeypatch.setattr(images, "raw_rgb", watched)
    start(llm, struct(data=PICTURE))
    gc.collect()
    assert [reference() for reference in opened] == [None]


def test_media_beyond_the_context_runs_no_encoder(llm):
    llm.open(tiny_gemma4().gguf(), n_ctx=40)
    llm.open_multimodal_projector(tiny_gemma4().mmproj())
    assert (list(llm.generate(struct(data=PICTURE))), llm.context_full()) == ([], True)
    assert "vision not yet loaded" in repr(llm.projector)
    llm.open_multimodal_projector(tiny_gemma4().mmproj(), image_tokens=6)
    assert start(llm, struct(data=PICTURE))[0] < 40


@pytest.mark.slow
@pytest.mark.parametrize("format", pictures.FORMATS)
def test_smolvlm_describes_the_picture_in_every_format(smolvlm, format):
    with AiliaLLM() as llm:
        llm.open(smolvlm[0])
        llm.open_multimodal_projector(smolvlm[1])
        deltas = llm.generate(struct(data=pictures.encode(format)), temp=0)
        text = "".join(islice(deltas, 200)).lower()
    assert "red circle" in text and "blue square" in text, text
