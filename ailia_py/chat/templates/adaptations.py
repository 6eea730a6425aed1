"""Rewrites of a history, each for one thing that some templates cannot take. None loses text."""

import itertools
import json
from collections.abc import Callable, Iterable, Sequence

from ailia_py.chat.formats import Turn

__all__ = [
    "AFTER_FORMAT",
    "BEFORE_FORMAT",
    "REWRITE_REPLIES",
    "Adaptation",
    "answer_before_user",
    "as_transcript",
    "calls_in_words",
    "end_with_user",
    "fold_late_system",
    "fold_system",
    "merge_assistants",
    "merge_users",
    "merged",
    "paragraphs",
    "result_in_words",
    "split_text_from_calls",
    "start_with_user",
    "user_before_calls",
    "user_turn",
]

Adaptation = Callable[[list[Turn]], list[Turn]]

NO_ANSWER = "..."  # some templates refuse an empty assistant turn


def paragraphs(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def user_turn(content: str = "") -> Turn:
    return {"role": "user", "content": content}


def merged(turns: Sequence[Turn]) -> Turn:
    """One turn, in the role of the last, with the text, thoughts and calls of them all."""
    whole = turns[-1] | {"content": paragraphs(turn["content"] for turn in turns)}
    if reasoning := paragraphs(turn.get("reasoning_content", "") for turn in turns):
        whole["reasoning_content"] = reasoning
    if calls := [call for turn in turns for call in turn.get("tool_calls", ())]:
        whole["tool_calls"] = calls
    return whole


def result_in_words(result: Turn) -> Turn:
    source = f"The function {result['name']}" if result["name"] else "A function"
    return user_turn(f"{source} returned this result:\n{result['content']}")


def fold_system(turns: list[Turn]) -> list[Turn]:
    """System text joins the user turn after it, or else the one before, or else becomes one."""
    folded: list[Turn] = []
    held: list[Turn] = []
    for turn in [*turns, None]:
        if turn and turn["role"] == "system":
            held.append(turn)
            continue
        if held and turn and turn["role"] == "user":
            turn = merged([*held, turn])
        elif held:
            before = [folded.pop()] if folded and folded[-1]["role"] == "user" else []
            if before or not turn or any(each["content"] for each in held):
                folded.append(merged([*before, *held, user_turn()]))
        held = []
        folded += [turn] if turn else []
    return folded


def fold_late_system(turns: list[Turn]) -> list[Turn]:
    """The leading system turns become one, and the others join user turns."""
    start = _count_leading_system(turns)
    return ([merged(turns[:start])] if start else []) + fold_system(turns[start:])


def merge_users(turns: list[Turn]) -> list[Turn]:
    return _merge_neighbours(turns, "user")


def merge_assistants(turns: list[Turn]) -> list[Turn]:
    return _merge_neighbours(turns, "assistant")


def start_with_user(turns: list[Turn]) -> list[Turn]:
    """A greeting stays the assistant's, as the answer to an empty question."""
    start = _count_leading_system(turns)
    if turns[start:] and turns[start]["role"] == "user":
        return turns
    return [*turns[:start], user_turn(), *turns[start:]]


def end_with_user(turns: list[Turn]) -> list[Turn]:
    """For templates in which only a user turn's end opens a reply."""
    return [*turns, user_turn()] if turns[-1]["role"] == "assistant" else turns


def split_text_from_calls(turns: list[Turn]) -> list[Turn]:
    split: list[Turn] = []
    for turn in turns:
        if "tool_calls" in turn and turn["content"].strip():
            split.append({key: value for key, value in turn.items() if key != "tool_calls"})
            turn = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
        split.append(turn)
    return split


def user_before_calls(turns: list[Turn]) -> list[Turn]:
    """For templates that count roles and skip tool rounds, as is the next."""
    return _insert(turns, lambda a, b: a["role"] == "assistant" and "tool_calls" in b, user_turn())


def answer_before_user(turns: list[Turn]) -> list[Turn]:
    answer = {"role": "assistant", "content": NO_ANSWER}
    return _insert(turns, lambda a, b: (a["role"], b["role"]) == ("tool", "user"), answer)


def calls_in_words(turns: list[Turn]) -> list[Turn]:
    """Leaves no call and no result for the template, or the reply format, to write."""
    told = []
    for turn in turns:
        lines = [
            f"I called the function {call['function']['name']} with "
            + json.dumps(call["function"]["arguments"], ensure_ascii=False)
            for call in turn.get("tool_calls", ())
        ]
        turn = {key: value for key, value in turn.items() if key != "tool_calls"}
        turn["content"] = paragraphs([turn["content"], *lines])
        told.append(result_in_words(turn) if turn["role"] == "tool" else turn)
    return told


def as_transcript(turns: list[Turn]) -> list[Turn]:
    """For templates that read a single message."""
    lines = (f"{turn['role'].capitalize()}: {turn['content']}" for turn in turns if turn["content"])
    return [user_turn(paragraphs(lines))]


# In the order of use. Between them, the reply format may turn tools and results into turns.
BEFORE_FORMAT: tuple[Adaptation, ...] = (
    calls_in_words,
    as_transcript,
    fold_late_system,
    start_with_user,
    end_with_user,
    split_text_from_calls,
    user_before_calls,
    answer_before_user,
)
AFTER_FORMAT: tuple[Adaptation, ...] = (fold_system, merge_users, merge_assistants)
# After these, an assistant's turn is no longer what the model would write.
REWRITE_REPLIES = frozenset({calls_in_words, as_transcript, split_text_from_calls})


def _count_leading_system(turns: list[Turn]) -> int:
    return next((i for i, turn in enumerate(turns) if turn["role"] != "system"), len(turns))


def _merge_neighbours(turns: list[Turn], role: str) -> list[Turn]:
    result: list[Turn] = []
    for joins, group in itertools.groupby(
        turns, lambda turn: turn["role"] == role and "tool_calls" not in turn
    ):
        run = list(group)
        result += [merged(run)] if joins else run
    return result


def _insert(turns: list[Turn], between: Callable[[Turn, Turn], bool], filler: Turn) -> list[Turn]:
    result = turns[:1]
    for before, after in itertools.pairwise(turns):
        result += [dict(filler), after] if between(before, after) else [after]
    return result
