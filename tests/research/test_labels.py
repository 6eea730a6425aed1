"""Labels are what the model must generate behind the runtime's own prompt for each reply."""

import itertools
import json
import re
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ailia_py
from ailia_py.chat import ChatFormat, messages_from_json, parse_tools
from ailia_py.errors import InvalidInputError, UnsupportedError
from ailia_py.research.training import label_chats
from support import tiny_tokenizers
from support.chat import (
    GEMMA_REVISIONS,
    JSON_MARKERS,
    byte_level,
    call,
    calling,
    real_gemma,
    record,
    result,
    tiny_chat,
    tokenizer_from,
    tool,
    user,
)
from support.constrained import chat_of
from support.templates import KINDS, chat_of_kind
from support.tiny import tiny_gemma4

TOOLS = [tool("weather", record(city={"type": "string"}), description="Today's.")]
OSLO, ROME = (call("weather", json.dumps({"city": x}), id=x) for x in ("Oslo", "Rome"))
# Like Qwen 3's: it keeps thoughts only since the last question, and opens an empty one if told to.
FORGETFUL = """\
{%- set last = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}<|im_start|>{{ m.role + '\n' }}
{%- if m.reasoning_content and loop.index > last.question %}
{{- '<think>\n' + m.reasoning_content + '\n</think>\n' }}{% endif %}
{{- m.content }}<|im_end|>{% endfor %}
{%- if add_generation_prompt %}
{{- '<|im_start|>assistant\n' + (OPENING if enable_thinking else '<think>\n\n</think>\n') }}
{%- endif %}"""


def said(content, thought=None, **more):
    return {"role": "assistant", "content": content, "reasoning_content": thought, **more}


def label(chat, messages, **options):
    config = SimpleNamespace(context_length=4096)
    model = SimpleNamespace(tokenizer=chat.tokenizer, path=Path("tiny.gguf"), config=config)
    return label_chats(model, [messages], chat_template=chat.template, **options)


def replies_in(examples):
    """For each run of labels: the ids before it, and the labels."""
    for example in examples:
        assert len(example.labels) == len(example.input_ids)
        places = range(len(example.labels))
        for is_label, run in itertools.groupby(places, lambda i, x=example: x.labels[i] != -100):
            start, *rest = run
            if is_label:
                span = slice(start, start + 1 + len(rest))
                assert example.labels[span] == example.input_ids[span]
                yield example.input_ids[:start], example.labels[span]


def learned(chat, messages, **options):
    replies = replies_in(label(chat, messages, **options))
    return [chat.tokenizer.decode(ids, special=True) for _, ids in replies]


def check_against_the_runtime(chat, history, tools=(), thinking=False):
    """Each reply stands behind its prompt, is allowed by its grammar, and is read back whole."""
    shown = history if thinking else [each | {"reasoning_content": None} for each in history]
    messages = messages_from_json(shown, openai=True)
    places = [i for i, message in enumerate(messages) if message.role == "assistant"]
    found = replies_in(label(chat, history, tools=tools, thinking=thinking))
    for place, (before, ids) in zip(places, found, strict=True):
        prompt = chat.prompt(messages[:place], parse_tools(tools), thinking)
        assert before == prompt.ids
        stops = chat.tokenizer.stop_ids
        assert ids[-1] in stops and not stops.intersection(ids[:-1])
        parser, constraint = chat.parser(prompt), chat.constraint(prompt)
        for token in ids:
            assert (allowed := constraint.allowed()) is None or allowed[token]
            constraint.accept(token)
            parser.feed(token)
        parser.finish()
        read, wanted = parser.reply(), messages[place]
        assert read.text.strip() == wanted.text.strip()
        assert read.reasoning == wanted.reasoning.strip()
        assert [(x.name, json.loads(x.arguments)) for x in read.tool_calls] == [
            (x.name, json.loads(x.arguments)) for x in wanted.tool_calls
        ]


ROUND = [
    {"role": "system", "content": "Be brief."},
    user("Hi"),
    said("Hello.", "Greet."),
    user("Weather?"),
    calling(OSLO) | {"reasoning_content": "Look."},
    result("rain", "Oslo"),
    said("Rain.", "Tell."),
]


def test_a_plain_chat_is_one_example_with_every_reply_and_its_end():
    chat, history = tiny_chat("system"), [user("Hi"), said("Hello."), user("Who?"), said("Me.")]
    [example] = label(chat, [*history, user("Bye")])
    assert chat.tokenizer.decode(example.input_ids, special=True) == (
        "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello.<|im_end|>\n"
        "<|im_start|>user\nWho?<|im_end|>\n<|im_start|>assistant\nMe.<|im_end|>"
    )
    assert learned(chat, history) == ["Hello.<|im_end|>", "Me.<|im_end|>"]
    history[1] |= {"weight": 0}
    assert learned(chat, history) == ["Me.<|im_end|>"]
    assert learned(chat, [said("Welcome.")]) == ["Welcome.<|im_end|>"]


@pytest.mark.parametrize(
    ("opening", "start"), [("''", "<think>\n"), ("'<think>\\n'", ""), ("'<think>'", "\n")]
)
def test_a_template_that_drops_earlier_thoughts_gives_an_example_for_each_reply(opening, start):
    chat = ChatFormat(byte_level(JSON_MARKERS), FORGETFUL.replace("OPENING", opening))
    history = [user("A"), said("B", "Hm."), user("C"), said("D"), user("E"), said("F", "So.")]
    assert learned(chat, history) == [
        f"{start}Hm.\n</think>\nB<|im_end|>",
        "D<|im_end|>",
        f"{start}So.\n</think>\nF<|im_end|>",
    ]
    texts = [chat.tokenizer.decode(x.input_ids, special=True) for x in label(chat, history)]
    assert ["Hm." in text for text in texts] == [True, False, False]
    assert texts[1].endswith("assistant\n<think>\n\n</think>\nD<|im_end|>")
    for thinking in (False, True):
        check_against_the_runtime(chat, history, thinking=thinking)


def test_a_thought_in_the_text_is_written_in_the_model_s_own_way():
    history = [user("A"), said("<think>\nHm.\n</think>\n\nB")]
    assert learned(tiny_chat("gemma"), history) == ["<|channel>thought\nHm.\n<channel|>B<turn|>"]
    assert learned(tiny_chat("gemma"), history, thinking=False) == ["B<turn|>"]
    assert learned(tiny_chat("system"), history) == [history[1]["content"] + "<|im_end|>"]


def test_thinking_holds_for_a_whole_round_of_calls():
    chat = tiny_chat("gemma")
    history = [user("A"), said("B"), *ROUND[3:6], said("Rain.")]
    first, second = (
        chat.tokenizer.decode(x.input_ids, True) for x in label(chat, history, tools=TOOLS)
    )
    assert "<|think|>" not in first and "<|think|>" in second and second.endswith("Rain.<turn|>")


NO_READABLE_CALL = {
    *("last message only", "counted rounds", "tools in the first turn", "calls without results")
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_round_with_a_call_on_every_kind_of_template(kind):
    chat = chat_of_kind(kind)
    if kind in NO_READABLE_CALL:
        check_against_the_runtime(chat, ROUND[:3], TOOLS)
        with pytest.raises(InvalidInputError, match="cannot write it as one reply"):
            label(chat, ROUND, tools=TOOLS, thinking=False)
    else:
        check_against_the_runtime(chat, ROUND, TOOLS, thinking=kind in ("json", "gemma"))


def test_parallel_calls_become_a_reply_each_where_a_call_ends_the_reply():
    history = [user("Both?"), calling(OSLO, ROME), result("sun", "Rome"), result("rain", "Oslo")]
    chat = chat_of("harmony")
    (_, first), (before, second) = replies_in(label(chat, history, tools=TOOLS))
    assert [chat.tokenizer.decode(ids, special=True) for ids in (first, second)] == [
        f' to=functions.weather<|message|>{{"city": "{city}"}}<|call|>' for city in ("Oslo", "Rome")
    ]
    assert "rain" in (text := chat.tokenizer.decode(before)) and "sun" not in text
    with pytest.raises(InvalidInputError, match="one call at a time"):
        label(chat, history[:2], tools=TOOLS)


def test_a_reply_gets_no_space_that_the_template_does_not_write():
    trained = tiny_tokenizers.gemma4_tokenizer()
    chat = ChatFormat(
        tokenizer_from(trained, "llama", "<bos>", "<eos>"),
        "{% for m in messages %}{{ m.role }}={{ m.content }}<eos>{% endfor %}"
        "{{ 'assistant=' if add_generation_prompt }}",
    )
    [(_, ids)] = replies_in(label(chat, [user("A"), said("image")]))
    assert b"".join(map(chat.tokenizer.token_bytes, ids)) == b"image"


PIECES = ["a", " b", "\n", "é", "世界", "<|im_end|>", "<turn|>", "<|im_", "</think>", "{{", "12"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).filter(str.strip)


@settings(max_examples=6)
@given(
    st.sampled_from(["json", "gemma"]),
    st.lists(st.tuples(TEXTS, TEXTS, TEXTS), min_size=1, max_size=3),
)
def test_any_text_stays_text(kind, exchanges):
    history = [turn for q, a, thought in exchanges for turn in (user(q), said(a, thought))]
    check_against_the_runtime(tiny_chat(kind), history, thinking=True)


@pytest.mark.parametrize(
    ("reply", "complaint"),
    [
        (said(" "), "no text and no call"),
        (said("B", "Hm."), "turn thinking off"),
        (calling(call("wether")), "'wether', which is not among the tools"),
        (calling(call("weather", '{"city": "Os')), "not valid JSON"),
        (calling(call("weather", "[1]")), "no JSON object"),
        (said('<tool_call>{"name": "weather"}</tool_call>'), "would be read as"),
    ],
)
def test_a_reply_that_the_model_could_not_give_is_refused(reply, complaint):
    with pytest.raises(InvalidInputError, match=rf"chats\[0\]: messages\[1\]: .*{complaint}"):
        label(tiny_chat("system"), [user("A"), reply], tools=TOOLS)


def test_nothing_is_cut_or_left_without_a_word():
    chat, history = tiny_chat("system"), [user("A"), said("B")]
    [example] = label(chat, history)
    assert label(chat, history, n_ctx=len(example.input_ids)) == [example]
    with pytest.raises(InvalidInputError, match=f"has {len(example.input_ids)} tokens"):
        label(chat, history, n_ctx=len(example.input_ids) - 1)
    with pytest.raises(InvalidInputError, match="no reply of the assistant's"):
        label(chat, history[:1])
    with pytest.raises(InvalidInputError, match="has no `tools`"):
        label(chat, [user("A"), calling(OSLO)])
    with pytest.raises(UnsupportedError, match="no way of writing a thought"):
        label(chat, history, thinking=True)


def test_media_stand_where_the_runtime_puts_them(media_messages):
    tiny = tiny_gemma4()
    model, projector = ailia_py.load_model(tiny.gguf()), ailia_py.load_projector(tiny.mmproj())
    history = [*media_messages, said("Noise."), user("Sure?"), said("Yes.")]
    [example] = label_chats(model, history, projector)
    prompt = ailia_py.Engine(model, projector).prompt(messages_from_json(history[:3]))
    assert [before for before, _ in replies_in([example])][1] == prompt.ids
    assert example.media == [placed.media for placed in prompt.media] and len(example.media) == 2
    with pytest.raises(InvalidInputError, match="needs a multimodal projector"):
        label_chats(model, history)


@pytest.mark.slow
@pytest.mark.parametrize("revision", GEMMA_REVISIONS)
def test_gemma_4_s_own_templates(shared, revision):
    chat = real_gemma(shared, revision)
    history = [*ROUND[:6], calling(ROME, content="Wait."), result("sun", "Rome"), ROUND[6]]
    for thinking in (False, True):
        check_against_the_runtime(chat, history, TOOLS, thinking)
    assert learned(chat, history, tools=TOOLS, thinking=False) == [
        "Hello.<turn|>",
        '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|><|tool_response>',
        'Wait.<|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|><|tool_response>',
        "Rain.<turn|>",
    ]


MARKER = r'<\|[\w"]+\|?>|<\w+\|>|</?think>|</?tool_call>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]'


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("gemma3", "gemma4_v5", "gptoss", "lfm2", "llama3_1", "mistral_nemo", "phi3_5", "phi4"),
        *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "smollm2", "smollm3"),
    ],
)
def test_published_templates_against_transformers(name):
    """transformers writes a last reply in full, so each example must be the start of its text."""
    if (trl := find_spec("trl")) is None:
        pytest.skip("TRL, whose package holds these templates, is not installed")
    from transformers.utils.chat_template_utils import render_jinja_template

    source = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")
    markers = sorted(set(re.findall(MARKER, source)) - set(tiny_tokenizers.CHATML_TOKENS))
    chat = ChatFormat(byte_level(tuple(markers)), source)
    thinking = chat.supports_thinking
    check_against_the_runtime(chat, ROUND, TOOLS)
    check_against_the_runtime(chat, ROUND, TOOLS, thinking)

    history = [user("A"), {"role": "assistant", "content": "B"}, user("C")]
    reply = {"role": "assistant", "content": "D"}
    reply |= {"reasoning_content": "Hm.", "thinking": "Hm."} if thinking else {}
    ours = label(chat, [*history, reply])[-1].input_ids
    if name == "smollm3":  # its template reads a thought only from the text
        reply["content"] = "<think>\nHm.\n</think>\nD"
    ends = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    [theirs], _ = render_jinja_template(
        [[*history, reply]], chat_template=source, enable_thinking=thinking, **ends
    )
    text = chat.tokenizer.decode(ours, special=True)
    assert theirs.startswith(text) and theirs[len(text) :].strip() in ("", ends["eos_token"])
