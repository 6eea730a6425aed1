"""A script's lines, and which of them are still to come. All handles of a process share one."""

import os
import threading
import time
from collections import Counter, OrderedDict, deque
from typing import Any

from ailia_loaders.text_file import read_text
from ailia_py.compat.scripting.calls import Question, short_name
from ailia_py.compat.scripting.conditions import unmet
from ailia_py.compat.scripting.lines import CallLine, ReplyLine, read_line
from ailia_py.compat.scripting.reading import located, objects_in, path_matches
from ailia_py.compat.scripting.replay import Replay, difference
from ailia_py.errors import ScriptError

__all__ = ["DEFAULT_CONTEXT", "Script"]

DEFAULT_CONTEXT = 131_072  # Gemma 4 E2B's
_DEFAULTS = {"vision": True, "audio": True, "backends": [("CPU", "Scripted CPU")]}


class Script:
    """Errors call it `name`. Hold `lock` from `find` to `use`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.settings: dict[str, Any] = {}
        self.replay = Replay()
        self.lock = threading.RLock()
        self._replies: deque[ReplyLine] = deque()  # not yet used up
        self.call_lines: list[CallLine] = []
        self._seen: Counter[ReplyLine | CallLine] = Counter()
        self._places: dict[ReplyLine | CallLine, int] = {}
        self._unfinished = OrderedDict[ReplyLine, float]()  # with the plays still to end

    def read(self, path: str | os.PathLike[str]) -> "Script":
        """Add the lines of the script or trace at `path`."""
        with located("the script"):
            text = read_text(path)
        self.add(*objects_in(text, os.fspath(path)))
        return self

    def add(self, *entries: tuple[str, dict[str, Any]]) -> None:
        """Add lines, each given as its place (for errors) and its JSON object."""
        with self.lock:
            for where, entry in entries:
                with located(where):
                    line = (self.replay.add if "call" in entry else read_line)(entry, where)
                if isinstance(line, dict):
                    self.settings |= line
                elif line is not None:
                    self._append(line)
            if any("call" in entry or "match" in entry for _, entry in entries):
                self._drop_replaced()

    def setting(self, name: str, path: object = "") -> Any:
        """As the script sets it, or as it was recorded for the file at `path`, or the default."""
        found = self.settings.get(name), self.replay.fact(path, name), _DEFAULTS.get(name)
        return next((value for value in found if value is not None), None)

    @property
    def unused(self) -> list[str]:
        """The places of the lines that have not been used as often as they were to be."""
        with self.lock:
            replies = [x for x in self._replies if x in self._unfinished or not self._seen[x]]
            calls = [x for x in self.call_lines if self._seen[x] < x.after + _finite(x.times)]
            left = {*replies, *calls}
            return [line.where for line in self._places if line in left]

    def find(self, question: Question) -> ReplyLine | None:
        """The first line that is left and answers `question`."""
        return next((line for line in self._replies if self._answers(line, question)), None)

    def use(self, line: ReplyLine) -> None:
        self._seen[line] += 1
        if self._seen[line] >= line.times:
            self._replies.remove(line)

    def finish(self, line: ReplyLine) -> None:
        """A play of `line` has ended or was given up, so the lines below it may take effect."""
        with self.lock:
            if line in self._unfinished:
                self._unfinished[line] -= 1
                if not self._unfinished[line]:
                    del self._unfinished[line]

    def unanswered(self, question: Question) -> ScriptError:
        """The error for a `question` that no line answers."""
        last = question.messages[-1]
        if not self._replies:
            had_some = any(isinstance(line, ReplyLine) for line in self._places)
            why = "Its replies are used up" if had_some else "It has no replies"
        elif (line := self._replies[0]).recording is not None:
            why = f"The next recorded prompt ({line.where}) "
            why += difference(line.recording.key, question.key)
        else:
            key = unmet(line.condition, question) or ""
            why = f"The next reply ({line.where}) wants {key}: {line.condition[key]!r:.100}"
        return ScriptError(
            f"no line of {self.name} answers the prompt that ends with the {last.role} message "
            f"{last.text!r:.200}. {why}"
        )

    def intercept(self, name: str, path: object = None) -> None:
        """Delay the call `name`, or raise its failure, if a line asks for that now."""
        with self.lock:
            first = next(iter(self._unfinished), None)
            reached = len(self._places) if first is None else self._places[first]
            waiting = (line for line in self.call_lines if self._places[line] < reached)
            chosen = None
            for line in (*waiting, *self.replay.failures):
                if line.name != short_name(name) or not _concerns(line, path):
                    continue
                if chosen is None or self._seen[line] < line.after:
                    self._seen[line] += 1
                    if line.after < self._seen[line] <= line.after + line.times:
                        chosen = line
        if chosen is not None:
            time.sleep(chosen.delay)
            if chosen.failure:
                raise chosen.failure.error()

    def _append(self, line: ReplyLine | CallLine) -> None:
        self._places[line] = len(self._places)
        if isinstance(line, CallLine):
            self.call_lines.append(line)
            return
        self._replies.append(line)
        if line.times != float("inf"):
            self._unfinished[line] = line.times

    def _drop_replaced(self) -> None:
        kept = self.replay.current(self._replies, self.settings.get("match") == "order")
        for line in set(self._replies).difference(kept):
            self._unfinished.pop(line, None)
        self._replies = deque(kept)

    def _answers(self, line: ReplyLine, question: Question) -> bool:
        if line.recording is None:
            return unmet(line.condition, question) is None
        return self.settings.get("match") == "order" or line.recording.key == question.key


def _concerns(line: CallLine, path: object) -> bool:
    return line.path is None or path_matches(str(path), line.path)


def _finite(times: float) -> float:
    return 1 if times == float("inf") else times
