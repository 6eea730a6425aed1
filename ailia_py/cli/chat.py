"""The chat of `ailia-py run`: reads messages, obeys the commands, and survives every mistake."""

import json
import os
import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from ailia_loaders.media import open_media
from ailia_py.errors import ContextFullError, FileAccessError, InvalidInputError

from .conversation import Conversation
from .dropped_files import find_mentions, pasted_paths, without_paths
from .line_editor import Entry, LineEditor
from .options import local_path
from .settings import setting_name
from .terminal import describe, note, printable

__all__ = ["Chat", "pasted_paths"]

_HELP = '''\
/image FILE...   attach images to the next message; so does dropping them here
/audio FILE...   the same for audio
/system [TEXT]   show the system prompt, or set it; /system "" removes it
/set NAME VALUE  change a setting, such as temperature 0.8; /set alone lists them
/show [PART]     the model's info, parameters, system or template
/retry           answer the last question again, with a new seed
/undo            drop what is attached, or else the last question and answer
/clear           forget the conversation
/save FILE       write the conversation and its settings to a file
/load FILE       go on from such a file
/exit            leave, as Ctrl-D does
Ctrl-C stops an answer. A message of several lines stands between """ and """,
or has \\ at the end of each line but its last.'''

_COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL | re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(?:parameter\s+)?([^\s=]*)\s*=?\s*(.*)", re.DOTALL | re.IGNORECASE)
# Ollama's words that need no value.
_SWITCHES = {"think": "thinking on", "nothink": "thinking off", "noformat": "json_schema off"}
_FIXED = ("num_ctx", "n_ctx", "ctx_size")


class Chat:
    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._editor = LineEditor()
        self._last_entry: Entry | None = None
        self._is_repeated = False
        self._with_argument: dict[str, Callable[[str], None]] = {
            "image": partial(self._attach, "image"),
            "audio": partial(self._attach, "audio"),
            "system": self._system,
            "set": self._set,
            "show": self._show,
            "save": self._save,
            "load": self._load,
        }
        self._plain: dict[str, Callable[[], None]] = {
            "retry": conversation.retry,
            "undo": self._undo,
            "clear": self._clear,
            **dict.fromkeys(("help", "?"), partial(_display, _HELP)),
            **dict.fromkeys(("exit", "quit", "bye"), _leave),
        }

    def run(self) -> None:
        note(f"Chatting with {self._conversation.options.model}. /help lists commands.")
        interrupted = False
        while True:
            try:  # around the whole loop and its own report, because Ctrl-C can land anywhere
                if interrupted:
                    note(" (stopped; /exit or Ctrl-D leaves)")
                while True:
                    self._turn()
            except KeyboardInterrupt:
                interrupted = True
            except EOFError:
                note("")
                return

    def _turn(self) -> None:
        conversation = self._conversation
        before = conversation.history
        try:
            self._take(self._editor.read())
        except UnicodeDecodeError as error:
            note(f"error: that line is not {error.encoding} text")
        except ContextFullError as error:
            has_older = len(conversation.history) > conversation.dropped + 2
            can_retry = has_older and conversation.history is not before
            remedy = "/retry drops older turns" if can_retry else "-c and --cache-memory set that"
            note(f"error: {error}; {remedy}")
        except Exception as error:
            if isinstance(error, BrokenPipeError) or (cause := describe(error)) is None:
                raise
            note(f"error: {cause}")

    def _take(self, entry: Entry) -> None:
        self._is_repeated, self._last_entry = entry == self._last_entry, entry
        text = entry.text
        if not (entry.is_quoted or text.startswith(" /")):
            if command := _COMMAND.fullmatch(text):
                self._obey(command[1].lower(), (command[2] or "").strip())
                return
            text = self._attach_mentioned(text)
            if entry.text.strip() and not text.strip():
                note("Now type your question.")
                return
        if text.strip() or self._conversation.attached:
            self._conversation.ask(text)

    def _obey(self, name: str, argument: str) -> None:
        if name in self._with_argument:
            self._with_argument[name](argument)
        elif name in self._plain and (not argument or name in ("help", "?")):
            self._plain[name]()
        else:
            fault = "takes nothing after it" if name in self._plain else "is no command"
            raise InvalidInputError(
                f"/{name} {fault}; see /help, or start with a space to send it as text"
            )

    def _attach_mentioned(self, text: str) -> str:
        """Attach the files that `text` names, all or none, and return the rest of it."""
        conversation, mentions = self._conversation, list(find_mentions(text))
        usable = [each for each in mentions if each.path and conversation.takes(each.kind)]
        if unusable := next((each for each in mentions if each not in usable), None):
            name = unusable.path or text[unusable.start : unusable.end]
            cause = f"{name} is no file on this machine"
            if unusable.path:
                cause = (
                    f"{name} needs a model with a projector (--mmproj) for {unusable.kind} files"
                )
            if not without_paths(text, mentions).strip():
                raise FileAccessError(cause)
            note(f"{cause}, so the model gets only that name.")
        files = {each.path: open_media(each.kind, each.path) for each in usable}
        for media in files.values():
            conversation.check(media)
        for path, media in files.items():
            if media not in conversation.attached:
                conversation.attached.append(media)
                note(f"Attached {path}")
        return without_paths(text, usable)

    def _attach(self, kind: str, argument: str) -> None:
        if not argument:
            raise InvalidInputError(f"/{kind} needs a file")
        for path in pasted_paths(argument):
            self._conversation.attach(open_media(kind, path))
            note(f"Attached {path}")

    def _system(self, argument: str) -> None:
        conversation = self._conversation
        if not argument:
            _display(conversation.system or "There is no system prompt.")
            return
        if quoted := re.fullmatch(r""""([^"]*)"|'([^']*)'""", argument):
            argument = quoted[1] or quoted[2] or ""
        if argument:
            conversation.require_template("a system prompt")
        conversation.system = argument
        note("The system prompt is set." if argument else "There is now no system prompt.")

    def _set(self, argument: str) -> None:
        conversation = self._conversation
        assignment = _ASSIGNMENT.fullmatch(_SWITCHES.get(argument.lower(), argument))
        assert assignment is not None  # every part of the pattern is optional
        name, text = setting_name(assignment[1]), assignment[2]
        if name in ("", "parameter"):
            self._show("parameters")
        elif name == "system":
            self._system(text)
        elif name in ("history", "nohistory") and not text:
            self._editor.history.is_stored = name == "history"
            note(f"What you type is {'now' if name == 'history' else 'no longer'} kept on disk.")
        elif name in ("verbose", "quiet") and not text:
            conversation.shows_speeds = name == "verbose"
            note(f"Speeds are {'shown' if name == 'verbose' else 'hidden'}.")
        elif name in _FIXED:
            raise InvalidInputError(
                "the context is set at the start: /save, run with -c, and /load"
            )
        else:
            if text or name not in conversation.settings.to_json():
                conversation.settings = conversation.settings.with_text(name, text)
            note(f"{name} is {_shown(conversation.settings.to_json()[name])}")
            if name == "thinking":
                conversation.note_if_thinking_is_lacking()

    def _show(self, part: str) -> None:
        conversation = self._conversation
        engine, settings = conversation.engine, conversation.settings.to_json()
        turns = f"{len(conversation.history) // 2:,}"
        if conversation.dropped:
            turns += f", of which the oldest {conversation.dropped // 2:,} are dropped"
        info = {
            "model": conversation.options.model,
            "file": engine.model.path,
            "device": f"{engine.model.device}, with {engine.model.weight_mode} weights",
            "context": f"{engine.longest_prompt + 1:,} tokens",
            "turns": turns,
        }
        parts = {
            "info": _columns(info),
            "parameters": _columns({name: _shown(value) for name, value in settings.items()}),
            "system": conversation.system or "There is no system prompt.",
            "template": engine.chat.template or "The model has no chat template.",
        }
        if part and part.lower() not in parts:
            raise InvalidInputError(f"/show takes one of {', '.join(parts)}")
        names = [part.lower()] if part else ["info", "parameters", "system"]
        _display("\n\n".join(parts[name] for name in names))

    def _save(self, argument: str) -> None:
        from .saved_chat import save_chat

        save_chat(self._conversation, path := _chat_file("/save", argument), self._is_repeated)
        note(f"Saved {_turns(self._conversation)} to {path}")

    def _load(self, argument: str) -> None:
        from .saved_chat import load_chat

        load_chat(self._conversation, path := _chat_file("/load", argument))
        note(f"Loaded {_turns(self._conversation)} from {path}")

    def _undo(self) -> None:
        conversation = self._conversation
        if conversation.attached:
            conversation.attached.clear()
            note("Nothing is attached now.")
        else:
            note("Forgot the last question." if conversation.history else "Nothing to undo.")
            conversation.set_history(conversation.history[:-2])

    def _clear(self) -> None:
        self._conversation.set_history([])
        self._conversation.attached.clear()
        note("Forgot the conversation.")


def _chat_file(command: str, argument: str) -> Path:
    """The name gains `.json`. A chat that was renamed since is loaded by its own."""
    paths = pasted_paths(argument)
    path = Path(paths[0]) if len(paths) == 1 else local_path(argument)
    if not path.name or path.name == ".." or "\0" in str(path) or argument.endswith(("/", os.sep)):
        raise InvalidInputError(f"{command} needs a file's name")
    full = path if path.suffix.lower() == ".json" else path.with_name(f"{path.name}.json")
    return path if command == "/load" and path.is_file() and not full.exists() else full


def _turns(conversation: Conversation) -> str:
    count = len(conversation.history) // 2
    return f"{count:,} turn{'' if count == 1 else 's'}"


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value in (None, []) else json.dumps(value, ensure_ascii=False)


def _columns(values: dict[str, Any]) -> str:
    return "\n".join(f"{name:20}{value}" for name, value in values.items())


def _display(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def _leave() -> None:
    raise EOFError
