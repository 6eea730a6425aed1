"""Holds one reply to its tools and its response format, a token at a time."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ailia_py.chat.formats.reply import ReplyParser, State
from ailia_py.chat.grammar.grammars import Grammars
from ailia_py.chat.grammar.lark import BLANKS
from ailia_py.chat.grammar.preview import Preview
from ailia_py.chat.grammar.rules import JsonRules
from ailia_py.chat.prompt import Prompt
from ailia_py.chat.tools import ResponseFormat, Tool
from ailia_py.errors import InvalidInputError, ReplyParseError

if TYPE_CHECKING:
    import torch
    from llguidance import LLMatcher

__all__ = ["STOP", "Constraint"]

STOP = 'start: ""'


class Constraint:
    """Follows the reply with a parser of its own; each stretch between markers has its grammar.

    Free text and thoughts have none. There, only a marker that may not come is masked out.
    Once thoughts have taken `thinking_budget` tokens, only their closing marker may come.
    """

    parser_type: type[ReplyParser] = ReplyParser
    _pads_answer = True  # whether models write white space between a thought and the answer

    def __init__(
        self,
        grammars: Grammars,
        prompt: Prompt,
        tool_choice: Any,
        parallel_calls: bool,
        response_format: ResponseFormat | None,
        thinking_budget: int | None = None,
    ) -> None:
        self._grammars, self._format, self._prompt = grammars, grammars.format, prompt
        self._tools, self._required = _chosen(prompt.tools, tool_choice)
        only_one = isinstance(tool_choice, Mapping) or self._format.call_is_whole_reply
        self._several = parallel_calls and not only_one
        self._answer = response_format
        self._budget = thinking_budget if self._format.thought else None
        self._thought_tokens = 0
        self._idle = not prompt.tools and response_format is None and self._budget is None
        self._parser = self.parser_type(grammars.tokenizer, grammars.format, prompt)
        self._bans: dict[tuple[Any, ...], list[int]] = {}
        self._matcher = None if self._idle else self._start(self._parser.state)

    def allowed(self) -> torch.Tensor | None:
        """Which tokens may come next, as booleans on the CPU; None when all may."""
        if self._idle:
            return None
        import numpy as np  # here, so that messages and tools can be checked without these
        import torch

        banned = self._banned()
        if (closing := self._closing_token()) is not None:
            mask, banned = np.arange(len(self._grammars.tokenizer)) == closing, []
        elif self._matcher is not None:
            mask = self._grammars.mask(self._matcher)
            if self._matcher.is_error():
                raise ReplyParseError(f"the grammar gave up: {self._matcher.get_error():.300}")
        elif banned:
            mask = np.ones(len(self._grammars.tokenizer), np.bool_)
        else:
            return None
        mask[banned] = False
        return torch.from_numpy(mask)

    def accept(self, token: int) -> None:
        """Move past a token that was committed."""
        if self._idle:
            return
        parser = self._parser
        before, held, exits = parser.state, parser.held, parser.exits()
        parser.feed(token)
        self._thought_tokens += before == "thought"
        if parser.state != before:
            self._matcher = self._start(parser.state)
            data = held.encode() + self._grammars.tokenizer.token_bytes(token)
            for marker in exits.keys() - self._format.marker_ids:
                if self._matcher is not None and (beyond := data.partition(marker.encode())[2]):
                    self._matcher.consume_tokens(self._grammars.spell(beyond) or [])
        elif self._matcher is not None and token not in self._grammars.tokenizer.stop_ids:
            self._matcher.consume_token(token)

    def preview(self) -> Preview | None:
        """The grammar of the present stretch, to try tokens on; None in free text."""
        return None if self._matcher is None else Preview(self._grammars, self._matcher)

    @property
    def _may_call(self) -> bool:
        started_answer = self._answer is not None and self._parser.has_content
        called = self._parser.call_count and not self._several
        return bool(self._tools) and not started_answer and not called

    @property
    def _may_think(self) -> bool:
        return self._budget is None or self._thought_tokens < self._budget

    def _closing_token(self) -> int | None:
        """The next token of the marker that ends a thought, once the budget is spent."""
        if self._may_think or self._parser.state != "thought":
            return None
        assert self._format.thought is not None
        if (closer := self._format.thought[1]) in self._format.marker_ids:
            return self._format.marker_ids[closer]
        rest = self._grammars.spell(closer.removeprefix(self._parser.held).encode())
        return rest[0] if rest else None

    @cached_property
    def _call_grammar(self) -> str:
        return self._format.call_grammar(self._tools, self._several)

    def _start(self, state: State) -> LLMatcher | None:
        grammar = self._grammar(state)
        return None if grammar is None else self._grammars.matcher(grammar)

    def _grammar(self, state: State) -> str | None:
        """What may follow on entering a state: up to the next marker, or to the reply's end."""
        format, parser = self._format, self._parser
        if state == "call":
            return self._call_grammar if self._tools else None
        if state == "thought":
            return None
        if parser.call_count and not self._several:
            return STOP
        if not self._required and self._answer is None:
            return None
        options = [format.symbol(format.call[0])] if self._tools else []
        if parser.call_count:
            return f"start: ({BLANKS} {options[0]})?" if options else STOP
        if format.thought and self._prompt.thinking and self._may_think and not parser.has_thought:
            options.append(format.symbol(format.thought[0]))
        if self._required or self._answer is None:
            return f"start: {BLANKS} ({' | '.join(options)})"
        return self._answer_grammar(options)

    def _answer_grammar(self, options: list[str]) -> str:
        """The formatted answer, or one of the other `options`."""
        assert self._answer is not None
        choices = " | ".join([*options, "answer"])
        if self._answer.rules:  # it says what white space the answer has; a thought's is dropped
            blanks = BLANKS if self._parser.has_thought and self._pads_answer else ""
            return f"start: {blanks} ({choices})\n{self._answer.rules}"
        # Where a key opens a call, a blank before the colon lets an answer begin with that key.
        ambiguous = self._format.call_is_whole_reply and self._prompt.tools
        rules = JsonRules(self._answer.ordered, "/ ?: ?/" if ambiguous else "/: ?/")
        answer = f"answer: {rules.value(self._answer.enforced)}"
        return "\n".join([f"start: {BLANKS} ({choices})", answer, *rules.lines])

    def _banned(self) -> list[int]:
        parser = self._parser
        if parser.state == "call":
            return []
        exits = parser.exits()
        closed = {"call": not self._may_call, "thought": not self._may_think}
        key = (parser.state, parser.held, *closed.values(), parser.call_count > 0, *exits)
        if key not in self._bans:
            self._bans[key] = banned = []
            for marker, state in exits.items():
                completions = self._grammars.completions(marker, parser.held)
                if closed.get(state):
                    banned += [token for token, _ in completions]
                elif beyond := [(token, data) for token, data in completions if data]:
                    banned += self._misfits(beyond, state)
            if parser.state == "thought" and (self._required or self._answer is not None):
                banned += self._grammars.tokenizer.stop_ids
        return self._bans[key]

    def _misfits(self, completions: list[tuple[int, bytes]], state: State) -> list[int]:
        """A token can end a text marker and run on; what it adds must fit the next grammar."""
        if (matcher := self._start(state)) is None:
            return []
        spelled = ((token, self._grammars.spell(data)) for token, data in completions)
        return [t for t, ids in spelled if not ids or matcher.validate_tokens(ids) < len(ids)]


def _chosen(tools: tuple[Tool, ...], choice: Any) -> tuple[tuple[Tool, ...], bool]:
    """The tools that may be called, and whether one must be."""
    if choice in (None, "auto", "none"):
        return () if choice == "none" else tools, False
    if choice == "required":
        if not tools:
            raise InvalidInputError("tool_choice is 'required', but no tools are given")
        return tools, True
    function = choice.get("function") if isinstance(choice, Mapping) else None
    if not isinstance(function, Mapping) or choice.get("type") != "function":
        raise InvalidInputError("tool_choice must be auto, none, required or a named function")
    if not (named := tuple(tool for tool in tools if tool.name == function.get("name"))):
        raise InvalidInputError(f"tool_choice names {function.get('name')!r}, which is not a tool")
    return named, True
