"""The examples of a run, held compactly, split for a held-out loss and padded into batches."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ailia_py.errors import InvalidInputError

from .chat_files import Entry
from .labels import IGNORED, Example
from .layouts import Chat
from .media_cache import MediaCache, media_key

__all__ = ["LabelledChat", "Row", "batch_of", "digest_of", "hold_out", "rows_of"]

_FEWEST_TO_SPLIT = 100  # among fewer chats, each may hold something that no other teaches
_SHARE, _MOST_HELD_OUT = 0.05, 200


class Row(NamedTuple):
    """An `Example` with only the keys of its media, whose bytes need not stay in memory."""

    ids: Tensor
    labels: Tensor
    media: list[str]

    @property
    def learned(self) -> int:
        return int((self.labels != IGNORED).sum())


class LabelledChat(NamedTuple):
    entry: Entry
    digest: str
    rows: list[Row]

    @classmethod
    def of(cls, entry: Entry, chat: Chat, examples: Iterable[Example]) -> "LabelledChat":
        rows = [
            Row(
                torch.tensor(each.input_ids, dtype=torch.int32),
                torch.tensor(each.labels, dtype=torch.int32),
                [media_key(item) for item in each.media],
            )
            for each in examples
        ]
        # Not of the ids: templates write today's date, and a run may go on tomorrow.
        turns = [
            [
                turn.message.to_json(),
                [part if isinstance(part, str) else [part.digest] for part in turn.message.parts],
                turn.trained,
            ]
            for turn in chat.turns
        ]
        tools = [tool.definition for tool in chat.tools]
        return cls(entry, digest_of([turns, tools, chat.thinking, chat.template_kwargs]), rows)


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:24]


def rows_of(chats: Iterable[LabelledChat]) -> list[Row]:
    return [row for chat in chats for row in chat.rows]


def hold_out(
    chats: Sequence[LabelledChat], share: float | None, seed: int
) -> tuple[list[LabelledChat], list[LabelledChat]]:
    """Those to learn, and those held out. Copies of a chat stay on one side."""
    digests = sorted({chat.digest for chat in chats}, key=lambda each: digest_of([seed, each]))
    if share is None:
        enough = len(digests) >= _FEWEST_TO_SPLIT
        count = min(round(_SHARE * len(digests)), _MOST_HELD_OUT) if enough else 0
    else:
        count = max(1, round(share * len(digests))) if share else 0
    if count >= len(digests):
        raise InvalidInputError(f"holding out {share:.0%} of the chats leaves none to learn")
    held = set(digests[:count])
    return [x for x in chats if x.digest not in held], [x for x in chats if x.digest in held]


def batch_of(rows: Sequence[Row], cache: MediaCache) -> dict[str, Tensor]:
    """Padded on the right, where no real token sees it, so that it needs no mask."""
    batch = {
        "input_ids": pad_sequence([row.ids.long() for row in rows], True, 0),
        "labels": pad_sequence([row.labels.long() for row in rows], True, IGNORED),
    }
    if keys := [key for row in rows for key in row.media]:
        batch["media"] = torch.cat([cache.read(key) for key in keys])
    return batch
