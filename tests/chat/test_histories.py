"""Whatever OpenAI's clients send renders on every kind of template, and nothing of it is lost."""

import copy
import itertools
import json
import os
import random
import re
from pathlib import Path

import pytest
from PIL import Image

from ailia_py.chat import (
    MEDIA_ID,
    ChatFormat,
    messages_from_json,
    parse_response_format,
    parse_tools,
)
from ailia_py.chat.templates.template import Template
from ailia_py.errors import InvalidInputError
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
    tool,
    user,
)
from support.templates import KINDS, TEMPLATES, chat_of_kind

TOOLS = [tool("lookup", record(key={"type": "string"}))]
PICTURE = {"type": "image", "data": Image.new("RGB", (2, 2))}
CITY = record(city={"type": "string", "description": "Where it rains"})
ANSWER = parse_response_format(
    {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}
)


def system(content):
    return {"role": "system", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def prompt_of(chat, history, tools=None, thinking=False, **options):
    messages = messages_from_json(history, openai=True)
    return chat.prompt(messages, parse_tools(tools), thinking, lambda media: [2], **options)


def spelled(chat, prompt):
    return chat.tokenizer.decode([id for id in prompt.ids if id != MEDIA_ID], special=True)


def rendered(kind, *history, **options):
    chat = chat_of_kind(kind) if isinstance(kind, str) else kind
    return spelled(chat, prompt_of(chat, list(history), **options))


def random_history(draw):
    """Messages in any order, in which each text is a word of its own."""
    numbers, ids = itertools.count(), ["a", "b", "c", ""]

    def word():
        return f"W{next(numbers)}w"

    def content():
        listed = [draw.choice([*parts(word(), word(), ""), PICTURE]) for _ in range(3)]
        return draw.choice([word(), word(), word(), None, " ", listed[: draw.randrange(4)]])

    def arguments():
        whole = json.dumps({"key": word()})
        return draw.choice([whole, whole, whole[:-2], "", json.dumps([word()]), {"key": word()}])

    history = []
    for _ in range(draw.randint(1, 7)):
        role = draw.choice(["system", "developer", "user", "user", "assistant", "round", "tool"])
        if role != "round":
            history.append({"role": role, "content": content(), "tool_call_id": draw.choice(ids)})
            continue
        named = draw.choices(ids, k=draw.randint(1, 3))
        calls = [call(f"F{next(numbers)}f", arguments(), id) for id in named]
        results = [result(content(), each["id"]) for each in calls if draw.random() < 0.85]
        between = [{"role": draw.choice(["user", "assistant", "system"]), "content": word()}]
        results += between * (draw.random() < 0.3)
        draw.shuffle(results)
        thought = {"reasoning": draw.choice([None, f"T{next(numbers)}t"])}
        history += [calling(*calls, content=content()) | thought, *results]
    return history


def check_random_histories(chat, count):
    for seed in range(count):
        draw = random.Random(seed)
        history, options = random_history(draw), {}
        if draw.random() < 0.25:
            history.append(assistant("It begins"))
            options["continue_final_message"] = True
        if draw.random() < 0.25:
            options["response_format"] = ANSWER
        tools = draw.choice([None, TOOLS])
        prompt = prompt_of(chat, history, tools, draw.random() < 0.5, **options)

        text, sent = spelled(chat, prompt), repr(history)
        assert sorted(re.findall(r"W\d+w", text)) == sorted(re.findall(r"W\d+w", sent)), seed
        assert set(re.findall(r"F\d+f", text)) == set(re.findall(r"F\d+f", sent)), seed
        images = sent.count("'image'")
        assert (len(prompt.media), prompt.ids.count(MEDIA_ID)) == (images, 2 * images), seed
        assert all(text.count(thought) <= 1 for thought in re.findall(r"T\d+t", sent)), seed
        assert ("lookup" in text) == bool(tools), seed
        assert ("Where it rains" in text) == ("response_format" in options), seed
        assert text.endswith("It begins") == ("continue_final_message" in options), seed
        assert not re.search(r"\d{30}", text), seed  # none of the renderer's marks is left


@pytest.mark.parametrize("kind", KINDS)
def test_every_text_and_image_reaches_the_prompt(kind):
    check_random_histories(chat_of_kind(kind), 120)


@pytest.mark.slow
@pytest.mark.parametrize("revision", GEMMA_REVISIONS)
def test_every_text_and_image_reaches_gemma(shared, revision):
    check_random_histories(real_gemma(shared, revision), 120)


def test_every_text_and_image_reaches_published_templates():
    if "LLAMA_CPP_MODELS" not in os.environ:
        pytest.skip("LLAMA_CPP_MODELS does not name the models/ folder of llama.cpp's source")
    tokenizer = byte_level((*JSON_MARKERS, "[TOOL_CALLS]", "[ARGS]"))
    folder = Path(os.environ["LLAMA_CPP_MODELS"]) / "templates"
    no_chat = "-tts", "translategemma", "firefunction"  # these want variables of their own
    paths = [path for path in folder.glob("*.jinja") if not any(x in path.name for x in no_chat)]
    assert paths
    for path in paths:
        check_random_histories(ChatFormat(tokenizer, path.read_text(encoding="utf-8")), 120)


def test_a_history_that_the_template_takes_is_left_alone():
    from transformers import PreTrainedTokenizerFast

    theirs = PreTrainedTokenizerFast(tokenizer_object=tiny_tokenizers.byte_level_tokenizer())
    chat = ChatFormat(byte_level(), tiny_tokenizers.CHATML_TEMPLATE)
    history = [system("a"), system("b"), assistant("c"), user("d"), user("e"), system("f")]
    history += [assistant("g"), assistant("Monday, ")]
    for continuing in (False, True):
        expected = theirs.apply_chat_template(
            history,
            chat_template=chat.template,
            add_generation_prompt=not continuing,
            continue_final_message=continuing,
        )["input_ids"]
        assert prompt_of(chat, history, continue_final_message=continuing).ids == expected


ROUND = [user("Q"), calling(call()), result("R")]
ADAPTED = [
    ("alternating", [system("A"), system("B"), user("C")], "<user>A||B||C<end>"),
    ("alternating", [user("A"), user("B")], "<user>A||B<end>"),
    ("alternating", [assistant("Hi"), user("A")], "<user><end><assistant>Hi<end><user>A<end>"),
    ("alternating", [user("A"), system("B")], "<user>A||B<end>"),
    ("alternating", [system("A")], "<user>A||<end>"),
    (
        "leading system",
        [system("A"), user("B"), assistant("C"), system("D"), user("E")],
        "<system>A<end><user>B<end><assistant>C<end><user>D||E<end>",
    ),
    ("no system", [system("A"), user("B"), user("C")], "<user>A||B<end><user>C<end>"),
]


@pytest.mark.parametrize(("kind", "history", "expected"), ADAPTED)
def test_turns_are_merged_and_placed(kind, history, expected):
    text = rendered(kind, *history).replace(">\n", ">").replace("\n", "|")
    assert text == expected + "<assistant>"


def test_a_user_turn_follows_a_result():
    assert re.search(r"R\n\n.*\n\nNext<end>", rendered("alternating", *ROUND, user("Next")))
    assert rendered("counted rounds", *ROUND, user("Next")).endswith("[R]R[/R]...<end>[Q]Next[/Q]")


def test_a_reply_is_opened_after_the_assistants_own_turn():
    assert rendered("counted rounds", user("Q"), assistant("A")) == "[Q]Q[/Q]A<end>[Q][/Q]"


def test_a_greeting_is_not_taken_for_the_question():
    text = rendered("tools in the first turn", assistant("Hi"), user("Q"), tools=TOOLS)
    assert "<assistant>\nHi<end>" in text


@pytest.mark.parametrize("revision", GEMMA_REVISIONS)
def test_gemma_keeps_two_answers_apart(shared, revision):
    history = user("Q"), assistant("One"), assistant("Two"), user("Q")
    assert re.search(
        r"One(\n\n|<turn\|>\n<\|turn>model\n)Two", rendered(real_gemma(shared, revision), *history)
    )


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
def test_a_thought_reaches_a_template_under_the_key_that_it_reads(key):
    template = TEMPLATES["no system"].replace("<end>", "({{ m." + key + " }})<end>")
    chat = ChatFormat(byte_level(), template)
    assert "A(Hm)" in rendered(chat, user("Q"), assistant("A", reasoning="Hm"), user("Q"))


def test_gemma_gets_a_results_image_where_its_template_would_put_it(shared):
    chat = real_gemma(shared)
    history = [user("Q"), calling(call(arguments={})), result([PICTURE, *parts("Captured.")])]
    messages = messages_from_json(history, openai=True)
    ours = spelled(chat, chat.prompt(messages, layout=lambda media: ["<|image|>"]))
    variables = {"messages": history, "bos_token": "<bos>", "add_generation_prompt": True}
    assert ours == Template(chat.template).render(**variables)


def test_text_parts_are_lines_but_not_by_ailias_rules():
    history = [user(parts("Order 12", "", "34 boxes"))]
    assert messages_from_json(history, openai=True)[0].text == "Order 12\n34 boxes"
    assert messages_from_json(history)[0].text == "Order 1234 boxes"


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", {}),
        (None, {}),
        ({"a": 1}, {"a": 1}),
        ('{"a": "\\ud83d"}', {"a": "\ufffd"}),
        ('{"text":"This is', {"invalid_arguments": '{"text":"This is'}),
        ("[1]", {"invalid_arguments": "[1]"}),
    ],
)
def test_arguments_are_shown_whatever_they_hold(arguments, shown):
    text = rendered("json", user("Q"), calling(call(arguments=arguments)), result("R"))
    assert f'"arguments": {json.dumps(shown, ensure_ascii=False)}}}' in text


A, B, SAID = call("f", id="a"), call("g", id="b"), "The function f returned this result:\n1"
WHOLE = [calling(A, B, content="Wait"), result("1", "a"), result("2", "b")]
PAIRED = [
    ([calling(A), calling(B), assistant("Wait"), result("2", "b"), result("1", "a")], WHOLE),
    ([WHOLE[0], user("Hm"), *WHOLE[1:]], [*WHOLE, user("Hm")]),
    ([WHOLE[0], WHOLE[2]], [WHOLE[0], result("No result yet.", "a"), WHOLE[2]]),
    ([result("1", "gone", name="f")], [user(SAID)]),
    ([*WHOLE, result("1", "a")], [*WHOLE, user(SAID)]),
    (
        [
            calling(call("f", id=""), call("g", id=""), content="Wait"),
            result("1", ""),
            result("2", ""),
        ],
        WHOLE,
    ),
    (
        [
            assistant(None, function_call=A["function"]),
            {"role": "function", "name": "f", "content": "1"},
        ],
        [calling(A), result("1", "a")],
    ),
    (
        [calling({"id": "a", "type": "custom", "custom": {"name": "f", "input": "ls"}})],
        [calling(call("f", '{"input": "ls"}'))],
    ),
]


@pytest.mark.parametrize(("sent", "meant"), PAIRED)
def test_results_find_their_calls(sent, meant):
    assert rendered("gemma", user("Q"), *sent) == rendered("gemma", user("Q"), *meant)


@pytest.mark.parametrize("kind", KINDS)
def test_adapting_lets_no_user_or_tool_spell_a_token(kind):
    chat = chat_of_kind(kind)
    eos = chat.tokenizer.tokens[chat.tokenizer.eos_id]

    def count(text):
        history = [user(text), system("S"), user(text), result(text, name=text)]
        history += [calling(call(arguments=text), content=text), assistant(text)]
        return prompt_of(chat, history, continue_final_message=True).ids.count(
            chat.tokenizer.eos_id
        )

    assert count(eos) == count("harmless")


def test_an_empty_final_message_begins_a_reply_and_other_roles_are_not_continued():
    continued = rendered("json", user("Q"), assistant(""), continue_final_message=True)
    assert continued == rendered("json", user("Q"))
    for last in (user("Q"), calling(call())):
        with pytest.raises(InvalidInputError, match=r"messages\[0\] cannot be continued"):
            rendered("json", last, continue_final_message=True)


def test_a_continued_answer_is_held_to_the_rest_of_its_schema():
    chat = chat_of_kind("json")

    def constraint(start):
        prompt = prompt_of(chat, [user("Q"), assistant(start)], continue_final_message=True)
        return chat.constraint(prompt, response_format=ANSWER)

    allowed = constraint('{"city": "Oslo"').allowed()
    assert [allowed[chat.tokenizer.token_id(text)] for text in "}{"] == [True, False]
    with pytest.raises(InvalidInputError, match="does not fit response_format"):
        constraint("Sure")


@pytest.mark.parametrize("kind", ["plain", "gemma", "alternating"])
def test_a_schema_is_shown_after_all_that_other_prompts_share(kind):
    history = system("S"), user("A"), assistant("B"), user("Where?")
    shared, _, ending = rendered(kind, *history).partition("Where?")
    text = rendered(kind, *history, response_format=ANSWER)
    assert text.startswith(shared + "Where?\n\n")
    assert text.endswith(ending)
    assert json.dumps(CITY["properties"]) in text
    any_object = parse_response_format({"type": "json_object"})
    assert "JSON object" in rendered(kind, *history, response_format=any_object)


@pytest.mark.parametrize("kind", ["plain", "gemma", "json"])
def test_tools_that_may_not_be_called_are_not_offered(kind):
    assert rendered(kind, user("Q"), tools=TOOLS, tool_choice="none") == rendered(kind, user("Q"))
    assert "plain words" in rendered(kind, *ROUND, tools=TOOLS, tool_choice="none")


def test_a_tool_use_template_and_its_format_serve_prompts_with_tools():
    tokenizer = copy.copy(byte_level())
    tokenizer.chat_template = TEMPLATES["plain"]
    tokenizer.chat_templates = {"tool_use": TEMPLATES["counted rounds"]}
    chat = ChatFormat(tokenizer)
    assert rendered(chat, user("Q")).startswith("<|im_start|>user")
    assert rendered(chat, user("Q"), tools=TOOLS).startswith("[AVAILABLE_TOOLS]")
    assert "<tools>" in rendered(ChatFormat(tokenizer, TEMPLATES["plain"]), user("Q"), tools=TOOLS)

    prompt = prompt_of(chat, [user("Q")], TOOLS)
    parser, constraint = chat.parser(prompt), chat.constraint(prompt, "required")
    for token in tokenizer.encode('[TOOL_CALLS][{"name": "lookup", "arguments": {"key": "a"}}]'):
        assert constraint.allowed()[token]
        constraint.accept(token)
        parser.feed(token)
    assert [each.name for each in parser.reply().tool_calls] == ["lookup"]
