"""What real clients send, from the request's body to the prompt and back."""

import base64
import io
import json
import re

import pytest
from PIL import Image

from ailia_py import prepare_inputs
from ailia_py.chat import MEDIA_ID, messages_from_json
from ailia_py.engine import Engine, Sampling
from ailia_py.errors import InvalidInputError
from ailia_py.server import CHAT_URL, COMPLETION_URL, Service
from support.chat import call, calling, record, result, tool, user
from support.serving import HELLO
from support.templates import TEMPLATES

SYSTEM = {"role": "system", "content": "Be brief."}
GREETING = {"role": "assistant", "content": "Welcome."}
ROUND = [user("Look."), calling(call()), result("Found.")]


def prompt_of(engine, url=CHAT_URL, **body):
    return Service(engine, "tiny").job(url, body).choices[0].prompt


def text_of(engine, **body):
    return engine.model.tokenizer.decode(prompt_of(engine, **body).ids, special=True)


@pytest.mark.parametrize("kind", ["alternating", "leading system"])
@pytest.mark.parametrize(
    "messages",
    [
        [SYSTEM, SYSTEM | {"content": "It is Friday."}, *HELLO],
        [user("One."), user("Two.")],
        [SYSTEM, GREETING, *HELLO],
        [*ROUND, *HELLO],
        [user("One."), GREETING, SYSTEM, *HELLO],
        [result("Found."), *HELLO],
        [*ROUND[:2], *HELLO, ROUND[2]],
    ],
)
def test_roles_in_any_order(llama_model, kind, messages):
    text = text_of(Engine(llama_model, chat_template=TEMPLATES[kind]), messages=messages)
    assert all(message["content"] in text for message in messages)


def test_an_image_in_a_tool_result_is_seen(gemma):
    def logprob(colour):
        Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        messages = [*ROUND[:2], result([{"type": "image_url", "image_url": {"url": url}}])]
        assert MEDIA_ID in prompt_of(gemma.engine, messages=messages).ids
        gemma.say("A")
        return gemma.chat(messages, logprobs=True).choices[0].logprobs.content[0].logprob

    assert abs(logprob("red") - logprob("blue")) > 1e-3


@pytest.mark.parametrize(
    "flag", [{"continue_final_message": True}, {"add_generation_prompt": False}]
)
def test_a_final_message_is_continued(llama, flag):
    messages = [*HELLO, {"role": "assistant", "content": "Monday,"}]
    assert text_of(llama.engine, messages=messages, **flag).endswith("assistant\nMonday,")
    llama.say(" Tuesday")
    assert llama.chat(messages, extra_body=flag).choices[0].message.content == " Tuesday"


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_a_thought_comes_back_under_either_key(gemma, key):
    messages = [ROUND[0], ROUND[1] | {key: "Search first."}, ROUND[2]]
    assert "<|channel>thought\nSearch first." in text_of(gemma.engine, messages=messages)


def test_our_own_cut_off_call_is_taken_back(gemma):
    tools = [tool("note", record(text={"type": "string"}))]
    gemma.say('<|tool_call>call:note{text:<|"|>' + "This is long. " * 20)
    cut = gemma.chat(tools=tools, max_tokens=40).choices[0].message
    assert cut.tool_calls[0].function.arguments.startswith('{"text":"This is')
    messages = [*HELLO, cut.model_dump(), result("Try again.", cut.tool_calls[0].id)]
    text = text_of(gemma.engine, messages=messages, tools=tools)
    assert text.index("This is") < text.index("Try again.")


def test_with_tool_choice_none_no_call_is_offered_or_begun(gemma):
    fields = {"tools": [tool("now")], "tool_choice": "none"}
    assert prompt_of(gemma.engine, messages=HELLO, **fields) == prompt_of(
        gemma.engine, messages=HELLO
    )
    gemma.say("<|tool_call>Noon.")
    message = gemma.chat(**fields).choices[0].message
    assert (message.tool_calls, message.content[-5:]) == (None, "Noon.")


def test_a_schema_is_shown_and_the_history_before_it_is_reused(llama):
    messages = [user("A long document. " * 20)]
    schema = {"name": "a", "schema": record(city={"type": "string", "description": "A capital"})}
    fields = {"response_format": {"type": "json_schema", "json_schema": schema}}
    assert "A capital" in text_of(llama.engine, messages=messages, **fields)
    plain, shown = (llama.chat(messages, max_tokens=1, **each).usage for each in ({}, fields))
    document = llama.engine.model.tokenizer.encode(messages[0]["content"])
    assert len(document) <= shown.prompt_tokens_details.cached_tokens < plain.prompt_tokens


@pytest.mark.parametrize(("seed", "kinds"), [(-1, 3), (0xFFFFFFFF, 3), (-2, 1), (None, 1)])
def test_two_seeds_mean_random_even_where_the_server_has_one(llama_model, seed, kinds):
    engine = Engine(llama_model, threads=1)
    service = Service(engine, "tiny", Sampling(top_k=0, top_p=1, temperature=2, seed=5))

    def tokens():
        choice = service.job(CHAT_URL, {"messages": HELLO, "seed": seed}).choices[0]
        reply = engine.reply(choice.prompt, choice.sampling, max_tokens=8)
        reply.result()
        return tuple(reply.tokens)

    assert len({tokens() for _ in range(3)}) == kinds


def test_half_a_surrogate_pair_is_a_replacement_character(llama):
    def body(text):
        asking = calling(call(arguments=json.dumps({"a": text})))
        return {
            "messages": [user(text), asking, result(text)],
            "tools": [tool("f", description=text)],
        }

    half, mended = "😀 \ud83d", "😀 \ufffd"
    assert prompt_of(llama.engine, **body(half)) == prompt_of(llama.engine, **body(mended))
    assert text_of(llama.engine, url=COMPLETION_URL, prompt=half).endswith(mended)
    for escaped in (True, False):
        data = json.dumps(body(half) | {"max_tokens": 1}, ensure_ascii=escaped)
        assert llama.post(data.encode(errors="surrogatepass")).status_code == 200


@pytest.mark.parametrize("path", [CHAT_URL, COMPLETION_URL])
def test_special_tokens_are_spelled_out_on_request(llama, path):
    def content(**fields):
        llama.say("a<|im_start|>b")
        body = {"messages": HELLO} if path == CHAT_URL else {"prompt": "Hi"}
        choice = llama.post(body | fields, path).json()["choices"][0]
        return choice["message"]["content"] if path == CHAT_URL else choice["text"]

    assert (content(), content(skip_special_tokens=False)) == ("ab", "a<|im_start|>b")


FLAG = record(whiskers={"type": "boolean", "description": "Long hairs"})


@pytest.mark.parametrize(
    "format",
    [
        {"type": "json_object", "schema": FLAG},
        {"type": "json_schema", "schema": FLAG},
        {"type": "json_schema", "json_schema": FLAG},
    ],
)
def test_a_schema_is_shown_and_enforced_wherever_it_stands(llama, format):
    assert "Long hairs" in text_of(llama.engine, messages=HELLO, response_format=format)
    llama.say('{"whiskers": 7}')
    content = llama.chat(response_format=format, max_tokens=40).choices[0].message.content
    assert re.match(r'{"whiskers":\s*(true|false)', content)


@pytest.mark.parametrize("key", ["prefix", "partial"])
def test_a_message_can_itself_ask_to_be_continued(llama, key):
    begun = {"role": "assistant", "content": "Monday,", key: True}
    assert text_of(llama.engine, messages=[*HELLO, begun]).endswith("assistant\nMonday,")
    assert text_of(llama.engine, messages=[*HELLO, begun, *HELLO]).endswith("assistant\n")


def test_other_servers_ways_to_say_no_limit(llama):
    fields = {"top_k": -1, "max_tokens": -1, "min_p": 0.0, "repeat_penalty": 1.0, "functions": []}
    job = Service(llama.engine, "tiny").job(CHAT_URL, {"messages": HELLO} | fields)
    assert job.choices[0].sampling.top_k == 0
    llama.say("A whole answer.")
    assert llama.chat(extra_body=fields).choices[0].message.content == "A whole answer."


@pytest.mark.parametrize("enabled", [False, True])
def test_enable_thinking_overrules_the_servers_default(gemma, enabled):
    body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": enabled}}
    job = Service(gemma.engine, "tiny", thinking=not enabled).job(CHAT_URL, body)
    effort = "high" if enabled else "none"
    assert job.choices[0].prompt == prompt_of(gemma.engine, messages=HELLO, reasoning_effort=effort)


def test_only_the_allowed_tools_can_be_called(gemma):
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "date"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    tools = [tool("now", record()), tool("date", record())]
    gemma.say("<|tool_call>call:now{}<tool_call|>")
    reply = gemma.chat(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_tokens=30)
    assert reply.choices[0].message.tool_calls[0].function.name == "date"


def test_python_reads_a_history_as_the_server_does(gemma):
    Image.new("RGB", (32, 32), "red").save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    texts = [{"type": "text", "text": text} for text in ("Order 12", "34 boxes")]
    messages = [
        {"role": "developer", "content": texts},
        user([{"type": "image_url", "image_url": {"url": url}}]),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
        user(texts),
    ]
    inputs = prepare_inputs(gemma.engine.model, messages, gemma.engine.projector)
    assert inputs.ids[0].tolist() == list(prompt_of(gemma.engine, messages=messages).ids)


@pytest.mark.parametrize("openai", [False, True])
@pytest.mark.parametrize("key", ["media_data", "images"])
def test_media_beside_the_content_is_not_dropped(key, openai):
    assert messages_from_json([user("Hi") | {key: []}], openai=openai)[0].text == "Hi"
    with pytest.raises(InvalidInputError, match=rf"messages\[0\]\.{key} is not read"):
        messages_from_json([user("Hi") | {key: [{"file_path": "a.png"}]}], openai=openai)
