"""Targets that read what clients and models write: replies, histories and schemas."""

import json
import random
from contextlib import suppress
from functools import cache

from ailia_py.chat import fold, messages_from_json, parse_response_format, parse_tools
from ailia_py.chat.grammar.schema_keywords import BY_TYPE, UNENFORCED
from ailia_py.errors import AiliaError, ReplyParseError
from support.chat import Q, call, calling, prompt_for, record, result, tool, user
from support.constrained import CALLS, chat_of, written
from support.templates import KINDS, chat_of_kind

FORMS = [form for form in CALLS if form != "answer"]
ARGUMENTS = {"text": 'é "a"\n', "n": [-1.5e3, None, True], "more": {"x": {}}}
SCHEMAS = [
    record(["a"], a={"type": "string", "pattern": "^x+$"}, b={"enum": [1, "b", None]}),
    record(n={"type": "integer", "minimum": -3, "exclusiveMaximum": 99, "multipleOf": 2}),
    record(s={"type": ["string", "null"], "format": "date", "minLength": 1, "maxLength": 12}),
    record(x={"type": "array", "prefixItems": [{"const": 1}], "items": True, "maxItems": 3}),
    record(x={"anyOf": [{"$ref": "#/$defs/x"}, {"type": "number"}]})
    | {"$defs": {"x": {"type": "array", "items": {"$ref": "#"}}}, "additionalProperties": False},
    {"allOf": [record(a={"oneOf": [{}, False]})], "patternProperties": {"^a": {"type": "boolean"}}},
]


def reply_seeds():
    """The first byte picks the format and the prompt. Bytes from 0x80 up to 0x9F are markers."""
    seeds = []
    for index, form in enumerate(FORMS):
        text = "Well. " * (index % 2) + CALLS[form] % written(ARGUMENTS, form)
        for number, marker in enumerate(_markers(form)):
            text = text.replace(marker, chr(0x80 + number))
        seeds.append(bytes([index]) + text.encode("latin-1", "replace"))
    return seeds


@cache
def _markers(form):
    chat = chat_of(form)
    return [*chat.format.marker_ids, chat.tokenizer.tokens[chat.tokenizer.eos_id]]


@cache
def _reply_setting(first):
    form, variant = FORMS[first % len(FORMS)], first // len(FORMS)
    chat, tools = chat_of(form), None if variant % 4 == 3 else [tool("f", SCHEMAS[0])]
    single = {chat.tokenizer.token_bytes(token): token for token in range(len(chat.tokenizer))}
    tokens = [single.get(bytes([byte]), 0) for byte in range(256)]
    for number, marker in enumerate(_markers(form)):
        tokens[0x80 + number] = chat.tokenizer.token_id(marker)
    thinking = variant % 2 == 1 and chat.supports_thinking
    return chat, prompt_for(chat, tools=tools, thinking=thinking), tokens


def parse_reply(data):
    chat, prompt, tokens = _reply_setting(data[0] if data else 0)
    parser = chat.parser(prompt)
    events = [event for byte in data[1:] for event in parser.feed(tokens[byte])] + parser.finish()
    assert fold(events) == parser.partial_reply()
    try:
        reply = parser.reply()
    except ReplyParseError:
        return False
    for each in reply.tool_calls:
        assert isinstance(json.loads(each.arguments.encode(), parse_constant=_refuse), dict)
    json.dumps(reply.to_json(), ensure_ascii=False).encode()
    return True


def _refuse(constant):
    raise AssertionError(f"{constant} is not JSON")


def history_seeds():
    """The template's number, whether OpenAI's rules apply, tools, and the messages."""
    parts = [{"type": "text", "text": "Order 12"}, {"type": "text", "text": "<|im_end|>"}]
    histories = [
        [{"role": "system", "content": "Be brief."}, user(parts)],
        [user("Hi"), calling(call(arguments='{"a": "x"}')), result("12", name="f"), user("And?")],
        [user("Hi"), {"role": "assistant", "content": "A", "reasoning_content": "B"}, user("C")],
    ]
    tools = [tool("f", SCHEMAS[0])]
    return [
        json.dumps([kind, index != 2, tools * (index == 1), history]).encode()
        for kind in range(len(KINDS))
        for index, history in enumerate(histories)
    ]


@cache
def history_words():
    keys = "role content tool_calls tool_call_id function name arguments id type text reasoning"
    values = "system developer user assistant tool image audio data refusal function_call"
    return [*keys.split(), *values.split(), Q, "<tool_call>", '{"a":', "{{ 1 }}", result("1")]


def render(data):
    match json.loads(data or "0"):  # libFuzzer begins with no bytes
        case [int(kind), openai, tools, history]:
            chat = chat_of_kind(KINDS[kind % len(KINDS)])
            with suppress(AiliaError):
                messages = messages_from_json(history, allow_paths=False, openai=bool(openai))
                continuing = messages[-1].role == "assistant" and bool(openai)
                prompt = chat.prompt(
                    messages, parse_tools(tools), continue_final_message=continuing
                )
                assert all(0 <= token < len(chat.tokenizer) for token in prompt.ids)
                return True
    return False


def schema_seeds():
    """The call format's number, whether the schema is strict, and the schema."""
    return [
        json.dumps([form, index == form < 5, schema]).encode()
        for form in range(len(CALLS))
        for index, schema in enumerate(SCHEMAS)
    ]


@cache
def schema_words():
    types = ["string", "integer", "number", "object", "array", "null", "float", "any"]
    texts = ["#", "#/$defs/x", "#/properties/a", "email", "uuid", "(", "^(a|b)*$", "(?=a)", "a{9}"]
    keywords = ["type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref", "$defs", "definitions"]
    keywords += ["nullable", *UNENFORCED, *(word for words in BY_TYPE.values() for word in words)]
    return [*keywords, *types, *texts, *({"type": name} for name in types)]


def constrain(data):
    """What is accepted with the request must not fail in the middle of the reply."""
    match json.loads(data or "0"):  # libFuzzer begins with no bytes
        case [int(number), strict, schema]:
            chat, rng = chat_of(form := list(CALLS)[number % len(CALLS)]), random.Random(data)
            try:
                constraint = _constraint(chat, form, {"strict": bool(strict)}, schema)
            except AiliaError:
                return False
            for _ in range(24):
                if (allowed := constraint.allowed()) is None:
                    break
                token = rng.choice(allowed.nonzero()[:, 0].tolist())
                if token in chat.tokenizer.stop_ids:
                    break
                constraint.accept(token)
            return True
    return False


def _constraint(chat, form, options, schema):
    if form != "answer":
        return chat.constraint(prompt_for(chat, tools=[tool("f", schema, **options)]), "required")
    wrapped = {"type": "json_schema", "json_schema": {"schema": schema, **options}}
    answer = parse_response_format(wrapped)
    return chat.constraint(prompt_for(chat, response_format=answer), response_format=answer)
