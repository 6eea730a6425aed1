import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ailia_loaders.media import open_image
from ailia_py.chat import message_from_struct, messages_from_json
from ailia_py.errors import (
    AiliaError,
    FileAccessError,
    InvalidInputError,
    MediaBufferError,
    StateError,
)
from support.chat import call, calling, result, user


def png(colour="red"):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 3), colour).save(buffer, "PNG")
    return buffer.getvalue()


def image(**source):
    return [user([{"type": "image", **source}])]


def test_each_marker_takes_the_next_media_entry():
    red, blue = open_image(png()), open_image(png("blue"))
    message = message_from_struct("user", "<__media__>or<__image__>?", [red, blue])
    assert message.parts == (red, "or", blue, "?")
    assert message.parse_special


def test_struct_mistakes():
    with pytest.raises(InvalidInputError, match=r"messages\[3\] has 1 .* 0 media"):
        message_from_struct("user", "<__media__>", index=3)
    with pytest.raises(InvalidInputError, match="robot"):
        message_from_struct("robot", "Hi")
    with pytest.raises(StateError):
        message_from_struct("tool", "12")


REFUSED = [
    ("[", "not valid JSON"),
    ("{}", "must be an array"),
    ("[]", "must not be empty"),
    ('[{"role": "user", "content": NaN}]', "NaN"),
    ("[" * 65 + "]" * 65, "deeper than 64"),
    ("[" * 100_000, "deeper than 64"),
    ('[{"role": "user", "content": "\\ud800"}]', r"\[0\].content holds a lone surrogate"),
    ([user("a")] * 20_001, "20,000"),
    (["Hi"], r"messages\[0\] must be an object"),
    ([{"content": "Hi"}], "role is missing"),
    ([{"role": "developer"}], "role is 'developer'"),
    ([user(7)], "content must be a string, not a number"),
    ([{"role": "system", "content": []}], "content must be a string"),
    ([user([{"type": "video"}])], r"content\[0\].type is 'video'"),
    ([user([{"type": "text"}])], r"content\[0\].text is missing"),
    (image(), "exactly one"),
    (image(data="AAAA", file_path="a.png"), "exactly one"),
    (image(file_path=3), "file_path must be a string"),
    (image(data=[1, 2]), "must be a Base64 string"),
    (image(data="QQ"), "Base64"),
    (image(data="Q-_Q"), "Base64"),
    (image(data="あ"), "Base64"),
    (image(data="data:image/png;base64,QQ=="), "URL"),
    ([calling(call() | {"type": "code"})], "type must be 'function'"),
    ([calling(call(id=""))], "id must not be empty"),
    ([calling(call(name=""))], "name must not be empty"),
    ([calling(call(), call())], r"tool_calls\[1\].id 'call_0' is repeated"),
    ([calling(call(arguments={}))], "arguments must be a string"),
    ([calling(call(arguments='{"a":'))], "arguments is not valid JSON"),
    ([calling(call(arguments="[]"))], "must hold a JSON object"),
    ([calling(call(arguments='{"a": Infinity}'))], "Infinity"),
    ([calling(call(arguments='{"a": "\\udc00"}'))], "lone surrogate"),
    ([calling(call()), result(None)], "content must be a string"),
    ([calling(call()), {"role": "tool", "content": ""}], "tool_call_id is missing"),
    ([calling(call()), result("", id="x")], "matches no call"),
    ([calling(call()), user("Well?"), result("")], r"messages\[2\].* matches no call"),
    ([calling(call()), result(""), result("")], "already answered"),
    ([calling(call()), result("", name="g")], "the call was to 'f'"),
]


@pytest.mark.parametrize(("history", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refused_histories_name_the_cause(history, cause):
    with pytest.raises(InvalidInputError, match=cause):
        messages_from_json(history)


def test_accepted_history():
    history = [
        {"role": "system", "content": None, "unknown": 1},
        user("\ud83d\ude00 <__media__>"),
        calling(call(id="a"), call("g", id="b"), content=None) | {"reasoning_content": "Hm"},
        result("2", id="b", name="g"),
        result("1", id="a"),
        calling(call(id="a")),
    ]
    messages = messages_from_json(history)
    assert messages == messages_from_json("\ufeff" + json.dumps(history))
    assert messages[1].parts == ("😀 <__media__>",)
    assert messages[2].to_json() == history[2] | {"content": ""}


def test_every_source_of_a_picture_gives_the_same_pixels(tmp_path):
    (path := tmp_path / "赤 red.png").write_bytes(png())
    sources = [{"file_path": str(path)}, {"file_path": path}, {"data": path}, {"data": png()}]
    sources += [{"data": base64.b64encode(png()).decode()}, {"data": Image.open(path)}]
    for source in sources:
        (media,) = messages_from_json(image(**source))[0].media
        assert media.decode().tobytes() == b"\xff\0\0" * 12
    sound = [user([{"type": "audio", "data": (np.zeros(800, np.float32), 8000)}])]
    assert messages_from_json(sound)[0].media[0].kind == "audio"


def test_media_errors_keep_their_class_and_gain_the_place(tmp_path):
    with pytest.raises(FileAccessError, match=r"messages\[0\].content\[0\].*gone.png"):
        messages_from_json(image(file_path=str(tmp_path / "gone.png")))
    with pytest.raises(MediaBufferError, match=r"messages\[0\].content\[0\]"):
        messages_from_json(image(data="AAAA"))


def test_the_switches_for_a_server(tmp_path):
    for source in ({"file_path": "a.png"}, {"data": tmp_path}):
        with pytest.raises(InvalidInputError, match="local files"):
            messages_from_json(image(**source), allow_paths=False)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    history = [{"role": "developer", "content": parts}, calling(call()), result(parts)]
    system, _, answer = messages_from_json(history, openai=True)
    assert (system.role, system.text, answer.text) == ("system", "a\nb", "a\nb")


KEYS = st.sampled_from(["role", "content", "type", "text", "tool_calls", "function", "id", "data"])
WORDS = st.sampled_from(["user", "assistant", "tool", "text", "image", "function", "{}", None, 1])


@given(st.recursive(WORDS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner)), WORDS)
def test_any_json_is_read_or_refused_cleanly(value, role):
    history = [{"role": role, "content": value, "tool_calls": value}]
    try:
        assert messages_from_json(history)[0].role == role
    except AiliaError as error:
        assert "messages[0]" in str(error)
