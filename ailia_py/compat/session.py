"""The ailia state machine: what may be called when, and what each call leaves behind."""

import gc
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.chat import Message, ReplyParser, Tool, messages_from_json, parse_tools
from ailia_py.chat.json_input import checked_text, kind_of
from ailia_py.compat.backends import backend_at, refuse_qnn
from ailia_py.compat.message_structs import StructMessage, messages_from_structs
from ailia_py.compat.status import AiliaLLMError, Status, status_of
from ailia_py.engine import Engine, Generation, Sampling
from ailia_py.errors import (
    AiliaError,
    ContextFullError,
    FileAccessError,
    InvalidInputError,
    StateError,
)
from ailia_py.models import read_model
from ailia_py.models.weights import WeightMode, Weights
from ailia_py.projectors import Projector

__all__ = ["FilePath", "Session"]

FilePath = str | bytes | os.PathLike


@dataclass
class _Reply:
    generation: Generation
    parser: ReplyParser
    started: bool = False
    delivered: int = 0  # with MTP, the generation may be a few tokens ahead
    parsed: int = 0
    outdated: bool = False  # tools or thinking have changed since the prompt


class Session:
    """One ailia handle. Its methods raise the package's errors; call them within `reporting`."""

    def __init__(self) -> None:
        self.sampling = Sampling()
        self.error_detail = ""
        self._lasting_detail = ""
        self._device: str | None = None
        self._threads = 0
        self._thinking = False
        self._tools: tuple[Tool, ...] = ()
        self._engine: Engine | None = None
        self._reply: _Reply | None = None

    @contextmanager
    def reporting(self, lasting: bool = False) -> Iterator["Session"]:
        """Turn any failure into an `AiliaLLMError`, and keep `error_detail`.

        The outcome of a `lasting` call (an open, a prompt or a generate) outlives other calls.
        """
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
        engine, self._engine, self._reply = self._engine, None, None
        if engine is not None and engine.model.device.type == "cuda":
            del engine
            _return_memory()

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise StateError("no model is open")
        return self._engine

    @property
    def projector(self) -> Projector:
        if self.engine.projector is None:
            raise StateError("no multimodal projector is open")
        return self.engine.projector

    @property
    def has_projector(self) -> bool:
        return self._engine is not None and self._engine.projector is not None

    def set_backend(self, index: int) -> None:
        self._require_no_model("the backend")
        self._device = backend_at(index).device

    def set_threads(self, count: int) -> None:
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
        model = read_model(GGUFFile(_gguf_path(path)), self._device, weights)
        engine = Engine(model, n_ctx=n_ctx, threads=self._threads, chat_template=chat_template)
        self.close()
        self._engine = engine

    def open_assistant(self, path: FilePath, n_draft: int) -> None:
        if self._reply is not None:
            raise StateError("an MTP assistant must be opened before the first prompt")
        self.engine.load_assistant(_gguf_path(path), n_draft)

    def open_projector(self, path: FilePath, image_tokens: int | None = None) -> None:
        model = self.engine.model
        weights = Weights(GGUFFile(_gguf_path(path)), model.weight_mode, model.device)
        self.engine.projector = Projector(weights, image_tokens, self._device is not None)

    def set_thinking(self, enabled: bool) -> None:
        self._set_options(self._tools, enabled)

    def set_tools(self, definitions: str | Sequence[Any] | None) -> None:
        tools = parse_tools(definitions)
        if self._engine is not None:  # otherwise the first prompt checks them
            self._engine.chat.check_tools(tools)
        self._set_options(tools, self._thinking)

    def set_prompt(self, structs: Sequence[StructMessage]) -> None:
        if self._tools:
            self.drop_prompt()
            raise StateError("with tools set, the history must be passed as JSON")
        self._start(messages_from_structs, structs)

    def set_prompt_json(self, history: str | Sequence[Any]) -> None:
        self._start(messages_from_json, history)

    def drop_prompt(self) -> None:
        if self._reply is not None:
            self.engine.cancel(self._reply.generation)
        self._reply = None

    def generate(self) -> bool:
        """Deliver one more token, or return True because the reply is done."""
        reply = self._prompted()
        generation, reply.started = reply.generation, True
        try:
            while reply.delivered == len(generation.tokens) and generation.finish is None:
                self.engine.step()
        except BaseException:
            self.drop_prompt()
            raise
        if reply.delivered < len(generation.tokens):
            reply.delivered += 1
            return False
        if generation.finish == "context":
            raise ContextFullError(f"the reply has filled the context of {self.engine.n_ctx:,}")
        if generation.finish != "stop":
            self.drop_prompt()
            raise generation.error or StateError("the reply was cancelled")
        return True

    def delta(self) -> bytes:
        """The bytes of the latest token, markers included."""
        if not (count := self.generated_token_count()):
            return b""
        token = self._prompted().generation.tokens[count - 1]
        return self.engine.model.tokenizer.token_bytes(token, special=True)

    def response(self) -> dict[str, Any]:
        reply = self._prompted()
        if reply.outdated:
            raise StateError("tools or thinking have changed since the prompt was set")
        for token in reply.generation.tokens[reply.parsed : reply.delivered]:
            reply.parser.feed(token)
        reply.parsed = reply.delivered
        return reply.parser.reply().to_json()

    def token_count(self, text: str) -> int:
        if not isinstance(text, str):
            raise InvalidInputError(f"the text must be a string, not {kind_of(text)}")
        return len(self.engine.model.tokenizer.encode(checked_text(text, "the text")))

    def prompt_token_count(self) -> int:
        return len(self._prompted().generation.prompt.ids)

    def generated_token_count(self) -> int:
        if not (reply := self._prompted()).started:
            raise StateError("nothing has been generated for this prompt yet")
        return reply.delivered

    def _start(self, read: Callable[[Any], Sequence[Message]], source: Any) -> None:
        self.drop_prompt()
        engine = self.engine
        prompt = engine.prompt(read(source), self._tools, self._thinking)
        self._reply = _Reply(engine.submit(prompt, self.sampling), engine.chat.parser(prompt))
        prompt.media.clear()  # only its embeddings are needed from here on

    def _set_options(self, tools: tuple[Tool, ...], thinking: bool) -> None:
        if self._reply is not None and (tools, thinking) != (self._tools, self._thinking):
            self._reply.outdated = True
        self._tools, self._thinking = tools, thinking

    def _prompted(self) -> _Reply:
        if self._reply is None:
            raise StateError("no prompt is set")
        return self._reply

    def _require_no_model(self, what: str) -> None:
        if self._engine is not None:
            raise StateError(f"{what} must be set before a model is opened")

    def _free_memory(self, error: BaseException | None) -> None:
        while error is not None:  # its frames hold the tensors of the work that failed
            traceback.clear_frames(error.__traceback__)
            error = error.__cause__
        if self._engine is not None:
            self._engine.clear_cache()
        _return_memory()


def _return_memory() -> None:
    gc.collect()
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
