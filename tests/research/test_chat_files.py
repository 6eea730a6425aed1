"""Files of chats, as data sets and editors have them."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ailia_py
from ailia_loaders.media import open_image
from ailia_py.errors import AiliaError, InvalidInputError
from ailia_py.research.training import label_chats
from ailia_py.research.training.chat_files import read_entries
from ailia_py.research.training.layouts import read_chat
from support.chat import call, calling, result, tool, user
from support.tiny import tiny_llama

ANSWER = {"role": "assistant", "content": "B"}
CHAT = {"messages": [user("A\u2028é"), ANSWER]}
LINE = json.dumps(CHAT, ensure_ascii=False)


def outline(value, folder=None):
    return [
        (turn.message.role, *turn.message.parts, *(["learned"] if turn.trained else []))
        for turn in read_chat(value, folder).turns
    ]


def shared_gpt(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


@pytest.mark.parametrize(
    ("data", "lines"),
    [
        (f"{LINE}\n{LINE}".encode(), [1, 2]),
        (f"\ufeff\r\n{LINE}\r\n  \r\n\ufeff{LINE}\r\n".encode(), [2, 4]),
        (f"{LINE}\n{LINE}\n".encode("utf-16"), [1, 2]),
        (f"[\n{LINE},\n{LINE}\n]\n".encode(), [2, 3]),
        (f"[{LINE},\n {LINE}]".encode(), [1, 2]),
        (f"[{LINE}, {LINE}]".encode(), ["1, chat 1", "1, chat 2"]),
        (json.dumps([CHAT, CHAT], indent=1).encode(), [2, 14]),
        ((json.dumps(CHAT, indent=1) + "\n").encode() * 2, [1, 13]),
        (json.dumps(CHAT["messages"]).encode(), [1]),
        (json.dumps(CHAT["messages"], indent=1).encode(), [2]),
        ((json.dumps(CHAT["messages"], indent=1) + "\n").encode() * 2, [1, 11]),
        ("\n".join(map(json.dumps, CHAT["messages"])).encode(), [1]),
    ],
)
def test_every_way_of_saving_gives_the_same_chats(tmp_path, data, lines):
    (tmp_path / "c.json").write_bytes(data)
    entries = read_entries(tmp_path / "c.json")
    assert [entry.where for entry in entries] == [f"c.json, line {line}" for line in lines]
    assert [outline(entry.value) for entry in entries] == [outline(CHAT)] * len(lines)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b" \n", "no chat in"),
        (f"{LINE}\n".encode() + b'"caf\xe9"', r"not UTF-8 text \(line 2"),
        (f"[\n{LINE},\n{LINE}".encode(), "cut short"),
        (f"[\n{LINE},\n{LINE[:-3]}\n]".encode(), "begins on line 3"),
    ],
)
def test_a_broken_file_is_refused(tmp_path, data, complaint):
    (tmp_path / "c.json").write_bytes(data)
    with pytest.raises(InvalidInputError, match=complaint):
        read_entries(tmp_path / "c.json")


def test_every_bad_line_is_named_and_none_is_skipped_unasked(tmp_path):
    model, path = ailia_py.load_model(tiny_llama().gguf()), tmp_path / "c.jsonl"
    lines = [LINE[:-1], LINE, '{"text": "A"}', "", LINE.replace("assistant", "robot"), LINE]
    path.write_text("\n".join(lines), "utf-8")
    named = r"(?s)line 1: .*JSON.*line 3: .*\['text'\].*line 5: messages\[1\].role.*--skip-bad"
    with pytest.raises(InvalidInputError, match=named):
        label_chats(model, path)
    with pytest.warns(UserWarning) as warned:
        examples = label_chats(model, path, skip_bad=True)
    assert [str(each.message).split(":")[0] for each in warned] == [
        f"left out c.jsonl, line {line}" for line in (1, 3, 5)
    ]
    assert [example.where for example in examples] == ["c.jsonl, line 2", "c.jsonl, line 6"]
    with pytest.raises(InvalidInputError, match="And 2 more"):
        label_chats(model, [{}] * 7, skip_bad=True)


@pytest.mark.parametrize(
    "chat",
    [
        {"system": "S", "messages": [user("A\n\nC"), ANSWER], "tools": None, "images": None},
        {
            "system": "S",
            "messages": [{"role": "developer", "content": "S"}, user("A\n\nC"), ANSWER],
        },
        shared_gpt(("system", "S"), ("Human", "A\n\nC"), ("gpt", "B")),
        {"system": "S", "instruction": "A", "input": "C", "output": "B"},
        {"system": "S", "instruction": "A", "context": "C", "response": "B"},
        {"system_prompt": "S", "question": "A\n\nC", "context": "", "answer": "B"},
        {"system": "S", "prompt": [user("A\n\nC")], "completion": [ANSWER]},
        {"system": "S", "messages": [user("A\n\nC")], "response": "B"},
        {"system": "S", "input": "A\n\nC", "output": [ANSWER]},
        {"system": "S", "prompt": "A\n\nC", "question": "A\n\nC", "query": "", "answer": "B"},
    ],
)
def test_layouts_that_mean_the_same(chat):
    assert outline(chat) == [("system", "S"), ("user", "A\n\nC"), ("assistant", "B", "learned")]


def test_an_exchange_loses_neither_a_question_nor_a_thought():
    with pytest.raises(InvalidInputError, match="both `instruction` and `question`"):
        read_chat({"instruction": "Be brief.", "question": "Why?", "answer": "B"}, None)
    with pytest.raises(InvalidInputError, match="both `prompt` and `instruction`"):
        read_chat({"instruction": "A", "output": "B", "prompt": "Q: A\nA: B"}, None)
    for asked in ({"question": "A", "history": [["C", "D"]]}, {"messages": [user("A")]}):
        chat = read_chat(asked | {"reasoning": "T", "thinking": True, "answer": "B"}, None)
        *earlier, last = (turn.message.reasoning for turn in chat.turns)
        assert (last, any(earlier)) == ("T", False)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('prompt,completion\nA,"{""b"": 1}"\n', "^held is not JSON; save its chats as JSONL"),
        ('[\n  {"prompt": }\n]', "^held: the chat that begins on line 2"),
        ("[\n  {},\n", "^held ends inside"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(text, cause, tmp_path):
    (tmp_path / "held").write_text(text, "utf-8")
    with pytest.raises(InvalidInputError, match=cause):
        read_entries(tmp_path / "held")


def test_what_is_learned():
    def learned(chat):
        return [turn.trained for turn in read_chat(chat, None).turns]

    flags = [{"weight": 0}, {"weight": 1}, {"train": False}, {"weight": None}]
    assert learned([ANSWER | flag for flag in flags]) == [False, True, False, True]
    assert learned({"prompt": [ANSWER, user("A")], "completion": "B"}) == [False, False, True]
    assert learned({"history": [["A", "B"]], "query": "C", "answer": 4}) == [False, True] * 2


FUNCTION = {"name": "f", "arguments": {"x": 1}}


@pytest.mark.parametrize(
    "chat",
    [
        {"messages": [calling(call("f", '{"x": 1}', "z")), result('{"y": 2}', "z")]},
        {"messages": [calling(FUNCTION), {"role": "tool", "name": "f", "content": {"y": 2}}]},
        {"messages": [calling(call("f", {"x": 1}, "z")), {"role": "tool", "content": '{"y": 2}'}]},
        shared_gpt(("function_call", json.dumps(FUNCTION)), ("observation", '{"y": 2}')),
        {
            "messages": [
                {"role": "assistant", "content": None, "function_call": FUNCTION},
                {"role": "function", "name": "f", "content": '{"y": 2}'},
            ]
        },
    ],
)
@pytest.mark.parametrize("tools", [{"tools": [tool("f")]}, {"functions": '[{"name": "f"}]'}])
def test_calls_and_their_results(chat, tools):
    read = read_chat(chat | tools, None)
    asking, answering = (turn.message for turn in read.turns)
    [made] = asking.tool_calls
    assert (made.name, made.arguments, answering.text) == ("f", '{"x": 1}', '{"y": 2}')
    assert answering.tool_call_id == made.id != ""
    assert [each.definition for each in read.tools] == [{"name": "f"}]


def test_a_reply_that_was_logged_in_pieces_is_one():
    pieces = [calling(call("f", id="")), calling(call("g", id="")), ANSWER]
    results = [result("2", "", name="g"), result("1", "")]
    reply, *answers = (turn.message for turn in read_chat([*pieces, *results], None).turns)
    names = {each.id: each.name for each in reply.tool_calls}
    assert reply.text == "B" and [names[each.tool_call_id] for each in answers] == ["g", "f"]


@pytest.fixture
def picture(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (8, 6), "red").save(tmp_path / "in" / "a b.png")
    return tmp_path / "in" / "a b.png"


def test_a_picture_in_every_layout(picture, tmp_path):
    name, text = "in/a b.png", {"type": "text", "text": "A", "index": None}
    data = base64.b64encode(picture.read_bytes()).decode()
    parts = [
        {"type": "image", "file_path": name},
        {"type": "image", "image": str(picture), "text": None},
        {"type": "image", "url": picture.as_uri()},
        {"type": "image", "data": data},
        {"type": "image_url", "image_url": {"url": name}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    ]
    chats = [
        *([user([part, text])] for part in parts),
        {"messages": [user([{"type": "image", "text": None}, text])], "images": [name]},
        {"messages": [user("A")], "images": [{"path": "gone.png", "bytes": data}]},
        shared_gpt(("human", "<image>\nA")) | {"image": name},
        [user("A") | {"images": [data]}],
        [user("<__media__>A") | {"media_data": [{"media_type": "image", "file_path": name}]}],
    ]
    for chat in chats:
        assert outline(chat, tmp_path) == [("user", open_image(picture), "A")], chat
    assert outline([user("Is <image> SVG?")]) == [("user", "Is <image> SVG?")]


@pytest.mark.parametrize(
    ("chat", "complaint"),
    [
        ("Hello", "not a string"),
        ({"prompt": "A", "chosen": "B", "rejected": "C"}, "preference pair"),
        ({"prompt": "A", "completion": "B", "label": False}, "an answer to avoid"),
        ([{"role": "user", "utterance": "A"}], r"messages\[0\].content is missing"),
        ([calling(call()), ANSWER], r"messages\[1\] follows a call to 'f' that has no result"),
        ([user("A"), ANSWER | {"weight": 0.5}], r"messages\[1\].weight must be 0 or 1"),
        ([calling(call(id="a")), result("1", "b")], r"messages\[1\] .* answers no call"),
        ({"messages": [user("<image><image>")], "image": "in/a b.png"}, "none is left"),
        ({"messages": [user("<image>")], "images": ["in/a b.png"] * 2}, "places for 1"),
        ({"messages": [user("A")], "image": "b.png"}, "cannot read the image file"),
        ({"messages": [user("A")], "image": "https://example.com/a.png"}, "never fetched"),
        ([user("A") | {"media_data": 1.5}], r"messages\[0\].content\[0\]"),
        ({"messages": [user("A")], "videos": ["a.mp4"]}, "has a video"),
        ([user([{"type": "file", "file": {}}])], r"content\[0\].type is 'file'"),
    ],
)
def test_what_is_unclear_is_refused(picture, tmp_path, chat, complaint):
    with pytest.raises(AiliaError, match=complaint):
        read_chat(chat, tmp_path)


KEYS = """messages role content from value tool_calls function name arguments type text image images
media_data weight tools prompt completion history system user assistant tool id path function_call
media_type chat_template_kwargs thinking <image> data"""
WORDS = st.sampled_from(KEYS.split())
VALUES = st.recursive(
    WORDS | st.sampled_from([None, 0, 1.5, True, ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = st.dictionaries(WORDS, VALUES, max_size=2)


@settings(max_examples=40)
@given(FIELDS, st.sampled_from(["user", "assistant", "tool", "function_call"]), FIELDS)
def test_any_json_is_a_chat_or_an_error_of_ours(tmp_path, outer, role, inner):
    try:
        chat = read_chat({"messages": [{"role": role, "content": "A"} | inner]} | outer, tmp_path)
    except AiliaError:
        return
    assert chat.turns
