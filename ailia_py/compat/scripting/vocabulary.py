"""How a scripted model writes: in Gemma 4's markers, with a token for each word it meets."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

from ailia_py.chat.formats.gemma4 import Gemma4
from ailia_py.errors import InvalidInputError

__all__ = ["SPLITS", "Piece", "Vocabulary", "pieces_of"]

_QUOTE = Gemma4.quote or ""
_ENDS = ("<bos>", "<turn|>")
_FORMAT = (*Gemma4.call, *(Gemma4.thought or ()), _QUOTE)
_MARKERS = (*_ENDS, *_FORMAT, "<|turn>", "<|think|>", "<|tool>", "<tool|>", "<|image>", "<|audio>")
_MARKER = re.compile(f"({'|'.join(map(re.escape, _MARKERS))})")
# About as many tokens as real vocabularies take for English and for Japanese.
_WORD = re.compile(r" ?[A-Za-z]{1,11}|\s{1,12}|.", re.DOTALL)
_BARE_KEY = re.compile(r"\w+")

SPLITS = {
    "words": lambda text: [word.encode() for word in _WORD.findall(text)],
    "characters": lambda text: [character.encode() for character in text],
    "bytes": lambda text: [bytes([byte]) for byte in text.encode()],
}

_TEMPLATE = """\
{%- macro show(x) -%}
  {%- if x is string %}<|"|>{{ x }}<|"|>
  {%- elif x is mapping %}{{ '{' }}
    {%- for key in x %}{{ key }}:{{ show(x[key]) }}{{ ',' * (not loop.last) }}{% endfor %}{{ '}' }}
  {%- elif x is iterable %}[{% for y in x %}{{ show(y) }}{{ ',' * (not loop.last) }}{% endfor %}]
  {%- else %}{{ x | lower }}{% endif -%}
{%- endmacro -%}
{{ bos_token }}{{ '<|think|>' if enable_thinking else '' }}
{%- for tool in tools or [] %}<|tool>{{ show(tool.function) }}<tool|>{% endfor -%}
{%- for turn in messages %}<|turn>{{ turn.role }}
  {{- ' ' + turn.name + ' ' + turn.tool_call_id if turn.role == 'tool' else '' }}
  {{- '\\n' + turn.content }}
  {%- for call in turn.tool_calls or [] -%}
    <|tool_call>call:{{ call.function.name }}{{ show(call.function.arguments) }}<tool_call|>
  {%- endfor %}{{ '<turn|>\\n' }}
{%- endfor %}{{ '<|turn>assistant\\n' }}"""


class Piece(NamedTuple):
    """One delta. Text that merely spells a marker is not one."""

    data: bytes
    is_marker: bool = False

    @classmethod
    def raw(cls, data: bytes) -> Self:
        return cls(data, data.decode(errors="replace") in _FORMAT)


def pieces_of(
    thought: str | None,
    text: str,
    calls: Sequence[tuple[str, Mapping[str, Any] | str]],
    split: str = "words",
) -> list[Piece]:
    """The deltas of a reply. A call whose arguments are a string is written so, and left open."""
    parts: list[str | Piece] = []
    if thought is not None:
        opener, closer = map(_marker, Gemma4.thought or ())
        parts += [opener, Gemma4.thought_label + thought, closer]
    parts.append(text)
    for name, arguments in calls:
        opener, closer = map(_marker, Gemma4.call)
        parts += [opener, f"call:{name}"]
        parts += [arguments] if isinstance(arguments, str) else [*_written(arguments), closer]
    return [
        piece
        for part in parts
        for piece in ([part] if isinstance(part, Piece) else map(Piece, SPLITS[split](part)))
    ]


def _marker(spelling: str) -> Piece:
    return Piece(spelling.encode(), True)


def _written(value: Any) -> Iterator[str | Piece]:
    if isinstance(value, str):
        yield from (_marker(_QUOTE), value, _marker(_QUOTE))
    elif isinstance(value, Mapping):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield "," * bool(index)
            yield from [key] if _BARE_KEY.fullmatch(key) else _written(key)
            yield from (":", *_written(item))
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield from ("," * bool(index), *_written(item))
        yield "]"
    else:
        yield json.dumps(value)


class Vocabulary:
    """Stands in for a `Tokenizer`, so that prompts and replies take the code that a model's do."""

    chat_template = _TEMPLATE
    chat_templates: Mapping[str, str] = MappingProxyType({})
    add_bos, bos_id, eos_id = True, 0, 1
    stop_ids, suppressed_ids = frozenset({eos_id}), frozenset[int]()
    marker_ids = added_ids = frozenset(range(len(_MARKERS)))

    def __init__(self) -> None:
        self.tokens: list[str] = []
        self._pieces: list[Piece] = []
        self._ids: dict[Piece, int] = {}
        self._lock = threading.Lock()
        for piece in (*map(_marker, _MARKERS), *(Piece(bytes([byte])) for byte in range(256))):
            self.id_of(piece)

    def __len__(self) -> int:
        return len(self.tokens)

    def id_of(self, piece: Piece) -> int:
        with self._lock:
            if piece not in self._ids:
                self._ids[piece] = len(self._pieces)
                self._pieces.append(piece)
                self.tokens.append(piece.data.decode(errors="backslashreplace"))
            return self._ids[piece]

    def token_id(self, text: str) -> int | None:
        return self._ids.get(Piece(text.encode(), text in _MARKERS))

    def markers_written_by(self, template: str) -> frozenset[int]:
        return self.marker_ids

    def normalize(self, text: str) -> str:
        return text

    def encode(self, text: str, special: bool = True) -> list[int]:
        return self.encode_segments([(text, special)])

    def encode_segments(self, segments: Iterable[tuple[str, bool]]) -> list[int]:
        pieces: list[Piece] = []
        for text, special in segments:
            for index, part in enumerate(_MARKER.split(text) if special else [text]):
                pieces += [_marker(part)] if index % 2 else map(Piece, SPLITS["words"](part))
        return [self.id_of(piece) for piece in pieces]

    def token_bytes(self, id: int, special: bool = False) -> bytes:
        if not 0 <= id < len(self):
            raise InvalidInputError(f"token id {id} is outside the vocabulary of {len(self)}")
        data, is_marker = self._pieces[id]
        return data if special or not is_marker else b""

    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        return b"".join(self.token_bytes(id, special) for id in ids).decode(errors="replace")
