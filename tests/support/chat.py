"""Vocabularies, templates and shorthands for the chat tests."""

import json
import lzma
from functools import cache

from gguf import TokenType

from ailia_loaders.tokenizer import Tokenizer
from ailia_py.chat import ChatFormat, messages_from_json, parse_tools
from support import tiny_tokenizers

Q = '<|"|>'
GEMMA_REVISIONS = ("launch", "e2b-april-early", "e2b-april-late", "e2b-july")
JSON_MARKERS = ("<tool_call>", "</tool_call>", "<think>", "</think>")
PRINTED = {*JSON_MARKERS, Q, "<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>"}
# Tokens that end a text marker and run on, as real vocabularies have.
STRADDLERS = (">[", '>{"', ">no", ">Ċ", "call>x")

JSON_TEMPLATE = """\
{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif -%}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}
{%- for call in message.tool_calls or [] -%}
<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}<|im_start|>assistant
{% if not enable_thinking %}<think></think>{% endif %}"""


def tokenizer_from(trained, model, bos, eos, extra=(), **keys):
    """Our tokenizer for the vocabulary of a `tokenizers` one."""
    vocabulary = trained.get_vocab()
    tokens = [*sorted(vocabulary, key=vocabulary.get), *extra]
    added = {token.content for token in trained.get_added_tokens_decoder().values()}

    def kind(text):
        if text in added:
            return TokenType.USER_DEFINED if text in PRINTED else TokenType.CONTROL
        return TokenType.BYTE if text.startswith("<0x") else TokenType.NORMAL

    keys |= {
        "model": model,
        "tokens": tokens,
        "token_type": [int(kind(text)) for text in tokens],
        "merges": [" ".join(pair) for pair in json.loads(trained.to_str())["model"]["merges"]],
        "bos_token_id": vocabulary[bos],
        "eos_token_id": vocabulary[eos],
    }
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@cache
def byte_level(extra_tokens=(), add_bos=False):
    trained = tiny_tokenizers.byte_level_tokenizer(extra_tokens)
    keys = {"pre": "smollm", "add_bos_token": add_bos}
    return tokenizer_from(trained, "gpt2", "<|endoftext|>", "<|im_end|>", STRADDLERS, **keys)


@cache
def tiny_chat(name):
    """One chat format of each kind. In "json-text" the markers are not tokens."""
    if name == "gemma":
        tokenizer = tokenizer_from(tiny_tokenizers.gemma4_tokenizer(), "gemma4", "<bos>", "<eos>")
        return ChatFormat(tokenizer, tiny_tokenizers.GEMMA4_TEMPLATE)
    template = tiny_tokenizers.CHATML_TEMPLATE if name == "system" else JSON_TEMPLATE
    return ChatFormat(byte_level(JSON_MARKERS if name == "json" else ()), template)


@cache
def _gemma_tokenizer(shared):
    with lzma.open(shared / "gemma4" / "vocabulary.json.xz", "rt", encoding="utf-8") as file:
        vocabulary = json.load(file)
    keys = {key: vocabulary[key] for key in ("tokens", "token_type", "merges")}
    keys |= {"model": "gemma4", "bos_token_id": 2, "eos_token_id": 1}
    return Tokenizer({f"tokenizer.ggml.{key}": value for key, value in keys.items()})


@cache
def real_gemma(shared, revision="e2b-july"):
    template = (shared / "gemma4" / "templates" / f"{revision}.jinja").read_text(encoding="utf-8")
    return ChatFormat(_gemma_tokenizer(shared), template)


def tool(name, parameters=None, **more):
    function = {"name": name, **more} | ({} if parameters is None else {"parameters": parameters})
    return {"type": "function", "function": function}


def record(required=None, /, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


def user(content):
    return {"role": "user", "content": content}


def call(name="f", arguments="{}", id="call_0"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def result(content, id="call_0", **more):
    return {"role": "tool", "tool_call_id": id, "content": content, **more}


def prompt_for(chat, history=None, tools=None, **options):
    return chat.prompt(messages_from_json(history or [user("Hi")]), parse_tools(tools), **options)


def text_for(chat, *arguments, **options):
    return chat.tokenizer.decode(prompt_for(chat, *arguments, **options).ids, special=True)
