"""The ailia state machine: what may be called when, and what each call leaves behind."""

from __future__ import annotations

import gc
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ailia_py.chat import Message, Tool, messages_from_json, parse_tools
from ailia_py.chat.json_input import checked_text, kind_of
from ailia_py.compat import machine
from ailia_py.compat.message_structs import StructMessage, messages_from_structs
from ailia_py.compat.runtime import Capabilities, ModelSettings, Runtime, TokenStream, open_runtime
from ailia_py.compat.scripting.call_log import NO_HANDLE, CallLog, intercept, is_heard
from ailia_py.compat.scripting.calls import Call
from ailia_py.compat.scripting.harness import current, read_variables, variable
from ailia_py.compat.status import AiliaLLMError, Status, detail_of, status_of
from ailia_py.engine import Sampling
from ailia_py.engine.locks import FairLock
from ailia_py.errors import (
    AiliaError,
    FileAccessError,
    InvalidInputError,
    ReplyParseError,
    ScriptError,
    StateError,
)

if TYPE_CHECKING:
    from ailia_py.compat.scripting.model_map import FileKind
    from ailia_py.engine import Engine
    from ailia_py.engine.cache import CacheType
    from ailia_py.models.weights import WeightMode
    from ailia_py.projectors import Projector

__all__ = ["FilePath", "Session"]

FilePath = str | bytes | os.PathLike

_NO_PROJECTOR = "no multimodal projector is open"
_handle_numbers = itertools.count(1)


@dataclass
class _Reply:
    stream: TokenStream
    started: bool = False
    delivered: int = 0
    delta: bytes = b""
    outdated: bool = False  # tools or thinking have changed since the prompt


class Session:
    """One ailia handle. Its methods raise the package's errors; call them within `reporting`.

    `opener` makes the `Runtime` behind each open call, unless a script is in force.
    """

    def __init__(self, opener: Callable[[ModelSettings], Runtime] = open_runtime) -> None:
        with NO_HANDLE.making("Create") as call:
            call.handle = next(_handle_numbers)
        self.calls = CallLog(call.handle)
        self.sampling = Sampling()
        self.error_detail = ""
        self.lock = FairLock()  # held for the whole of each call
        self.prompt_number = 0  # of the latest prompt that was set
        self._opener = opener
        self._lasting_detail = ""
        self._device: str | None = None
        self._threads = 0
        self._thinking = False
        self._tools: tuple[Tool, ...] = ()
        self._runtime: Runtime | None = None
        self._is_scripted = False
        self._reply: _Reply | None = None
        self._refusal: AiliaError | None = None  # what Generate says in place of "no prompt"

    @contextmanager
    def reporting(self, lasting: bool = False) -> Iterator[Session]:
        """One call: wait for other threads' calls, and turn any failure into an `AiliaLLMError`.

        The `error_detail` of a `lasting` call (an open, a prompt or a generate) outlives others.
        """
        with self.lock:
            self.error_detail = "" if lasting else self._lasting_detail
            try:
                yield self
            except KeyboardInterrupt as error:
                self.error_detail = detail_of(error)
                raise
            except Exception as error:
                status, self.error_detail = status_of(error), detail_of(error)
                if status == Status.MEMORY_INSUFFICIENT:
                    self._free_memory(error)
                raise AiliaLLMError(self.error_detail, status) from error
            finally:
                if lasting:
                    self._lasting_detail = self.error_detail

    def close(self) -> None:
        """Free the model, once a call that another thread is making has returned."""
        # A trace that cannot be written has been complained of, and Destroy has no status.
        with self.lock, suppress(ScriptError), self.calls.recording("Destroy"):
            self._close_model()

    @property
    def runtime(self) -> Runtime:
        if self._runtime is None:
            raise StateError("no model is open")
        return self._runtime

    @property
    def engine(self) -> Engine:
        return self.runtime.engine

    @property
    def projector(self) -> Projector:
        if self.engine.projector is None:
            raise StateError(_NO_PROJECTOR)
        return self.engine.projector

    @property
    def capabilities(self) -> Capabilities:
        with self.calls.making("GetMultimodalCapabilities") as call:
            if (capabilities := self.runtime.capabilities) is None:
                raise StateError(_NO_PROJECTOR)
            call.result = capabilities._asdict()
            return capabilities

    @property
    def has_projector(self) -> bool:
        with self.lock:
            return self._runtime is not None and self._runtime.capabilities is not None

    def set_backend(self, index: int) -> None:
        """Compute on entry `index` of the backends."""
        with self.calls.making("SetBackend", index=index):
            self._require_no_model("the backend")
            self._device = machine.backend(index).device

    def set_threads(self, count: int) -> None:
        """Compute on `count` CPU threads; 0 is automatic."""
        with self.calls.making("SetNumThreads", count=count):
            self._require_no_model("the number of threads")
            self._threads = count

    def set_qnn_graph_switching(self, enabled: bool) -> None:
        with self.calls.making("SetQNNGraphSwitching", enabled=enabled):
            self._require_no_model("QNN graph switching")
            if enabled:
                machine.require_qnn()

    def open_model(
        self,
        path: FilePath,
        n_ctx: int,
        weights: WeightMode = "packed",
        chat_template: str | None = None,
        cache_type: CacheType | None = None,
    ) -> None:
        """Open the GGUF file `path`, with `n_ctx` tokens of context. A failure changes nothing.

        `weights`, `chat_template` and `cache_type` are as for `AiliaLLM.open`.
        """
        with self.calls.making("OpenModelFile", path=path, n_ctx=n_ctx) as call:
            file = _file_for(call, "model")
            cached_as = cache_type or variable("AILIA_PY_CACHE_TYPE").strip() or "auto"
            settings = ModelSettings(
                file, n_ctx, self._device, self._threads, weights, chat_template, cached_as
            )
            is_scripted = current().script is not None
            runtime = (_open_scripted if is_scripted else self._opener)(settings)
            self._close_model()
            self._runtime, self._is_scripted = runtime, is_scripted
            if is_heard():
                call.result["context_size"] = runtime.n_ctx

    def open_assistant(self, path: FilePath, n_draft: int) -> None:
        """Let the MTP assistant at `path` draft `n_draft` tokens a step."""
        with self.calls.making("OpenMtpModelFile", path=path, n_draft=n_draft) as call:
            if self._reply is not None:
                raise StateError("an MTP assistant must be opened before the first prompt")
            runtime, model_map = self.runtime, current().model_map
            if model_map is None or not model_map.leaves_out(_local_path(path)):
                runtime.open_assistant(_file_for(call, "assistant"), n_draft)

    def open_projector(self, path: FilePath, image_tokens: int | None = None) -> None:
        """Open the projector at `path`; `image_tokens` is the most for one image."""
        with self.calls.making("OpenMultimodalProjectorFile", path=path) as call:
            self.runtime.open_projector(_file_for(call, "projector"), image_tokens)
            if capabilities := self.runtime.capabilities:
                call.result |= capabilities._asdict()

    def set_sampling(self, top_k: int, top_p: float, temp: float, seed: int) -> None:
        with self.calls.making("SetSamplingParams", top_k=top_k, top_p=top_p, temp=temp, seed=seed):
            self.sampling = Sampling(top_k, top_p, temp, seed)

    def set_thinking(self, enabled: bool) -> None:
        with self.calls.making("SetThinking", enabled=enabled):
            self._set_options(self._tools, enabled)

    def set_tools(self, definitions: str | Sequence[Any] | None) -> None:
        """Offer OpenAI-style tool `definitions`, as JSON text or objects; None clears them."""
        with self.calls.making("SetTools", tools=definitions) as call:
            call.arguments["tools"] = tools = parse_tools(definitions)
            if self._runtime is not None:  # otherwise the first prompt checks them
                self._runtime.check_tools(tools)
            self._set_options(tools, self._thinking)

    def set_prompt(self, structs: Sequence[StructMessage]) -> None:
        """Replace the reply by one to the whole history in `structs`; none empties the cache."""
        name = "SetMultimodalPrompt" if any(each.media for each in structs) else "SetPrompt"
        with self.calls.recording(name, given=structs) as call:
            self.drop_prompt()
            if self._tools:
                raise StateError("with tools set, the history must be passed as JSON")
            if structs:
                self._start(call, messages_from_structs)
                return
            self.runtime.free_memory()
            self._refusal = InvalidInputError("messages must not be empty")

    def set_prompt_json(self, history: str | Sequence[Any]) -> None:
        """Replace the reply by one to `history`, given as JSON text or objects."""
        with self.calls.recording("SetPromptJson", given=history) as call:
            self.drop_prompt()
            self._start(call, messages_from_json)

    def drop_prompt(self) -> None:
        if self._reply is not None:
            self._reply.stream.cancel()
        self._reply = self._refusal = None

    def generate(self, prompt_number: int | None = None) -> bool:
        """Deliver one more token, or return True because the reply is done.

        A caller that gives the `prompt_number` of its own prompt gets no later prompt's token.
        """
        with self.calls.recording("Generate") as call:
            if prompt_number not in (None, self.prompt_number):
                raise StateError("another prompt has replaced this reply")
            if self._refusal is not None:
                raise copy(self._refusal)
            reply = self._prompted()
            reply.started, reply.delta, call.result = True, b"", {"done": False}
            try:
                intercept(call)
                delta = reply.stream.next_token()
            except BaseException as error:
                if not self._repeats(error):
                    self.drop_prompt()
                    raise
                reply.stream.cancel()  # what was delivered can still be asked for
                _record_response(call, reply)
                raise
            if delta is None:
                call.result["done"] = True
                _record_response(call, reply)
            else:
                reply.delivered += 1
                reply.delta = call.result["delta"] = delta
            return delta is None

    def delta(self) -> bytes:
        """The bytes of the token that the latest `generate` gave, if any; markers included."""
        with self.calls.making("GetDeltaText"):
            return self._started().delta

    def response(self) -> dict[str, Any]:
        """The delivered tokens as ailia's response JSON."""
        with self.calls.making("GetResponseJson") as call:
            reply = self._prompted()
            if reply.outdated:
                raise StateError("tools or thinking have changed since the prompt was set")
            _record_response(call, reply)
            return reply.stream.message().to_json()

    def context_size(self) -> int:
        with self.calls.making("GetContextSize") as call:
            return call.result.setdefault("count", self.runtime.n_ctx)

    def token_count(self, text: str) -> int:
        with self.calls.making("GetTokenCount", text=text) as call:
            if not isinstance(text, str):
                raise InvalidInputError(f"the text must be a string, not {kind_of(text)}")
            count = self.runtime.token_count(checked_text(text, "the text"))
            return call.result.setdefault("count", count)

    def prompt_token_count(self) -> int:
        with self.calls.making("GetPromptTokenCount") as call:
            return call.result.setdefault("count", self._prompted().stream.prompt_tokens)

    def generated_token_count(self) -> int:
        with self.calls.making("GetGeneratedTokenCount") as call:
            return call.result.setdefault("count", self._started().delivered)

    def _start(self, call: Call, read: Callable[[Any], Sequence[Message]]) -> None:
        self.prompt_number += 1
        runtime, messages = self.runtime, read(call.arguments["given"])
        call.arguments = {"messages": messages, "tools": self._tools, "thinking": self._thinking}
        if not self._is_scripted:
            _require_no_script()
        try:
            intercept(call)
            stream = runtime.start(messages, self._tools, self._thinking, self.sampling)
        except AiliaError as error:
            self._repeats(error)  # apps that ignore the setter's status look at Generate's
            raise
        self._reply = _Reply(stream)
        if is_heard():
            call.result = {"prompt": stream.prompt_text(), "prompt_tokens": stream.prompt_tokens}

    def _repeats(self, error: BaseException) -> bool:
        """Whether `error` is a full context, which `generate` then raises until the next prompt."""
        if is_full := isinstance(error, AiliaError) and status_of(error) == Status.CONTEXT_FULL:
            self._refusal = copy(error)  # type: ignore[assignment]
        return is_full

    def _close_model(self) -> None:
        self.drop_prompt()
        runtime, self._runtime = self._runtime, None
        if runtime is not None:
            runtime.close()

    def _set_options(self, tools: tuple[Tool, ...], thinking: bool) -> None:
        if self._reply is not None and (tools, thinking) != (self._tools, self._thinking):
            self._reply.outdated = True
        self._tools, self._thinking = tools, thinking

    def _prompted(self) -> _Reply:
        if self._reply is None:
            raise StateError("no prompt is set")
        return self._reply

    def _started(self) -> _Reply:
        if not (reply := self._prompted()).started:
            raise StateError("nothing has been generated for this prompt yet")
        return reply

    def _require_no_model(self, what: str) -> None:
        if self._runtime is not None:
            raise StateError(f"{what} must be set before a model is opened")

    def _free_memory(self, error: BaseException | None) -> None:
        while error is not None:  # its frames hold the tensors of the work that failed
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__
        if self._runtime is not None:
            self._runtime.free_memory()
        gc.collect()
        if torch := sys.modules.get("torch"):  # a failed open holds memory too, with no runtime
            torch.cuda.empty_cache()


def _record_response(call: Call, reply: _Reply) -> None:
    """A replay cannot parse the recorded model's syntax, so a trace holds what it came to."""
    if is_heard():
        try:
            call.result["response"] = reply.stream.message()
        except ReplyParseError as error:
            call.result["parse_error"] = str(error)
        except ScriptError:
            pass  # a replayed trace does not know it either


def _require_no_script() -> None:
    """A test that has a script must not get a real model's answer."""
    if current().script is not None:
        read_variables()  # the test that set them may be over
    if (script := current().script) is not None:
        raise ScriptError(
            f"this handle opened a real model before {script.name} was in force, so the script "
            "cannot answer it. Open the model later, or give pytest --ailia-scripted"
        )


def _open_scripted(settings: ModelSettings) -> Runtime:
    from ailia_py.compat.scripting.runtime import ScriptedRuntime

    return ScriptedRuntime(settings)


def _local_path(path: FilePath) -> Path:
    if not isinstance(path, FilePath):
        raise InvalidInputError(f"the path must be a string, not {kind_of(path)}")
    return Path(os.fsdecode(path))


def _file_for(call: Call, kind: FileKind) -> Path:
    """The ailia functions take a local file, never a hub name or a folder to convert."""
    path = _local_path(call.arguments["path"])
    if (model_map := current().model_map) and (mapped := model_map.resolve(path, kind)):
        call.result["mapped_to"] = path = mapped
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        raise FileAccessError(f"cannot open '{path}': it is a folder, not a GGUF file")
    if path.suffix.lower() == ".qnn":
        machine.require_qnn()
    return path
