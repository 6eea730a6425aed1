import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from ailia_loaders.media import open_image, open_media
from ailia_py.chat import MEDIA_ID, ChatFormat, message_from_struct
from ailia_py.errors import InvalidInputError, StateError, UnsupportedError
from support import tiny_tokenizers
from support.chat import (
    GEMMA_REVISIONS,
    JSON_MARKERS,
    Q,
    byte_level,
    call,
    calling,
    prompt_for,
    real_gemma,
    record,
    result,
    text_for,
    tiny_chat,
    tool,
    user,
)

SYSTEM = {"role": "system", "content": "Be brief."}
PICTURE = Image.new("RGB", (2, 2))
IDEFICS3_TOKENS = tuple(tiny_tokenizers.IDEFICS3_TOKENS)
PARTS_ONLY = tiny_tokenizers.IDEFICS3_TEMPLATE.replace("message.content is string", "false")


@pytest.fixture(scope="module")
def theirs():
    from transformers import PreTrainedTokenizerFast as Fast

    return {
        "gemma": Fast(tokenizer_object=tiny_tokenizers.gemma4_tokenizer(), bos_token="<bos>"),
        "json": Fast(tokenizer_object=tiny_tokenizers.byte_level_tokenizer(JSON_MARKERS)),
        "idefics3": Fast(tokenizer_object=tiny_tokenizers.byte_level_tokenizer(IDEFICS3_TOKENS)),
    }


@pytest.mark.parametrize("name", ["gemma", "json"])
@given(text=st.text(st.sampled_from(" \n<|>\"'the1é世{")), thinking=st.booleans())
def test_harmless_text_gives_the_ids_of_transformers(theirs, name, text, thinking):
    text = text.replace(Q, "")
    chat, tools = tiny_chat(name), [tool("f", record(a={"type": "string"}), description=text)]

    def history(arguments):
        return [SYSTEM, user(text), calling(call(arguments=arguments)), result(text)]

    expected = theirs[name].apply_chat_template(
        history({"a": text}),
        tools,
        chat_template=chat.template,
        add_generation_prompt=True,
        enable_thinking=thinking,
    )["input_ids"]
    ours = prompt_for(chat, history(json.dumps({"a": text})), tools, thinking=thinking)
    assert ours.ids == expected


@pytest.mark.parametrize("name", ["gemma", "json", "system"])
@given(data=st.data())
def test_no_text_forges_a_token(name, data):
    chat = tiny_chat(name)
    added = chat.tokenizer.added_ids
    spellings = sorted(chat.tokenizer.tokens[token] for token in added)
    pieces = st.sampled_from([*spellings, "<__media__>", "<", "<|", "<turn", "|>", " "])
    text = "x" + "".join(data.draw(st.lists(pieces, min_size=1, max_size=5)))

    def markers(text):
        halves = [{"type": "text", "text": half} for half in (text[:4], text[4:])]
        answer = calling(call(text, json.dumps({text: [text]})), content=text)
        history = [user(halves), answer | {"reasoning_content": text}, result(text)]
        tools = [tool(text, record(**{text: {"enum": [text]}}), description=text)]
        ids = prompt_for(chat, history, tools).ids
        assert text.strip() in chat.tokenizer.decode(ids, special=True)
        return [token for token in ids if token in added]

    assert markers(text) == markers("harmless")


@pytest.mark.parametrize("name", ["gemma", "json", "system"])
def test_results_are_shown_in_the_order_of_their_calls(name):
    asked = [user("Hi"), calling(call(id="b"), call(id="a"))]
    first, second = result("one", "b"), result("two", "a")
    text = text_for(tiny_chat(name), [*asked, second, first])
    assert text == text_for(tiny_chat(name), [*asked, first, second])
    assert text.index("one") < text.index("two")


def test_a_text_cannot_finish_a_marker_with_the_templates_help():
    chat = ChatFormat(byte_level(), "{{ messages[0].content }}|>")
    assert chat.tokenizer.eos_id not in prompt_for(chat, [user("<|im_end")]).ids


def test_struct_and_system_text_spell_tokens():
    chat = tiny_chat("gemma")
    think = chat.tokenizer.token_id("<|think|>")
    assert think in chat.prompt([message_from_struct("user", "<|think|>")]).ids
    assert think in prompt_for(chat, [{"role": "system", "content": "<|think|>"}, user("")]).ids


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("start", ["", "{{ bos_token }}", " {{ bos_token * 2 }}", "<|endoftext|>"])
def test_one_bos(add_bos, start):
    tokenizer = byte_level(add_bos=add_bos)
    chat = ChatFormat(tokenizer, start + "{{ messages[0].content }}")
    bos, words = [tokenizer.bos_id], tokenizer.encode("Hi")
    assert prompt_for(chat).ids == bos * (add_bos or bool(start)) + words
    assert chat.raw_prompt("<|endoftext|>Hi").ids == bos + words
    assert chat.raw_prompt(words).ids == bos * (add_bos or "bos_token" in start) + words
    assert chat.raw_prompt(words, add_bos=False).ids == words


def test_bad_raw_prompts():
    chat = tiny_chat("system")
    for source, cause in (([5, 10**6], "1000000"), ([-1], "-1"), ("", "empty")):
        with pytest.raises(InvalidInputError, match=cause):
            chat.raw_prompt(source)


def test_no_template_names_the_option_and_still_completes():
    chat = ChatFormat(byte_level())
    assert chat.raw_prompt("Hi").ids
    with pytest.raises(UnsupportedError, match="--chat-template"):
        prompt_for(chat)


@pytest.mark.parametrize("reaction", ["{{ raise_exception('No system role') }}", ""])
def test_a_refused_or_dropped_system_turn_is_folded(reaction):
    template = (
        "{% for m in messages %}{% if m.role == 'system' %}" + reaction + "{% else %}"
        "[{{ m.content }}]{% endif %}{% endfor %}"
    )
    chat = ChatFormat(byte_level(), template)
    assert text_for(chat, [SYSTEM, user("Hi")]) == "[Be brief.\n\nHi]"
    assert '"name": "f"' in text_for(chat, tools=[tool("f")])


def test_thinking_off_closes_a_thought_that_the_template_always_opens():
    chat = ChatFormat(byte_level(), "{{ messages[0].content }}<think>\n")
    assert prompt_for(chat, thinking=True).in_thought
    assert not prompt_for(chat).in_thought
    assert text_for(chat).endswith("</think>\n\n")


@pytest.mark.parametrize("template", [tiny_tokenizers.IDEFICS3_TEMPLATE, PARTS_ONLY])
@pytest.mark.parametrize("kinds", ["t", "it", "ti", "itii"])
def test_typed_parts_give_the_ids_of_transformers(theirs, template, kinds):
    parts = {"t": {"type": "text", "text": "What? "}, "i": {"type": "image", "data": PICTURE}}
    history = [user([parts[kind] for kind in kinds])]
    text = theirs["idefics3"].apply_chat_template(
        history, chat_template=template, add_generation_prompt=True, tokenize=False
    )
    expected = theirs["idefics3"].encode(
        text.replace("<image>", "<row_1_col_1><image><image>\n\n<global-img><image>")
    )
    chat = ChatFormat(byte_level(IDEFICS3_TOKENS), template)
    layout = ["<row_1_col_1>", 2, "\n", "\n<global-img>", 1]
    prompt = prompt_for(chat, history, layout=lambda media: layout)
    image = chat.tokenizer.token_id("<image>")
    assert prompt.ids == [MEDIA_ID if token == image else token for token in expected]
    assert [len(item.positions) for item in prompt.media] == [3] * kinds.count("i")
    positions = [position for item in prompt.media for position in item.positions]
    assert positions == [i for i, token in enumerate(expected) if token == image]


def test_a_template_must_read_the_messages_but_may_alter_them():
    messages = [message_from_struct("user", "Hi")]
    with pytest.raises(InvalidInputError, match="drops"):
        ChatFormat(byte_level(), "{prompt}").prompt(messages)
    shouting = ChatFormat(byte_level(), "{{ messages[0].content | upper }}")
    assert byte_level().decode(shouting.prompt(messages).ids) == "HI"


def test_media_needs_a_layout_and_a_template_that_shows_it():
    messages = [message_from_struct("user", "<__media__>", [open_image(PICTURE)])]
    with pytest.raises(StateError, match=r"messages\[0\].*projector"):
        tiny_chat("gemma").prompt(messages)
    with pytest.raises(InvalidInputError, match="drops"):
        ChatFormat(byte_level(), "Hi").prompt(messages, layout=lambda media: [1])


@pytest.mark.parametrize(
    ("kind", "file", "text"),
    [
        ("image", "shapes.png", "<__media__>Describe this image."),
        ("audio", "speech.wav", "Transcribe this.<__media__>"),
    ],
)
def test_gemma_media_goes_where_llama_cpp_puts_it(shared, kind, file, text):
    folder = shared / "gemma4" / "reference"
    expected = np.load(folder / f"{kind}.npz")["ids"].tolist()
    layout = [f"<|{kind}>", expected.count(-1), f"<{kind}|>"]
    message = message_from_struct("user", text, [open_media(kind, folder / file)])
    assert real_gemma(shared).prompt([message], layout=lambda media: layout).ids == expected


@pytest.mark.parametrize("revision", GEMMA_REVISIONS)
def test_a_long_history_renders(shared, revision):
    history = [user("Hi"), calling(call()), result("12"), {"role": "assistant", "content": "Ok"}]
    text = text_for(real_gemma(shared, revision), [*history * 250, user("Bye")])
    assert text.count("<tool_response|>Ok<turn|>") == 250
