import base64
import ctypes
from ctypes import byref, c_uint

import pytest
from PIL import Image

from support.c_client import (
    ASK_TIME,
    CONTEXT_FULL,
    ERROR_BUFFER_API,
    ERROR_FILE_API,
    INVALID_ARGUMENT,
    INVALID_STATE,
    TOOLS,
    MediaData,
    MultimodalMessage,
    media,
)

choice = pytest.mark.choice
QUESTION = "Describe this in three words."


def history(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def encoded(data):
    return base64.b64encode(data).decode()


def outcome(llm, status):
    return llm.ok(status).number("GetPromptTokenCount"), tuple(llm.deltas(4))


@pytest.mark.parametrize("kind", ["image", "audio"])
def test_every_way_in_gives_the_same_reply(vlm, image, sound, kind):
    path = image if kind == "image" else sound
    data = path.read_bytes()
    entries = [media(kind, path), media(kind, "ignored.png", data)]
    if kind == "image":
        pixels = Image.open(path)
        entries.append(media(kind, None, pixels.tobytes(), *pixels.size))
    parts = [{"type": kind, "file_path": str(path)}, {"type": kind, "data": encoded(data)}]
    outcomes = {outcome(vlm, vlm.prompt_media(f"<__media__>{QUESTION}", each)) for each in entries}
    outcomes |= {outcome(vlm, vlm.prompt_json(history(part))) for part in parts}
    [(count, _)] = outcomes
    assert count > outcome(vlm, vlm.prompt_json(history()))[0] + 10


@choice
def test_the_older_marker_and_a_size_beside_a_path(vlm, image):
    expected = outcome(vlm, vlm.prompt_media("<__media__>Hi", media(path=image)))
    sized = media(path=image, width=320, height=400)
    assert outcome(vlm, vlm.prompt_media("<__image__>Hi", sized)) == expected


@choice
def test_image_audio_speculation_and_tools_together(vlm, assistant, image, sound):
    parts = {"type": "image", "file_path": str(image)}, {"type": "audio", "file_path": str(sound)}
    vlm.ok(vlm.open_assistant(assistant)).ok(vlm.tools(TOOLS))
    vlm.ok(vlm.prompt_json([*history(*parts), {"role": "assistant", "content": "Yes"}, *ASK_TIME]))
    vlm.deltas()
    assert vlm.response()["tool_calls"][0]["function"]["name"] == "get_time"


def test_media_needs_a_projector(llm, image):
    assert llm.prompt_media("<__media__>", media(path=image)) == INVALID_STATE
    assert llm.prompt_json(history({"type": "image", "file_path": str(image)})) == INVALID_STATE


@choice
def test_capabilities_need_a_projector(llm):
    assert llm.status("GetMultimodalCapabilities", byref(c_uint())) == INVALID_STATE


@pytest.mark.parametrize("kind", ["image", "audio"])
def test_unreadable_media(vlm, kind):
    for part, status in [
        ({"file_path": "missing"}, ERROR_FILE_API),
        ({"data": encoded(b"not media at all")}, ERROR_BUFFER_API),
        ({"data": "QQ"}, INVALID_ARGUMENT),
        ({"data": "Q?=="}, INVALID_ARGUMENT),
    ]:
        assert vlm.prompt_json(history({"type": kind, **part})) == status
    assert vlm.prompt_media("<__media__>", media(kind, "missing")) == ERROR_FILE_API
    assert vlm.prompt_media("<__media__>", media(kind, data=b"not media")) == ERROR_BUFFER_API
    assert vlm.ok(vlm.prompt()).deltas(2)


@choice
def test_bad_entries_are_named(vlm, image, tmp_path):
    (text := tmp_path / "text.png").write_text("not a picture")
    for entry, status in [
        (media(path=text), ERROR_FILE_API),
        (media(data=bytes(11), width=2, height=2), ERROR_BUFFER_API),
        (media(data=bytes(12), width=2), ERROR_BUFFER_API),
        (media("audio", data=bytes(12), width=2, height=2), INVALID_ARGUMENT),
        (media("video", image), INVALID_ARGUMENT),
        (media(), INVALID_ARGUMENT),
        (MediaData(), INVALID_ARGUMENT),
    ]:
        assert vlm.prompt_media("<__media__>" * 2, media(path=image), entry) == status
        assert b"messages[0], media item 1" in vlm.GetErrorDetail()


@choice
def test_markers_and_entries_must_agree(vlm, image):
    entry = media(path=image)
    statuses = {vlm.prompt_media("<__media__>" * count, entry) for count in (0, 2)}
    for entries, count in (None, 1), (ctypes.pointer(entry), 0xCCCCCCCC):
        message = MultimodalMessage(b"user", b"<__media__>", entries, count)
        statuses.add(vlm.SetMultimodalPrompt(byref(message), 1))
    assert statuses == {INVALID_ARGUMENT}


@choice
def test_media_beyond_the_context(vlm, image):
    assert vlm.prompt_media("<__media__>" * 40, *[media(path=image)] * 40) == CONTEXT_FULL
