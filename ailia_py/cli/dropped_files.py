"""Paths of pictures and recordings in what a user types, or drops on a terminal."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from .options import local_path

__all__ = ["Mention", "find_mentions", "pasted_paths", "without_paths"]

_IMAGES = "png|jpe?g|jfif|webp|gif|bmp|tiff?|hei[cf]|avif|tga|psd|hdr|pic"
_AUDIO = "wav|mp3|flac|og[ga]|opus|m4a|webm|aac|amr|aiff?|caf"
_END = re.compile(
    rf"""\.(?:(?P<image>{_IMAGES})|{_AUDIO})['"]?(?=[.,;:!?)]*(?:\s|$))""", re.IGNORECASE
)
# A dropped path lands at the cursor, which may stand right after a question mark.
_ANCHOR = r"(?:~|\.\.?)?/(?![/ ])|[A-Za-z]:(?:\\|/(?!/))|\.\.?\\(?=\w)"
_START = re.compile(rf"""['"]?(?:file:///|file://localhost/|(?<![\w./~])(?:{_ANCHOR}))""")
_LAST_WORD = re.compile(r"""'[^']+'$|"[^"]+"$|(?<![^\s(])(?:\\ |[^\s(])+$""")
_LONGEST_PATH = 1024
_MOST_STARTS = 8


class Mention(NamedTuple):
    kind: str  # "image" or "audio"
    start: int
    end: int
    path: str | None  # None if there is no such file
    is_anchored: bool  # it begins as only a path or a URL does, and so is no part of a sentence


def find_mentions(text: str) -> Iterator[Mention]:
    """Each name in `text` that ends as a picture's or a recording's does."""
    taken = 0
    for ending in _END.finditer(text):
        kind, end = "image" if ending["image"] else "audio", ending.end()
        first = max(taken, end - _LONGEST_PATH)
        first = max(first, text.rfind("\n", first, end) + 1)
        starts = [found.start() for found in _START.finditer(text, first, end)][-_MOST_STARTS:]
        candidates = [(start, True) for start in starts]
        word = _LAST_WORD.search(text, first, end)
        if word and not word[0].lstrip("'\"").startswith(("//", "\\\\")):  # Windows would dial it
            candidates.append((word.start(), False))
        for start, is_anchored in candidates:
            paths = pasted_paths(text[start:end])
            if len(paths) == 1 and os.path.isfile(paths[0]):  # noqa: PTH113
                is_code = text[first:start].rstrip().endswith(("(", "[", "="))
                yield Mention(kind, start, end, paths[0], is_anchored and not is_code)
                taken = end
                break
        else:
            if word and "://" in word[0]:
                yield Mention(kind, word.start(), end, None, True)
            elif whole := [start for start in starts if len(_words(text[start:end])) == 1]:
                yield Mention(kind, whole[0], end, None, True)
                taken = end


def without_paths(text: str, mentions: list[Mention]) -> str:
    """`text` less its anchored `mentions`."""
    pieces, position = [], 0
    for mention in mentions:
        if mention.is_anchored:
            pieces.append(text[position : mention.start].strip(" "))
            position = mention.end
    return " ".join(filter(None, [*pieces, text[position:].strip(" ")])) if pieces else text


def pasted_paths(text: str) -> list[str]:
    """Paths as they are typed, or dropped on a terminal: quoted, escaped, or as file URLs."""
    whole, paths = _local(text), [_local(word) for word in _words(text)]
    exists = os.path.exists  # unlike pathlib's, it raises nothing on an overlong name
    is_split = len(paths) == 1 or any(map(exists, paths))
    return paths if is_split and not exists(whole) else [whole]


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text.replace("\\", "\\\\") if os.name == "nt" else text)
    except ValueError:  # a lone apostrophe
        return []


def _local(path: str) -> str:
    if url := re.match("file://(?:localhost)?(/.*)", path):
        from urllib.request import url2pathname

        return url2pathname(url[1])
    return str(local_path(path))
