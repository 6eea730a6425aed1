"""Puts each tool result behind its call: most templates show no ids, so models pair by position."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable

from ailia_py.chat.formats import Turn
from ailia_py.chat.templates.adaptations import merged, result_in_words

__all__ = ["NO_RESULT", "pair_results"]

NO_RESULT = "No result yet."


def pair_results(turns: Iterable[Turn]) -> list[Turn]:
    """The history with one result for each call, straight after it and in the calls' order.

    A result that answers no call of the assistant's latest turns is told in a user turn.
    """
    paired: list[Turn] = []
    names: dict[str, str] = {}  # of every call so far, by id
    runs = [list(run) for _, run in itertools.groupby(turns, lambda t: t["role"] == "assistant")]
    if runs and runs[0][0]["role"] != "assistant":
        runs.insert(0, [])
    for said, heard in itertools.zip_longest(runs[::2], runs[1::2], fillvalue=list[Turn]()):
        results: dict[str, deque[int]] = defaultdict(deque)
        for place, turn in enumerate(heard):
            if turn["role"] == "tool":
                results[turn["tool_call_id"]].append(place)
        said, taken = _answered_together(said, results), set()
        for turn in said:
            paired.append(turn)
            calls = turn.get("tool_calls", ())
            answers = []
            for call in calls:
                names[call["id"]] = call["function"]["name"]
                if turn is said[-1] and results[call["id"]]:
                    taken.add(place := results[call["id"]].popleft())
                    answers.append(heard[place]["content"])
                else:
                    answers.append(NO_RESULT)
            paired += _results(calls, answers)
        for place, turn in enumerate(heard):
            if turn["role"] != "tool":
                paired.append(turn)
            elif place not in taken:
                name = turn["name"] or names.get(turn["tool_call_id"], "")
                paired.append(result_in_words(turn | {"name": name}))
    return paired


def _answered_together(said: list[Turn], results: dict[str, deque[int]]) -> list[Turn]:
    """Some clients send each call, and the text beside it, as a message of its own."""
    unclaimed = {id: len(places) for id, places in results.items()}
    first = len(said)
    for index in reversed(range(len(said))):
        for call in said[index].get("tool_calls", ()):
            if unclaimed.get(call["id"]):
                unclaimed[call["id"]] -= 1
                first = index
    return [*said[:first], merged(said[first:])] if said[first:] else said


def _results(calls: list[Turn], answers: list[str]) -> list[Turn]:
    """Templates look a result's call up by id, so missing or repeated ids are replaced."""
    if len({call["id"] for call in calls} - {""}) < len(calls):
        for index, call in enumerate(calls):
            call["id"] = f"call_{index}"
    return [
        {"role": "tool", "content": text, "tool_call_id": c["id"], "name": c["function"]["name"]}
        for c, text in zip(calls, answers, strict=True)
    ]
