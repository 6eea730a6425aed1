"""The ailia state machine: what may be called when, and what each call leaves behind."""

from __future__ import annotations

import gc
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ailia_py.chat import Message, Tool, messages_from_json, parse_tools
from ailia_py.chat.json_input import checked_text, kind_of
from ailia_py.compat.backends import backend_at, refuse_qnn
from ailia_py.compat.message_structs import StructMessage, messages_from_structs
from ailia_py.compat.runtime import Capabilities, ModelSettings, Runtime, TokenStream, open_runtime
from ailia_py.compat.status import AiliaLLMError, Status, status_of
from ailia_py.engine import Sampling
from ailia_py.engine.locks import FairLock
from ailia_py.errors import (
    AiliaError,
    ContextFullError,
    FileAccessError,
    InvalidInputError,
    StateError,
)

if TYPE_CHECKING:
    from ailia_py.engine import Engine
    from ailia_py.models.weights import WeightMode
    from ailia_py.projectors import Projector

__all__ = ["FilePath", "Session"]

FilePath = str | bytes | os.PathLike

_NO_PROJECTOR = "no multimodal projector is open"


@dataclass
class _Reply:
    stream: TokenStream
    started: bool = False
    delivered: int = 0
    delta: bytes = b""
    outdated: bool = False  # tools or thinking have changed since the prompt


class Session:
    """One ailia handle. Its methods raise the package's errors; call them within `reporting`.

    `opener` makes the `Runtime` behind each open call.
    """

    def __init__(self, opener: Callable[[ModelSettings], Runtime] = open_runtime) -> None:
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
            except KeyboardInterrupt:
                self.error_detail = "the call was interrupted"
                raise
            except Exception as error:
                status = status_of(error)
                kind = "" if isinstance(error, AiliaError) else f"{type(error).__name__}: "
                self.error_detail = f"{kind}{error}"
                if status == Status.MEMORY_INSUFFICIENT:
                    self._free_memory(error)
                raise AiliaLLMError(self.error_detail, status) from error
            finally:
                if lasting:
                    self._lasting_detail = self.error_detail

    def close(self) -> None:
        """Free the model, once a call that another thread is making has returned."""
        with self.lock:
            self.drop_prompt()
            runtime, self._runtime = self._runtime, None
            if runtime is not None:
                runtime.close()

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
        if (capabilities := self.runtime.capabilities) is None:
            raise StateError(_NO_PROJECTOR)
        return capabilities

    @property
    def has_projector(self) -> bool:
        with self.lock:
            return self._runtime is not None and self._runtime.capabilities is not None

    def set_backend(self, index: int) -> None:
        """Compute on entry `index` of `list_backends`."""
        self._require_no_model("the backend")
        self._device = backend_at(index).device

    def set_threads(self, count: int) -> None:
        """Compute on `count` CPU threads; 0 is automatic."""
        self._require_no_model("the number of threads")
        self._threads = count

    def set_qnn_graph_switching(self, enabled: bool) -> None:
        self._require_no_model("QNN graph switching")
        if enabled:
            refuse_qnn()

    def open_model(
        self,
        path: FilePath,
        n_ctx: int,
        weights: WeightMode = "packed",
        chat_template: str | None = None,
    ) -> None:
        """Open the GGUF file `path`, with `n_ctx` tokens of context. A failure changes nothing.

        `weights` and `chat_template` are as for `AiliaLLM.open`.
        """
        path = _gguf_path(path)
        runtime = self._opener(
            ModelSettings(path, n_ctx, self._device, self._threads, weights, chat_template)
        )
        self.close()
        self._runtime = runtime

    def open_assistant(self, path: FilePath, n_draft: int) -> None:
        """Let the MTP assistant at `path` draft `n_draft` tokens a step."""
        if self._reply is not None:
            raise StateError("an MTP assistant must be opened before the first prompt")
        self.runtime.open_assistant(_gguf_path(path), n_draft)

    def open_projector(self, path: FilePath, image_tokens: int | None = None) -> None:
        """Open the projector at `path`; `image_tokens` is the most for one image."""
        self.runtime.open_projector(_gguf_path(path), image_tokens)

    def set_thinking(self, enabled: bool) -> None:
        self._set_options(self._tools, enabled)

    def set_tools(self, definitions: str | Sequence[Any] | None) -> None:
        """Offer OpenAI-style tool `definitions`, as JSON text or objects; None clears them."""
        tools = parse_tools(definitions)
        if self._runtime is not None:  # otherwise the first prompt checks them
            self._runtime.check_tools(tools)
        self._set_options(tools, self._thinking)

    def set_prompt(self, structs: Sequence[StructMessage]) -> None:
        """Replace the reply by one to the whole history in `structs`; none empties the cache."""
        if self._tools:
            self.drop_prompt()
            raise StateError("with tools set, the history must be passed as JSON")
        if structs:
            self._start(messages_from_structs, structs)
            return
        self.drop_prompt()
        self.runtime.free_memory()
        self._refusal = InvalidInputError("messages must not be empty")

    def set_prompt_json(self, history: str | Sequence[Any]) -> None:
        """Replace the reply by one to `history`, given as JSON text or objects."""
        self._start(messages_from_json, history)

    def drop_prompt(self) -> None:
        if self._reply is not None:
            self._reply.stream.cancel()
        self._reply = self._refusal = None

    def generate(self, prompt_number: int | None = None) -> bool:
        """Deliver one more token, or return True because the reply is done.

        A caller that gives the `prompt_number` of its own prompt gets no later prompt's token.
        """
        if prompt_number not in (None, self.prompt_number):
            raise StateError("another prompt has replaced this reply")
        if self._refusal is not None:
            raise copy(self._refusal)
        reply = self._prompted()
        reply.started, reply.delta = True, b""
        try:
            delta = reply.stream.next_token()
        except ContextFullError:
            raise  # what was delivered can still be asked for
        except BaseException:
            self.drop_prompt()
            raise
        if delta is not None:
            reply.delivered, reply.delta = reply.delivered + 1, delta
        return delta is None

    def delta(self) -> bytes:
        """The bytes of the token that the latest `generate` gave, if any; markers included."""
        return self._started().delta

    def response(self) -> dict[str, Any]:
        """The delivered tokens as ailia's response JSON."""
        reply = self._prompted()
        if reply.outdated:
            raise StateError("tools or thinking have changed since the prompt was set")
        return reply.stream.message().to_json()

    def token_count(self, text: str) -> int:
        if not isinstance(text, str):
            raise InvalidInputError(f"the text must be a string, not {kind_of(text)}")
        return self.runtime.token_count(checked_text(text, "the text"))

    def prompt_token_count(self) -> int:
        return self._prompted().stream.prompt_tokens

    def generated_token_count(self) -> int:
        return self._started().delivered

    def _start(self, read: Callable[[Any], Sequence[Message]], source: Any) -> None:
        self.drop_prompt()
        self.prompt_number += 1
        try:
            stream = self.runtime.start(read(source), self._tools, self._thinking, self.sampling)
        except ContextFullError as error:
            self._refusal = copy(error)  # apps that ignore the setter's status look at Generate's
            raise
        self._reply = _Reply(stream)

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


def _gguf_path(path: FilePath) -> Path:
    """The ailia functions take a local file, never a hub name or a folder to convert."""
    if not isinstance(path, FilePath):
        raise InvalidInputError(f"the path must be a string, not {kind_of(path)}")
    local = Path(os.fsdecode(path))
    if os.path.isdir(local):  # noqa: PTH112  (Path.is_dir raises on a name that is too long)
        raise FileAccessError(f"cannot open '{local}': it is a folder, not a GGUF file")
    if local.suffix.lower() == ".qnn":
        refuse_qnn()
    return local
