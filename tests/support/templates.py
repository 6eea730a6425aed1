"""A small chat template for each way in which published ones refuse, drop or misread messages."""

from functools import cache

from ailia_py.chat import ChatFormat
from support import tiny_tokenizers
from support.chat import JSON_MARKERS, byte_level, tiny_chat

_REPLY = "<assistant>\n"
_TURN = "<{{ m.role }}>\n{{ m.content | trim }}<end>\n"
_AFTER_SYSTEM = """\
{% set system = messages[0].content if messages[0].role == 'system' else none %}
{% set rest = messages if system is none else messages[1:] %}"""
_CALLS = "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}"
_HERMES = """{# <tool_call> "arguments": #}{% for t in tools or [] %}{{ t | tojson }}{% endfor %}"""

TEMPLATES = {
    "plain": tiny_tokenizers.CHATML_TEMPLATE,
    "typed parts": tiny_tokenizers.IDEFICS3_TEMPLATE.replace("message.content is string", "false"),
    "alternating": _AFTER_SYSTEM
    + """{% for m in rest %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}
<{{ m.role }}>
{{ system + '\\n\\n' if loop.first and system }}{{ m.content | trim }}<end>
{% endfor %}"""
    + _REPLY,
    "leading system": "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    + (_TURN + "{% endfor %}" + _REPLY),
    "no system": "{% for m in messages %}{{ raise_exception('system') if m.role == 'system' }}"
    + (_TURN + "{% endfor %}" + _REPLY),
    "last message only": "{% set m = messages[-1] %}[question]{{ m.content }}[answer]",
    # Only the end of a question opens a reply, and roles are counted without the tool rounds.
    "counted rounds": _AFTER_SYSTEM
    + """{% for m in rest if m.role != 'tool' and not m.tool_calls %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}{% endif %}
{% endfor %}
{% if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{% for m in rest %}
{% if m.role == 'user' %}[Q]{{ system if loop.last and system }}{{ m.content }}[/Q]
{%- elif m.tool_calls %}[TOOL_CALLS]"""
    + _CALLS
    + """{% elif m.role == 'tool' %}[R]{{ m.content }}[/R]
{%- else %}{{ m.content or raise_exception('empty') }}<end>{% endif %}
{% endfor %}""",
    # Takes whatever comes first for the question, and shows no text beside a call.
    "tools in the first turn": _AFTER_SYSTEM
    + """{# <|start_header_id|>ipython '"parameters": ' #}<system>{{ system or '' }}<end>
{% for m in rest %}
{% if tools and loop.first %}<user>{{ tools | tojson }}{{ m.content }}<end>
{% elif m.tool_calls %}<assistant>{{ m.tool_calls[0].function | tojson }}<end>
{% else %}"""
    + (_TURN + "{% endif %}{% endfor %}" + _REPLY),
    "calls without results": _HERMES
    + "{% for m in messages if m.role != 'tool' %}"
    + (_TURN + _CALLS + "{% endfor %}" + _REPLY),
}
KINDS = (*TEMPLATES, "json", "gemma")


@cache
def chat_of_kind(kind):
    if kind not in TEMPLATES:
        return tiny_chat(kind)
    return ChatFormat(
        byte_level((*JSON_MARKERS, *tiny_tokenizers.IDEFICS3_TOKENS)), TEMPLATES[kind]
    )
