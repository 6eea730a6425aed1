"""Writes values as a model might, in every call format, and tries them against the token mask."""

import json
import random
from functools import cache

from ailia_py.chat import ChatFormat, parse_response_format
from support.chat import JSON_MARKERS, Q, byte_level, prompt_for, tiny_chat, tool

HARMONY_MARKERS = tuple(
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")
)
HARMONY_TEMPLATE = """{% for m in messages %}
{% if m.tool_calls %}{% set c = m.tool_calls[0].function %}
{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>
{%- endif %}<|start|>assistant to=functions.{{ c.name -}}
<|message|>{{ c.arguments | tojson }}<|call|>
{%- else %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' -}}
<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"""
_TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}{{ tools | tojson }}"
_TEMPLATES = {
    "llama": _TURNS + """{# <|start_header_id|>ipython '"parameters": ' #}""",
    "list": _TURNS + "{# [AVAILABLE_TOOLS] [TOOL_CALLS] #}",
    "args": _TURNS + "{# [AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] #}",
    "xml": _TURNS + "{# <tool_call> <function= <parameter= #}{{ '<think>' if enable_thinking }}",
    "harmony": "{{ tools | tojson }}" + HARMONY_TEMPLATE,
}
_MARKERS = {"xml": JSON_MARKERS, "harmony": HARMONY_MARKERS}
CALLS = {
    "gemma": "<|tool_call>call:f%s<tool_call|>",
    "json": '<tool_call>{"name": "f", "arguments": %s}</tool_call>',
    "system": '<tool_call>[{"name": "f", "arguments": %s}]</tool_call>',
    "llama": '{"name": "f", "parameters": %s}',
    "list": '[TOOL_CALLS][{"name": "f", "arguments": %s}]',
    "args": "[TOOL_CALLS]f[ARGS]%s",
    "xml": "<tool_call>\n<function=f>\n%s</function>\n</tool_call>",
    "harmony": " to=functions.f<|channel|>commentary json<|message|>%s",
    "answer": "%s",  # no call, but a response format
}


@cache
def chat_of(form):
    if form in _TEMPLATES:
        return ChatFormat(
            byte_level(_MARKERS.get(form, ("[TOOL_CALLS]", "[ARGS]"))), _TEMPLATES[form]
        )
    return tiny_chat("json" if form == "answer" else form)


class Pairs(list):
    """An object whose keys come as listed, repeats included."""


def written(value, form, rng=None):
    """With `rng`, keys are shuffled and characters escaped at random."""
    blank = " " * (form != "gemma" and (rng is None or rng.random() < 0.5))
    if isinstance(value, dict):
        value = Pairs(rng.sample([*value.items()], len(value)) if rng else value.items())
    if form == "xml" and isinstance(value, Pairs):
        return "".join(_parameter(name, item, rng) for name, item in value)
    if isinstance(value, Pairs):
        key = str if form == "gemma" else lambda name: written(name, form, rng)
        members = (f"{key(name)}:{blank}{written(item, form, rng)}" for name, item in value)
        return "{" + f",{blank}".join(members) + "}"
    if isinstance(value, list):
        return "[" + f",{blank}".join(written(item, form, rng) for item in value) + "]"
    if isinstance(value, str) and form == "gemma":
        return Q + value + Q
    if isinstance(value, str) and rng:
        return '"' + "".join(_escaped(character, rng) for character in value) + '"'
    return json.dumps(value)


def _parameter(name, value, rng):
    if not isinstance(value, str):
        as_python = rng and rng.random() < 0.5 and (value is None or isinstance(value, bool))
        value = str(value) if as_python else written(value, "json", rng)
    return f"<parameter={name}>\n{value}\n</parameter>\n"


def _escaped(character, rng):
    units = character.encode("utf-16-be").hex(" ", 2).split()
    ways = ["".join(rf"\u{case(unit)}" for unit in units) for case in (str.lower, str.upper)]
    plain = json.dumps(character, ensure_ascii=False)[1:-1]
    return rng.choice([*ways, plain, plain, plain.replace("/", r"\/")])


def reply_to(chat, text, tools=None, constrained=True, thinking=False, **options):
    """Feeds a reply, every token of which the constraint must allow."""
    prompt = prompt_for(chat, tools=tools, thinking=thinking)
    parser, constraint = chat.parser(prompt), chat.constraint(prompt, **options)
    for token in [*chat.tokenizer.encode(text), chat.tokenizer.eos_id]:
        if constrained:
            assert (mask := constraint.allowed()) is None or mask[token], parser.partial_reply()
            constraint.accept(token)
        parser.feed(token)
    parser.finish()
    return parser.reply()


def calls_of(reply):
    return [(each.name, json.loads(each.arguments)) for each in reply.tool_calls]


def walk(chat, tools, rng, parallel_calls=False, thinking=False):
    """A reply that must call, of tokens drawn from those that the constraint allows."""
    prompt = prompt_for(chat, tools=tools, thinking=thinking)
    parser, constraint = chat.parser(prompt), chat.constraint(prompt, "required", parallel_calls)
    stops = chat.tokenizer.stop_ids
    while (token := rng.choice(constraint.allowed().nonzero()).item()) not in stops:
        constraint.accept(token)
        parser.feed(token)
    return parser.reply()


class Held:
    """A model of one format, held to a schema."""

    def __init__(self, form, schema, strict=False):
        self.form, self.chat = form, chat_of(form)
        if form == "answer":
            spec = {"type": "json_schema", "json_schema": {"schema": schema, "strict": strict}}
            self.prompt = prompt_for(self.chat)
            self.options = {"response_format": parse_response_format(spec)}
        else:
            self.prompt = prompt_for(self.chat, tools=[tool("f", schema, strict=strict)])
            self.options = {"tool_choice": "required", "parallel_calls": False}

    def takes(self, value, seed=None):
        """Whether the mask allows every token; if so, the value must be read back unchanged."""
        text = written(value, self.form, None if seed is None else random.Random(seed))
        if (read := self.read(text)) is None:
            return False
        assert json.loads(read) == (dict(value) if isinstance(value, Pairs) else value), text
        return True

    def read(self, text):
        """The JSON that a client gets for this text, or None if a token is masked."""
        tokenizer, parser = self.chat.tokenizer, self.chat.parser(self.prompt)
        constraint = self.chat.constraint(self.prompt, **self.options)
        for token in [*tokenizer.encode(CALLS[self.form] % text), tokenizer.eos_id]:
            if (mask := constraint.allowed()) is not None and not mask[token]:
                return None
            constraint.accept(token)
            parser.feed(token)
        parser.finish()
        reply = parser.reply()
        return reply.text if self.form == "answer" else reply.tool_calls[0].arguments
