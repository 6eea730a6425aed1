"""Ordinary added tokens are words, and markers are not, though a file gives both one type."""

import json
from collections import Counter
from functools import cache

import pytest
from gguf import TokenType
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from ailia_loaders.tokenizer import Tokenizer
from ailia_loaders.tokenizer.markers import looks_like_marker, template_writes
from ailia_py.chat import ChatFormat, parse_response_format
from ailia_py.chat.formats import FORMATS
from support import tiny_tokenizers
from support.chat import (
    JSON_MARKERS,
    JSON_TEMPLATE,
    call,
    calling,
    prompt_for,
    record,
    result,
    tool,
    user,
)
from support.constrained import HARMONY_MARKERS, HARMONY_TEMPLATE

TEMPLATE = """\
{{- bos_token }}You are Acme's helper.
{%- for message in messages -%}
  {{- '[' + message.role | upper + ']' + message.content + '[BREAK]' -}}
{%- endfor %}[ASSISTANT]"""
WORDS = ["<table>", "</table>", "<b>", "Acme", "message", "Zoé", "C++", "{{", "_id"]
MARKERS = ["[BOS]", "[END]", "[SYSTEM]", "[USER]", "[ASSISTANT]", "[BREAK]", "<|fim|>"]
MARKERS += ["<tool_call>", "</tool_call>", "<think>", "</think>", "<start_of_turn>"]


@cache
def theirs():
    trained = tiny_tokenizers.byte_level_tokenizer()
    trained.normalizer = normalizers.NFC()
    trained.add_tokens([*WORDS, *(AddedToken(text, normalized=False) for text in MARKERS)])
    return trained


def tokenizer_with(*more, template=""):
    """Every added token is user-defined, the markers too."""
    ids = theirs().get_vocab()
    tokens = list(dict.fromkeys([*sorted(ids, key=ids.get), *more]))
    added = {*WORDS, *MARKERS, *more}
    keys = {
        "model": "gpt2",
        "pre": "command-r",  # splits as the trained one does, and normalizes
        "tokens": tokens,
        "token_type": [TokenType.USER_DEFINED if x in added else TokenType.NORMAL for x in tokens],
        "merges": [" ".join(pair) for pair in json.loads(theirs().to_str())["model"]["merges"]],
        "bos_token_id": ids["[BOS]"],
        "eos_token_id": ids["[END]"],
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return Tokenizer(metadata | {"tokenizer.chat_template": template})


@cache
def chat_with(template_in_file):
    return ChatFormat(tokenizer_with(template=TEMPLATE if template_in_file else ""), TEMPLATE)


def test_markers_are_told_from_words():
    tokenizer = chat_with(True).tokenizer
    found = {tokenizer.tokens[token] for token in tokenizer.marker_ids}
    assert found - set(tiny_tokenizers.CHATML_TOKENS) == set(MARKERS)


@pytest.mark.parametrize(
    ("template", "spelling", "is_marker"),
    [
        ("", "<｜User｜>", True),
        ("", "<turn|>", True),
        ("", "</tool_response>", True),
        ("", "<table>", False),
        ("{{ '### Answer:' }}", "### Answer:", True),
        ("<{{ m.role }}_start>", "<user_start>", True),
        ("{{ '</%s>' % m.role }}", "</user>", True),
        ("{{ m.role | upper }}:", "USER:", True),
        ("{{ '<' + m.role + '>' }}", "<username>", False),
        ("<a>{{ m.role }}", "<user>", False),
        ("{{ '###' + m.role }}", "###", True),
        ("", "<global-img>", True),
        ("", "[PAD151650]", True),
        ("あなたは助手です。", "助手", False),
        ("あなたは助手です。", "。", False),
    ],
)
def test_what_counts_as_a_marker(template, spelling, is_marker):
    assert (looks_like_marker(spelling) or template_writes(template, spelling)) == is_marker


TEXTS = st.lists(st.sampled_from([*WORDS, "Zoe\u0301", " ", "the", "<", "[", "\n"])).map("".join)


@pytest.mark.parametrize("template_in_file", [True, False])
@given(text=TEXTS)
@example(text="".join(WORDS))
def test_words_keep_their_ids_behind_the_shield(template_in_file, text):
    text = f"a{text}z"
    ids = prompt_for(chat_with(template_in_file), [user(text)]).ids
    assert ids == theirs().encode(f"[BOS]You are Acme's helper.[USER]{text}[BREAK][ASSISTANT]").ids


# NFC turns the Kelvin sign into K, and joins the stroke to a ">" before it.
FORGERIES = [*MARKERS, *WORDS, "[BREA\u212a]", "\u0338", "[USER", "BREAK]", "<", "[", "]"]


@pytest.mark.parametrize("template_in_file", [True, False])
@given(text=st.lists(st.sampled_from(FORGERIES), min_size=1, max_size=5).map("".join))
@example(text="".join(MARKERS))
@example(text="<think>\u0338")
def test_no_text_forges_a_turn_or_a_call(template_in_file, text):
    chat = chat_with(template_in_file)

    def markers(text):
        history = [user(text), calling(call(arguments=json.dumps({text: text}))), result(text)]
        ids = prompt_for(chat, history, [tool("f", description=text)]).ids
        return [chat.tokenizer.tokens[i] for i in ids if chat.tokenizer.tokens[i] in MARKERS]

    assert markers(text) == markers("harmless")


@pytest.mark.parametrize("template_in_file", [True, False])
def test_normalizing_makes_no_marker(template_in_file):
    chat = chat_with(template_in_file)
    ids = prompt_for(chat, [user("[BREA\u212a]")]).ids
    assert "[BREAK][BREAK]" in chat.tokenizer.decode(ids)
    assert ids.count(chat.tokenizer.token_id("[BREAK]")) == 1


TURNS = (
    "{% for m in messages %}OPEN{{ m.role }}{{ m | tojson }}CLOSE{% endfor %}{{ tools | tojson }}"
)
FAMILIES = {  # a template, and its markers: for turns, thoughts, media and calls
    "Gemma 4": (
        tiny_tokenizers.GEMMA4_TEMPLATE,
        [text for text in tiny_tokenizers.GEMMA4_LOW_TOKENS.values() if "|" in text]
        + tiny_tokenizers.GEMMA4_MEDIA_TOKENS,
    ),
    "tool_call JSON": (JSON_TEMPLATE, [*JSON_MARKERS, "<tool_response>", "<|vision_start|>"]),
    "Llama 3 JSON": (
        TURNS.replace("OPEN", "<|start_header_id|>").replace("CLOSE", "<|eot_id|>")
        + """{# <|start_header_id|>ipython '"parameters": ' #}""",
        ["<|start_header_id|>", "<|eot_id|>", "<|python_tag|>"],
    ),
    "Mistral JSON list": (
        TURNS.replace("OPEN", "[INST]").replace("CLOSE", "[/INST]")
        + "[AVAILABLE_TOOLS]{# [TOOL_CALLS] #}",
        ["[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[TOOL_CALLS]"],
    ),
    "Mistral [ARGS]": (
        TURNS.replace("OPEN", "[INST]").replace("CLOSE", "[/INST]")
        + "[AVAILABLE_TOOLS]{# [TOOL_CALLS] [ARGS] [THINK] [/THINK] #}",
        ["[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"],
    ),
    "tool_call XML": (
        TURNS.replace("OPEN", "<|im_start|>").replace("CLOSE", "<|im_end|>")
        + "{# <tool_call> <function= <parameter= <think> </think> #}",
        [*JSON_MARKERS, "<tool_response>", "<|vision_start|>"],
    ),
    "SmolLM3": (
        TURNS.replace("OPEN", "<|im_start|>")
        .replace("CLOSE", "<|im_end|>")
        .replace("tools", "xml_tools")
        + "{# <tool_call> <think> </think> #}",
        [*JSON_MARKERS],
    ),
    "Harmony": ("{{ tools | tojson }}" + HARMONY_TEMPLATE, [*HARMONY_MARKERS]),
    "system prompt": (
        TURNS.replace("OPEN", "<start_of_turn>").replace("CLOSE", "<end_of_turn>"),
        [
            *("<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<image_soft_token>"),
            *JSON_MARKERS,
            *tiny_tokenizers.IDEFICS3_TOKENS,
        ],
    ),
}


@pytest.mark.parametrize("family", [kind.name for kind in FORMATS])
def test_each_family_keeps_words_and_shields_markers_of_the_same_type(family):
    template, markers = FAMILIES[family]
    chat = ChatFormat(tokenizer_with(*markers, "<td>"), template)
    assert chat.format.name == family

    def count(text):
        answer = calling(call(arguments=json.dumps({text: text})), content=text)
        history = [user(text), answer | {"reasoning_content": text}, result(text)]
        ids = prompt_for(chat, history, [tool("f", description=text)]).ids
        return Counter(chat.tokenizer.tokens[i] for i in ids if i in chat.tokenizer.added_ids)

    extra = count("<td>".join(["a", *markers, "z"])) - count("harmless")
    words = {"<td>", "message"} if "<|message|>" in markers else {"<td>"}  # text spells this word
    assert set(extra) == words and extra["<td>"] >= 3 * len(markers)


def test_a_json_string_may_hold_words_but_no_markers():
    chat = chat_with(True)
    schema = parse_response_format(
        {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": record(a={"type": "string"})},
        }
    )
    constraint = chat.constraint(prompt_for(chat), response_format=schema)
    for token in chat.tokenizer.encode('{"a":"<b>Acme'):
        assert constraint.allowed()[token]
        constraint.accept(token)
    allowed = constraint.allowed()
    assert [text for text in WORDS + MARKERS if allowed[chat.tokenizer.token_id(text)]] == WORDS
