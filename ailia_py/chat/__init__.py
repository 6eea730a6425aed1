"""Messages in, a prompt out; token ids in, a reply out.

chat = ChatFormat(tokenizer)
prompt = chat.prompt(messages_from_json(history), parse_tools(tools), thinking, layout)
parser, constraint = chat.parser(prompt), chat.constraint(prompt)
# For each step: sample within constraint.allowed(), which is None when anything goes.
constraint.accept(token)
events = parser.feed(token)
# At the end:
events = parser.finish()
response = parser.reply().to_json()
"""

from ailia_py.chat.chat_format import ChatFormat
from ailia_py.chat.events import CallArguments, CallStart, Content, Event, Reasoning, fold
from ailia_py.chat.formats.reply import ReplyParser
from ailia_py.chat.grammar.constraint import Constraint
from ailia_py.chat.history import messages_from_json
from ailia_py.chat.messages import Message, ToolCall, message_from_struct
from ailia_py.chat.prompt import MEDIA_ID, Layout, PlacedMedia, Prompt
from ailia_py.chat.tools import (
    ResponseFormat,
    Tool,
    parse_grammar,
    parse_response_format,
    parse_tools,
)

__all__ = [
    "MEDIA_ID",
    "CallArguments",
    "CallStart",
    "ChatFormat",
    "Constraint",
    "Content",
    "Event",
    "Layout",
    "Message",
    "PlacedMedia",
    "Prompt",
    "Reasoning",
    "ReplyParser",
    "ResponseFormat",
    "Tool",
    "ToolCall",
    "fold",
    "message_from_struct",
    "messages_from_json",
    "parse_grammar",
    "parse_response_format",
    "parse_tools",
]
