"""Images and audio."""

import base64
import ctypes
from collections.abc import Callable
from ctypes import byref, c_uint
from pathlib import Path
from typing import Any

from PIL import Image

from ailia_py.testing.conformance.checks import Kind, check, holds, same
from ailia_py.testing.conformance.client import (
    ASK_TIME,
    CONTEXT_FULL,
    ERROR_BUFFER_API,
    ERROR_FILE_API,
    INVALID_ARGUMENT,
    INVALID_STATE,
    TOOLS,
    Client,
    MediaData,
    MultimodalMessage,
    media,
)
from ailia_py.testing.conformance.fixtures import Model

QUESTION = "Describe this in three words."


def history(*parts: dict[str, str]) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def encoded(data: bytes) -> str:
    return base64.b64encode(data).decode()


def outcome(llm: Client, status: int) -> tuple[int, tuple[bytes, ...]]:
    return llm.ok(status).number("GetPromptTokenCount"), tuple(llm.deltas(4))


@check(Kind.DOCUMENTED, kind=["image", "audio"])
def every_way_in_gives_the_same_reply(
    vlm: Client, sample: Callable[[str], Path], kind: str
) -> None:
    path = sample(kind)
    data = path.read_bytes()
    entries = [media(kind, path), media(kind, "ignored.png", data)]
    if kind == "image":
        pixels = Image.open(path)
        entries.append(media(kind, None, pixels.tobytes(), *pixels.size))
    parts = [{"type": kind, "file_path": str(path)}, {"type": kind, "data": encoded(data)}]
    outcomes = {outcome(vlm, vlm.prompt_media(f"<__media__>{QUESTION}", each)) for each in entries}
    outcomes |= {outcome(vlm, vlm.prompt_json(history(part))) for part in parts}
    same(*outcomes)
    count, _ = outcomes.pop()
    holds(count > outcome(vlm, vlm.prompt_json(history()))[0] + 10)


@check(Kind.CHOICE)
def the_older_marker_and_a_size_beside_a_path(vlm: Client, image: Path) -> None:
    expected = outcome(vlm, vlm.prompt_media("<__media__>Hi", media(path=image)))
    sized = media(path=image, width=320, height=400)
    same(outcome(vlm, vlm.prompt_media("<__image__>Hi", sized)), expected)


@check(Kind.CHOICE)
def image_audio_speculation_and_tools_together(
    vlm: Client, model: Model, assistant: Path, image: Path, sound: Path
) -> None:
    parts = {"type": "image", "file_path": str(image)}, {"type": "audio", "file_path": str(sound)}
    vlm.ok(vlm.open_assistant(assistant)).ok(vlm.tools(TOOLS))
    vlm.ok(vlm.prompt_json([*history(*parts), {"role": "assistant", "content": "Yes"}, *ASK_TIME]))
    model.whole_reply(vlm)
    model.should("tool_calls" in vlm.response(), "call the tool")
    same(vlm.response()["tool_calls"][0]["function"]["name"], "get_time")


@check(Kind.DOCUMENTED)
def media_needs_a_projector(llm: Client, folder: Path) -> None:
    Image.new("RGB", (64, 64)).save(image := folder / "black.png")
    same(llm.prompt_media("<__media__>", media(path=image)), INVALID_STATE)
    same(llm.prompt_json(history({"type": "image", "file_path": str(image)})), INVALID_STATE)


@check(Kind.CHOICE)
def capabilities_need_a_projector(llm: Client) -> None:
    same(llm.status("GetMultimodalCapabilities", byref(c_uint())), INVALID_STATE)


@check(Kind.DOCUMENTED, kind=["image", "audio"])
def unreadable_media(vlm: Client, model: Model, kind: str) -> None:
    model.need_encoder(kind)
    for part, status in [
        ({"file_path": "missing"}, ERROR_FILE_API),
        ({"data": encoded(b"not media at all")}, ERROR_BUFFER_API),
        ({"data": "QQ"}, INVALID_ARGUMENT),
        ({"data": "Q?=="}, INVALID_ARGUMENT),
    ]:
        same(vlm.prompt_json(history({"type": kind, **part})), status)
    same(vlm.prompt_media("<__media__>", media(kind, "missing")), ERROR_FILE_API)
    same(vlm.prompt_media("<__media__>", media(kind, data=b"not media")), ERROR_BUFFER_API)
    holds(vlm.ok(vlm.prompt()).deltas(2))


@check(Kind.CHOICE)
def bad_entries_are_named(vlm: Client, image: Path, folder: Path) -> None:
    (text := folder / "text.png").write_text("not a picture")
    for entry, status in [
        (media(path=text), ERROR_FILE_API),
        (media(data=bytes(11), width=2, height=2), ERROR_BUFFER_API),
        (media(data=bytes(12), width=2), ERROR_BUFFER_API),
        (media("audio", data=bytes(12), width=2, height=2), INVALID_ARGUMENT),
        (media("video", image), INVALID_ARGUMENT),
        (media(), INVALID_ARGUMENT),
        (MediaData(), INVALID_ARGUMENT),
    ]:
        same(vlm.prompt_media("<__media__>" * 2, media(path=image), entry), status)
        holds(b"messages[0], media item 1" in vlm.GetErrorDetail())


@check(Kind.CHOICE)
def markers_and_entries_must_agree(vlm: Client, image: Path) -> None:
    entry = media(path=image)
    statuses = {vlm.prompt_media("<__media__>" * count, entry) for count in (0, 2)}
    for entries, count in (None, 1), (ctypes.pointer(entry), 0xCCCCCCCC):
        message = MultimodalMessage(b"user", b"<__media__>", entries, count)
        statuses.add(vlm.SetMultimodalPrompt(byref(message), 1))
    same(statuses, {INVALID_ARGUMENT})


@check(Kind.CHOICE)
def media_beyond_the_context(vlm: Client, image: Path) -> None:
    def prompt(count: int) -> int:
        return vlm.prompt_media("<__media__>" * count, *[media(path=image)] * count)

    plain, with_one = (vlm.ok(prompt(count)).number("GetPromptTokenCount") for count in (0, 1))
    same(prompt(2 * vlm.number("GetContextSize") // (with_one - plain)), CONTEXT_FULL)
