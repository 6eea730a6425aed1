"""What a test gets from the fixture `ailia_script`."""

import os
import sys
import traceback
from collections.abc import Mapping
from typing import Any

from ailia_py.compat.scripting.calls import SETTERS, Call
from ailia_py.compat.scripting.harness import Harness
from ailia_py.compat.scripting.script import Script

__all__ = ["ScriptFixture"]


class ScriptFixture:
    """Each method adds a line to the test's script; `keys` are that line's other keys.

    `calls` has every call of the app so far, on any handle and in any thread.
    """

    def __init__(self) -> None:
        self.calls: list[Call] = []
        self._script = Script("ailia_script")
        self.harness = Harness(self._script, self.calls.append)

    def reply(self, text: str = "", **keys: Any) -> None:
        """Answer a prompt with `text`."""
        self.add({"reply": text, **keys})

    def tool_call(self, name: str, arguments: Mapping[str, Any] | str = "{}", **keys: Any) -> None:
        """Answer a prompt by calling the tool `name`. Text that is no JSON object is malformed."""
        self.add({"tool_calls": [{"name": name, "arguments": arguments}], **keys})

    def fail(self, status: str | int, **keys: Any) -> None:
        """Fail a prompt with `status`; with `on`, the call of that name."""
        self.add({"status": status, **keys})

    def set(self, **settings: Any) -> None:
        """Describe the machine and the model: `backends`, `vision`, `context_size` and so on."""
        self.add(settings)

    def add(self, *lines: Mapping[str, Any]) -> None:
        """Add `lines` as a script file would hold them."""
        frames = traceback.walk_stack(sys._getframe())
        frame, number = next(each for each in frames if each[0].f_globals is not globals())
        where = f"{frame.f_code.co_filename}, line {number}"
        self._script.add(*((where, dict(line)) for line in lines))

    def load(self, path: str | os.PathLike[str]) -> None:
        """Add the lines of the script or trace at `path`."""
        self._script.read(path)

    @property
    def prompts(self) -> list[list[dict[str, Any]]]:
        """The history of each prompt that passed ailia's checks, as JSON messages."""
        asked = (call.arguments for call in self.calls if call.name in SETTERS)
        return [arguments["messages"] for arguments in asked if "messages" in arguments]

    @property
    def unused(self) -> list[str]:
        """Where each line was added that the app has not used up."""
        return self._script.unused
