"""Finds the adaptations that a template needs, by rendering histories whose texts are marks."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from ailia_py.chat.formats import Turn
from ailia_py.chat.templates import adaptations as adapt
from ailia_py.chat.templates.adaptations import Adaptation
from ailia_py.chat.templates.pairing import pair_results
from ailia_py.chat.templates.shield import new_mark
from ailia_py.chat.tools import Tool
from ailia_py.errors import InvalidInputError

__all__ = ["Adaptations", "Fitter"]

Adaptations = frozenset[Adaptation]

# Samples have a letter for each turn. c is a round of two calls, and t is one with text beside it.
_ROLES = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "assistant"}
_HEADER = 8  # characters before a turn's text that tell whose turn it is

# What is added, step by step, for a history that the samples did not foresee.
_FALLBACKS: tuple[set[Adaptation], ...] = (
    {adapt.start_with_user},
    {adapt.fold_late_system, adapt.merge_users, adapt.merge_assistants},
    {adapt.calls_in_words},
    {adapt.fold_system, adapt.end_with_user},
    {adapt.as_transcript},
)


class Fitter:
    """`render` writes the prompt for turns, adaptations and tools, and may change the turns.

    Adaptations follow from the template rather than from a history, as far as they can, so that a
    growing conversation keeps its prefix.
    """

    def __init__(
        self, render: Callable[[list[Turn], Adaptations, Sequence[Tool]], str], with_tools: bool
    ) -> None:
        self._render = render
        name = new_mark()
        self._tools = [Tool(name, {"name": name}, {"type": "object"})] * with_tools
        self._mark = new_mark()
        self._marks = re.compile(rf"{self._mark}\d{{7}}")

    def fit(self, turns: list[Turn], continuing: bool = False) -> Adaptations | None:
        """The adaptations with which the tools and all of `turns` reach the prompt, if any do.

        When `continuing`, the prompt ends with the last turn's text.
        """
        chosen, readable = self._needed
        if not readable:
            return None if continuing or self._ignores_messages else chosen
        unfit = {adapt.end_with_user, adapt.as_transcript} if continuing else set()
        steps = itertools.accumulate(_FALLBACKS, frozenset.union, initial=chosen)
        for each in dict.fromkeys(step - unfit for step in steps):
            text = self._marked(turns, each, continuing)
            if text is not None and all(name in text for name in self._declared):
                return each
        return None

    @cached_property
    def _ignores_messages(self) -> bool:
        """Unlike a template that alters a question's text, or refuses it in its own words."""
        questions = ([{"role": "user", "content": text}] for text in ("Why?", "How much?"))
        try:
            return len({self._render(each, self._needed[0], ()) for each in questions}) == 1
        except InvalidInputError:
            return False

    @cached_property
    def _declared(self) -> list[str]:
        """The tools' names that the template shows beside a lone question."""
        text = self._marked(_sample("u"), self._needed[0]) or ""
        return [tool.name for tool in self._tools if tool.name in text]

    @cached_property
    def _needed(self) -> tuple[Adaptations, bool]:
        """And whether the template shows a lone question; if not, marks tell nothing about it."""
        chosen: Adaptations = frozenset()

        def gaps(sample: str) -> list[str]:
            """What the template writes before each mark, and after the last."""
            text = self._marked(_sample(sample), chosen)
            return [] if text is None else self._marks.split(text)

        def shows(sample: str, *others: str) -> bool:
            """`others` differ in one role, which the template must not confuse."""
            return bool(shown := gaps(sample)) and all(gaps(other) != shown for other in others)

        def heads_both(sample: str) -> bool:
            """Whether the two turns before the last one begin alike."""
            headers = {gap[-_HEADER:] for gap in gaps(sample)[-4:-2]}
            return len(headers) == 1 and headers != {""}

        def opens_reply(sample: str) -> bool:
            return bool(shown := gaps(sample)) and shown[-1][-_HEADER:] == gaps("u")[-1][-_HEADER:]

        if not shows("su"):
            chosen |= {adapt.fold_system}
        if not shows("u"):
            return chosen, False
        probes: dict[Adaptation, Callable[[], bool]] = {  # each runs with those found before it
            adapt.merge_users: lambda: heads_both("uauua"),
            adapt.merge_assistants: lambda: heads_both("uaau"),
            adapt.start_with_user: lambda: shows("au", "uu") and shows("sau"),
            adapt.end_with_user: lambda: opens_reply("ua"),
            adapt.fold_late_system: lambda: (
                shows("ssu", "suu") and shows("suasu", "suauu", "suaau")
            ),
            adapt.calls_in_words: lambda: shows("uca"),
            adapt.answer_before_user: lambda: shows("ucu"),
            adapt.user_before_calls: lambda: shows("uaca"),
            adapt.split_text_from_calls: lambda: shows("uta"),
        }
        for adaptation, works_without in probes.items():
            if not works_without():
                chosen |= {adaptation}
        return chosen, True

    def _marked(self, turns: list[Turn], chosen: Adaptations, cut: bool = False) -> str | None:
        """The prompt with a mark for each text and each call; None unless it has them all."""
        numbers = itertools.count()
        marks = (f"{self._mark}{number:07}" for number in numbers)
        outline = [_outline(turn, marks) for turn in turns]
        last = outline[-1]["content"]
        try:
            text = self._render(outline, chosen, self._tools)
        except InvalidInputError:
            return None
        if cut:
            text = "".join(text.partition(last)[:2])
        return text if len(set(self._marks.findall(text))) == next(numbers) else None


def _outline(turn: Turn, marks: Iterator[str]) -> Turn:
    """A copy with marks for its text and its calls' names. A template may leave thoughts out."""
    outline = turn | {"content": next(marks) if turn["content"].strip() else turn["content"]}
    if "tool_calls" in turn:
        outline["tool_calls"] = [
            call | {"function": {"name": next(marks), "arguments": {}}}
            for call in turn["tool_calls"]
        ]
    return outline


def _sample(letters: str) -> list[Turn]:
    turns: list[Turn] = []
    for letter in letters:
        turns.append({"role": _ROLES[letter], "content": "" if letter == "c" else "text"})
        if letter in "ct":
            function = {"name": "f", "arguments": {}}
            calls = [{"id": id, "type": "function", "function": function} for id in "ab"]
            turns[-1:] = pair_results([turns[-1] | {"tool_calls": calls}])
    return turns
