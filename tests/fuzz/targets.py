"""The fuzzer's targets. A new one is a line here, and its name in `__main__.py`."""

from collections.abc import Callable
from typing import NamedTuple

from fuzz import chats, files
from fuzz.json_edits import json_mutator


class Target(NamedTuple):
    runs: int  # by default; together they make a million
    seeds: Callable[[], list[bytes]]
    run: Callable[[bytes], bool]  # whether the input was accepted; a finding raises
    mutate: Callable[..., bytes] = lambda data, rng, mutate_bytes: mutate_bytes(data)
    longest: int = 8192  # bytes


TARGETS = {
    "gguf": Target(400_000, files.gguf_seeds, files.open_gguf),
    "loading": Target(10_000, files.edit_seeds, files.load, json_mutator(files.edit_words)),
    "images": Target(350_000, files.image_seeds, files.read_image),
    "audio": Target(15_000, files.audio_seeds, files.read_audio),
    "replies": Target(200_000, chats.reply_seeds, chats.parse_reply, longest=160),
    "histories": Target(
        30_000, chats.history_seeds, chats.render, json_mutator(chats.history_words)
    ),
    "schemas": Target(
        20_000, chats.schema_seeds, chats.constrain, json_mutator(chats.schema_words)
    ),
}
