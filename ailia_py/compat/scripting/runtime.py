"""The `Runtime` of a script. It opens no file, and never imports PyTorch."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from ailia_py.chat import Message, Prompt, Tool
from ailia_py.compat.runtime import Capabilities, ModelSettings, TokenStream, prompt_text
from ailia_py.compat.scripting.calls import Question
from ailia_py.compat.scripting.harness import current
from ailia_py.compat.scripting.player import Playback, render, scripted_chat, take_line, vocabulary
from ailia_py.compat.scripting.script import DEFAULT_CONTEXT, Script
from ailia_py.engine import Sampling
from ailia_py.errors import (
    ContextFullError,
    InvalidInputError,
    ReplyParseError,
    ScriptError,
    StateError,
)

__all__ = ["ScriptedRuntime"]


class ScriptedRuntime:
    """It follows the script in force: an app's handle may outlive a test and its script."""

    def __init__(self, settings: ModelSettings) -> None:
        if settings.n_ctx < 0:
            raise InvalidInputError(f"n_ctx must not be negative, but is {settings.n_ctx}")
        self._settings, self._latest_script = settings, current().script
        self._projector: Path | None = None
        self._has_assistant = False

    @property
    def engine(self) -> NoReturn:
        raise StateError("a scripted model has no engine and no modules")

    @property
    def n_ctx(self) -> int:
        script, asked = self._script(), self._settings.n_ctx
        recorded = script.replay.fact(self._settings.path, "context_size", asked)
        return script.settings.get("context_size") or recorded or asked or DEFAULT_CONTEXT

    @property
    def capabilities(self) -> Capabilities | None:
        if self._projector is None:
            return None
        setting = self._script().setting
        return Capabilities(*(setting(name, self._projector) for name in Capabilities._fields))

    def open_assistant(self, path: Path, n_draft: int) -> None:
        if self._has_assistant:
            raise StateError("an MTP assistant is already open")
        if n_draft < 1:
            raise InvalidInputError(f"n_draft must be at least 1, not {n_draft}")
        self._has_assistant = True

    def open_projector(self, path: Path, image_tokens: int | None) -> None:
        self._projector = path

    def check_tools(self, tools: Sequence[Tool]) -> None:
        scripted_chat().check_tools(tools)

    def token_count(self, text: str) -> int:
        recorded = self._script().replay.fact(self._settings.path, "tokens", text)
        return len(vocabulary().encode(text)) if recorded is None else recorded

    def start(
        self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool, sampling: Sampling
    ) -> TokenStream:
        script, n_ctx = self._script(), self.n_ctx
        question = Question(messages, tools, thinking, str(self._settings.path))
        found = script.find(question) if messages else None
        refused = found is not None and found.recording is not None and found.pieces is None
        # A prompt that the recorded model refused is refused again, in the same words.
        prompt = Prompt([]) if refused else render(question, self.capabilities)
        prompt.media.clear()
        line = take_line(script, question, len(prompt.ids), n_ctx)
        return _ScriptedTokens(Playback(script, line), prompt, n_ctx)

    def free_memory(self) -> None:
        """It holds none."""

    def close(self) -> None:
        """It holds nothing."""

    def _script(self) -> Script:
        self._latest_script = script = current().script or self._latest_script
        assert script is not None
        return script


class _ScriptedTokens:
    def __init__(self, playback: Playback, prompt: Prompt, n_ctx: int) -> None:
        self.prompt_tokens = playback.line.prompt_tokens or len(prompt.ids)
        self._playback, self._prompt, self._n_ctx = playback, prompt, n_ctx
        self._parser = scripted_chat().parser(prompt)
        self._count = 0

    def prompt_text(self) -> str:
        return prompt_text(self._prompt, scripted_chat().tokenizer)

    def next_token(self) -> bytes | None:
        if self.prompt_tokens + self._count >= self._n_ctx:
            self.cancel()
            raise ContextFullError(
                f"the reply was cut off: it filled the context at {self._n_ctx:,} tokens"
            )
        if self._playback.pause:
            time.sleep(self._playback.pause)
        if (token := self._playback.next_token()) is None:
            return None
        self._count += 1
        self._parser.feed(token)
        return vocabulary().token_bytes(token, special=True)

    def message(self) -> Message:
        line, prompt = self._playback.line, self._prompt
        if line.recording is not None:
            if isinstance(response := line.recording.responses.get(self._count), str):
                raise ReplyParseError(response)
            if response is not None:
                return response
            if self._count and (prompt.tools or prompt.thinking):  # in that model's own syntax
                raise ScriptError(
                    f"{line.where}: the recorded app did not ask for the response JSON after "
                    f"{self._count} tokens of this reply, so it is unknown"
                )
        return self._parser.reply()

    def cancel(self) -> None:
        self._playback.close()
