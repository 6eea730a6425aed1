import json
import subprocess
import sys
from dataclasses import replace
from functools import cache

import jsonschema
import numpy as np
import pytest

from ailia_loaders.tokenizer import Tokenizer
from ailia_py.chat import ChatFormat, messages_from_json, parse_response_format, parse_tools
from ailia_py.errors import InvalidInputError
from support.chat import JSON_TEMPLATE, Q, prompt_for, real_gemma, record, tiny_chat, tool

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
NODE = record(["label"], label=STRING, children={"type": "array", "items": {"$ref": "#/$defs/n"}})
PETS = [record(kind={"const": "cat"}, lives=INTEGER), record(kind={"const": "dog"}, toy=STRING)]
SCHEMAS = [
    {"type": "object", "properties": {}},
    record(sku=STRING),
    record(["b"], a=INTEGER, b={"type": "number"}, c={"type": "boolean"}),
    record(a={"type": ["string", "null"]}, b={"anyOf": [INTEGER, NULL]}),
    record(a={"enum": ["red", "reddish", "", 'a"b', "青", 1, 12, None, [1], {"k": "v"}]}),
    record(a=INTEGER | {"minimum": -5, "maximum": 130}, b=INTEGER | {"multipleOf": 7}),
    record(a={"type": "number", "exclusiveMinimum": 0, "maximum": 1.5}),
    record(a=STRING | {"minLength": 2, "maxLength": 4}),
    record(a=STRING | {"pattern": r"^[A-Z]{2}-\d{3}$|^none$"}, b=STRING | {"pattern": "^h/"}),
    record(**{name: STRING | {"format": name} for name in ("date", "uuid", "ipv4", "ipv6")}),
    record(a={"type": "array", "items": STRING, "minItems": 2, "maxItems": 3}),
    record(a={"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "minItems": 1}),
    record(edits={"type": "array", "items": record(old=STRING, new=STRING), "minItems": 1}),
    record(tree={"$ref": "#/$defs/n"}) | {"$defs": {"n": NODE}},
    record(**dict.fromkeys(["type", "first name", "a:b", "名前", " ", "a"], INTEGER)),
    record(["e", "h"], **dict.fromkeys("jihgfedcba", INTEGER)),
    record(pet={"oneOf": PETS}),
    record(a={"allOf": [record(x=INTEGER | {"minimum": 3}), record(x={"maximum": 9}, y=NULL)]}),
    record(a=STRING) | {"additionalProperties": INTEGER},
    record(anything={}, table={"type": "object"}, never={"type": "array", "maxItems": 0}),
]
TOOLS = [tool(f"drive:list-{i}", schema, strict=True) for i, schema in enumerate(SCHEMAS)]
NAMES = ["gemma", "json", "json-text", "system"]


@cache
def closing_tokens(chat):
    closers = {Q.encode(), b'"', b"}", b"]", b",", b":"}
    closers |= {marker.encode() for marker in (*chat.format.call, *(chat.format.thought or ()))}
    tokens = range(len(chat.tokenizer))
    return np.array([t for t in tokens if chat.tokenizer.token_bytes(t) in closers])


def sample(chat, prompt, seed, start="", **options):
    """A reply drawn at random from the allowed tokens, leaning towards those that end things."""
    random, stops = np.random.default_rng(seed), sorted(chat.tokenizer.stop_ids)
    favoured = np.concatenate([closing_tokens(chat), stops])
    parser, constraint = chat.parser(prompt), chat.constraint(prompt, **options)
    forced = chat.tokenizer.encode(start)[::-1]
    for _ in range(3000):
        mask = constraint.allowed()
        mask = np.ones(len(chat.tokenizer), bool) if mask is None else mask.numpy()
        if forced:
            assert mask[token := forced.pop()]
        elif mask[favoured].any() and random.random() < 0.4:
            token = int(random.choice(favoured[mask[favoured]]))
        else:
            tries = random.integers(len(mask), size=8)  # quicker than listing a wide mask
            token = int(
                random.choice(tries[mask[tries]] if mask[tries].any() else mask.nonzero()[0])
            )
        constraint.accept(token)
        parser.feed(token)
        if token in stops:
            return parser.reply()
    pytest.fail(f"the reply did not end: {parser.partial_reply()}")


def validate(text, schema):
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
    validator.validate(json.loads(text))


def named(name):
    return {"type": "function", "function": {"name": name}}


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [pytest.param("real", marks=pytest.mark.slow), "gemma", "json", "system"]
)
def test_200_random_calls_validate(name, request):
    chat = real_gemma(request.getfixturevalue("shared")) if name == "real" else tiny_chat(name)
    prompt = prompt_for(chat, tools=TOOLS)
    for index, schema in enumerate(SCHEMAS):
        for seed in range(10):
            wanted = f"drive:list-{index}"
            reply = sample(chat, prompt, [index, seed], tool_choice=named(wanted))
            (made,) = reply.tool_calls
            assert made.name == wanted
            validate(made.arguments, schema)
            assert messages_from_json([reply.to_json()])[0].tool_calls == (made,)


@pytest.mark.parametrize("name", NAMES)
def test_required_calls_with_and_without_parallel(name):
    chat = tiny_chat(name)
    prompt = prompt_for(chat, tools=TOOLS[:3], thinking=name != "json-text")
    counts = {False: set(), True: set()}
    for seed in range(30):
        parallel = bool(seed % 2)
        reply = sample(chat, prompt, seed, tool_choice="required", parallel_calls=parallel)
        counts[parallel].add(len(reply.tool_calls))
        assert reply.text == ""
        for made in reply.tool_calls:
            validate(made.arguments, SCHEMAS[int(made.name[-1])])
    assert counts[False] == {1}
    assert min(counts[True]) == 1 < max(counts[True])


def advanced(chat, text, tools=TOOLS, **options):
    constraint = chat.constraint(prompt_for(chat, tools=tools), **options)
    for token in chat.tokenizer.encode(text):
        constraint.accept(token)
    return constraint


@pytest.mark.parametrize("name", ["gemma", "json"])
def test_outside_a_call_anything_goes(name):
    chat = tiny_chat(name)
    opener, closer = chat.format.call
    body = "call:drive:list-0{}" if name == "gemma" else '{"name": "drive:list-0", "arguments": {}}'
    assert advanced(chat, "Hello").allowed() is None
    assert advanced(chat, "Hello" + opener).allowed().sum() < 20
    assert advanced(chat, opener + body + closer).allowed() is None
    assert advanced(chat, opener, tools=None).allowed() is None
    forbidden = ~advanced(chat, "Hello", tool_choice="none").allowed()
    assert forbidden.nonzero().tolist() == [[chat.tokenizer.token_id(opener)]]


def test_gemma_keys_come_in_any_order_but_once():
    chat = tiny_chat("gemma")
    start = "<|tool_call>call:drive:list-2{c:true,"
    allowed = advanced(chat, start).allowed()
    assert [bool(allowed[chat.tokenizer.token_id(key)]) for key in "abc}"] == [1, 1, 0, 0]


def test_a_token_that_runs_past_a_text_marker():
    chat = tiny_chat("system")
    ids = {text: chat.tokenizer.token_id(text) for text in (">", ">[", '>{"', ">no", "call>x")}
    allowed = advanced(chat, "<tool_call").allowed()
    assert [text for text, token in ids.items() if not allowed[token]] == [">no"]
    assert not advanced(chat, "<tool_").allowed()[ids["call>x"]]
    assert not advanced(chat, "<tool_call", tool_choice="none").allowed()[ids[">"]]

    constraint = advanced(chat, "<tool_call")
    constraint.accept(ids['>{"'])
    texts = {chat.tokenizer.token_bytes(int(token)) for token in constraint.allowed().nonzero()}
    assert b"n" in texts and texts <= {b"n", b"na", b"nam", b"name"}


@pytest.mark.parametrize("name", ["gemma", "json"])
@pytest.mark.parametrize("thinking", ["off", "on", "open"])
def test_a_response_format_with_thoughts_and_tools(name, thinking):
    chat = tiny_chat(name)
    prompt = prompt_for(chat, tools=TOOLS[:2], thinking=thinking != "off")
    prompt = replace(prompt, in_thought=thinking == "open")
    wanted = parse_response_format({"type": "json_schema", "json_schema": {"schema": SCHEMAS[13]}})
    seen = set()
    for seed in range(40):
        reply = sample(chat, prompt, seed, response_format=wanted)
        if reply.tool_calls:
            assert reply.text == ""
        else:
            validate(reply.text, SCHEMAS[13])
        seen |= {"call" if reply.tool_calls else "answer", "thought" if reply.reasoning else "call"}
    assert seen == {"call", "answer"} | (set() if thinking == "off" else {"thought"})


def test_any_json_object_after_a_thought_in_text_markers():
    chat, wanted = tiny_chat("json-text"), parse_response_format({"type": "json_object"})
    prompt = prompt_for(chat, thinking=True)
    for seed in range(10):
        reply = sample(chat, prompt, seed, "<think>Hm</think>", response_format=wanted)
        assert reply.reasoning == "Hm"
        assert isinstance(json.loads(reply.text), dict)


@pytest.mark.slow
def test_hundreds_of_tools_fit_and_too_many_are_refused_before_the_reply():
    def tools(count, width):
        fields = ({f"k{i}_{j}": NULL for j in range(width)} for i in range(count))
        return [tool(f"t{i}", record([], **keys)) for i, keys in enumerate(fields)]

    chat = tiny_chat("gemma")
    prompt = replace(prompt_for(chat), tools=parse_tools(tools(512, 6)))
    assert sample(chat, prompt, 0, tool_choice="required").tool_calls
    with pytest.raises(InvalidInputError, match="40,000 JSON objects"):
        parse_tools(tools(40, 1000))
    lists = [{"items": {"const": i}, "maxItems": 65_535} for i in range(1500)]
    large = [tool(f"t{i}", record(a={"anyOf": lists[i::15]})) for i in range(15)]
    with pytest.raises(InvalidInputError, match="too large"):
        chat.check_tools(parse_tools(large))


def test_a_vocabulary_that_prefixes_a_space():
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "▁", "na", "me"]
    keys = {"model": "llama", "tokens": tokens, "token_type": [2, 3, 3, *[6] * 256, 1, 1, 1]}
    keys |= {"bos_token_id": 1, "eos_token_id": 2}
    tokenizer = Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    chat = ChatFormat(tokenizer, JSON_TEMPLATE)
    reply = sample(chat, prompt_for(chat, tools=TOOLS), 0, tool_choice=named("drive:list-4"))
    validate(reply.tool_calls[0].arguments, SCHEMAS[4])


@pytest.mark.parametrize(
    ("tools", "choice", "cause"),
    [(None, "required", "no tools"), (TOOLS, named("g"), "'g'"), (TOOLS, "any", "must be auto")],
)
def test_a_bad_tool_choice(tools, choice, cause):
    with pytest.raises(InvalidInputError, match=cause):
        advanced(tiny_chat("gemma"), "", tools, tool_choice=choice)


def test_llguidance_is_imported_on_need():
    code = "import sys, ailia_py.chat; sys.exit('llguidance' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
