"""`AiliaLLM`: the vendor's Python class, with the same methods, defaults and errors."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from operator import index as whole
from typing import TYPE_CHECKING, Any, Self

from ailia_py.compat import machine
from ailia_py.compat.message_structs import StructMedia, StructMessage
from ailia_py.compat.session import FilePath, Session
from ailia_py.compat.status import AiliaLLMError, Status, reported

if TYPE_CHECKING:
    from ailia_py.engine import Engine
    from ailia_py.engine.cache import CacheType
    from ailia_py.engine.speculation import Assistant
    from ailia_py.models import Decoder
    from ailia_py.models.weights import WeightMode
    from ailia_py.projectors import Projector

__all__ = ["AiliaLLM"]

_CLOSED = "this AiliaLLM is closed"


class AiliaLLM:
    """A model, its options and one reply at a time. A failing call raises `AiliaLLMError`.

    Calls from several threads run one after another. A new prompt replaces the reply in progress,
    whose generator then raises `AILIA_LLM_STATUS_INVALID_STATE`.
    """

    _session: Session | None = None  # once closed

    def __init__(self) -> None:
        with reported():
            self._session = Session()
        self._context_full = False

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_exiting():  # by then, modules may be gone
            self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Free the model, and hand its GPU memory back. It may be called again."""
        session, self._session = self._session, None
        if session is not None:
            session.close()

    @staticmethod
    def get_backend_list() -> list[dict[str, Any]]:
        """The CPU, then each CUDA device, with the `idx` that `set_backend` takes."""
        with reported():
            return [
                {
                    "backend_name": machine.backend_name(index),
                    "device_name": machine.device_name(index),
                    "idx": index,
                }
                for index in range(machine.backend_count())
            ]

    @staticmethod
    def get_qnn_model_name() -> str:
        """Raises `AILIA_LLM_STATUS_UNIMPLEMENTED`: there is no QNN backend."""
        with reported():
            return machine.qnn_model_name()

    def set_backend(self, index: int) -> None:
        """Before `open`: compute on entry `index` of `get_backend_list`."""
        index = whole(index)
        with self._call() as session:
            session.set_backend(index)

    def set_num_threads(self, n_threads: int) -> None:
        """Before `open`: compute on `n_threads` CPU threads; 0 is automatic."""
        check_range("n_threads", n_threads, 0, 2**31 - 1)
        with self._call() as session:
            session.set_threads(n_threads)

    def open(
        self,
        model_path: FilePath,
        n_ctx: int = 0,
        *,
        weights: WeightMode = "packed",
        chat_template: str | None = None,
        cache_type: CacheType | None = None,
    ) -> None:
        """Open the GGUF file `model_path`, in place of any model, projector and assistant.

        `n_ctx` is the context in tokens; 0 is the model's own. `weights` is "packed", "float32" or
        "bfloat16". `chat_template` is Jinja source that replaces the file's own. `cache_type` is
        "auto", or "q8" for an 8-bit KV cache; None takes $AILIA_PY_CACHE_TYPE, if that is set.
        """
        n_ctx = whole(n_ctx)
        with self._call(lasting=True) as session:
            session.open_model(model_path, n_ctx, weights, chat_template, cache_type)

    def open_mtp_model(self, model_path: FilePath, n_draft: int) -> None:
        """Before a prompt: let the assistant at `model_path` draft `n_draft` tokens a step."""
        check_range("n_draft", n_draft, 1, 2**32 - 1)
        with self._call(lasting=True) as session:
            session.open_assistant(model_path, n_draft)

    def open_multimodal_projector(
        self, mmproj_path: FilePath, *, image_tokens: int | None = None
    ) -> None:
        """Open the image and audio encoders in the GGUF file `mmproj_path`.

        `image_tokens` sizes every image to at most that many embeddings.
        """
        if image_tokens is not None:
            check_range("image_tokens", image_tokens, 1, 2**31 - 1)
        with self._call(lasting=True) as session:
            session.open_projector(mmproj_path, image_tokens)

    def get_multimodal_capabilities(self) -> dict[str, bool]:
        """Whether the open projector takes `vision` and `audio`."""
        with self._call() as session:
            return session.capabilities._asdict()

    def set_thinking(self, enable: object) -> None:
        """From the next prompt, let the model think before it answers if `enable` is true."""
        with self._call() as session:
            session.set_thinking(bool(enable))

    def set_tools(self, tools: Sequence[Mapping[str, Any]] | None) -> None:
        """From the next prompt, offer these OpenAI-style `tools`; anything false clears them."""
        with self._call() as session:
            session.set_tools(tools or None)

    def generate(
        self,
        prompts: Iterable[Mapping[str, Any]],
        top_k: int = 40,
        top_p: float = 0.9,
        temp: float = 0.4,
        dist: int = 1234,
    ) -> Iterator[str]:
        """The reply to `prompts` (with `role`, `content` and `media_data`), a token at a time.

        Each token is drawn from the `top_k` likeliest (0 is all) that hold `top_p` of the
        probability, at temperature `temp` (0 is greedy). `dist` is the seed.
        """
        structs = [_struct(message) for message in prompts]
        if any(struct.media for struct in structs) and not self._open_session().has_projector:
            raise RuntimeError("media_data needs a projector: call open_multimodal_projector first")
        yield from self._stream(Session.set_prompt, structs, top_k, top_p, temp, dist)

    def generate_json(
        self,
        messages: Sequence[Mapping[str, Any]],
        top_k: int = 40,
        top_p: float = 0.9,
        temp: float = 0.4,
        dist: int = 1234,
    ) -> Iterator[str]:
        """`generate` for a JSON history: `messages` may hold media parts, calls and results."""
        return self._stream(Session.set_prompt_json, messages, top_k, top_p, temp, dist)

    def get_response_json(self) -> dict[str, Any]:
        """The reply so far, as a message that can be appended to the history."""
        with self._call() as session:
            return session.response()

    def context_full(self) -> bool:
        """Whether the latest reply ended, or never began, for lack of context."""
        return self._context_full

    def token_count(self, text: str) -> int:
        """The tokens in `text`, without BOS."""
        with self._call() as session:
            return session.token_count(text)

    def prompt_token_count(self) -> int:
        """The tokens of the latest prompt, with its template, BOS and media."""
        with self._call() as session:
            return session.prompt_token_count()

    def generated_token_count(self) -> int:
        """The tokens that the latest reply has delivered, without its stop token."""
        with self._call() as session:
            return session.generated_token_count()

    def get_error_detail(self) -> str:
        """Why the latest call failed; empty if it did not."""
        if (session := self._session) is None:
            return _CLOSED
        with session.lock:
            return session.error_detail

    @property
    def engine(self) -> Engine:
        with self._call() as session:
            return session.engine

    @property
    def model(self) -> Decoder:
        """The decoder, an ordinary module: its hooks fire during `generate`."""
        return self.engine.model

    @property
    def projector(self) -> Projector | None:
        return self.engine.projector

    @property
    def assistant(self) -> Assistant | None:
        return self.engine.assistant

    def _open_session(self) -> Session:
        if (session := self._session) is None:
            raise AiliaLLMError(_CLOSED, Status.INVALID_ARGUMENT)
        return session

    def _call(self, lasting: bool = False) -> AbstractContextManager[Session]:
        return self._open_session().reporting(lasting)

    def _stream(
        self,
        set_prompt: Callable[[Session, Any], None],
        messages: object,
        top_k: int,
        top_p: float,
        temp: float,
        dist: int,
    ) -> Iterator[str]:
        settings = whole(top_k), float(top_p), float(temp), whole(dist)
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        try:
            with self._open_session().lock:  # no other thread's settings may come between
                with self._call() as session:
                    session.set_sampling(*settings)
                with self._call(lasting=True):
                    self._context_full = False
                    set_prompt(session, messages)
                prompt_number = session.prompt_number
            while True:
                with self._call(lasting=True) as session:
                    if session.generate(prompt_number):
                        return
                    delta = session.delta()
                yield decoder.decode(delta)
        except AiliaLLMError as error:
            if error.code != Status.CONTEXT_FULL:
                raise
            self._context_full = True


def check_range(name: str, value: object, lowest: int, highest: int) -> None:
    if not isinstance(value, int) or not lowest <= value <= highest:
        raise ValueError(f"{name} must be an int from {lowest} to {highest}, not {value!r}")


def _struct(message: Mapping[str, Any]) -> StructMessage:
    role, content = message["role"], message["content"]
    media = []
    for entry in message.get("media_data") or ():
        if not isinstance(entry, Mapping):
            raise TypeError("media_data must be a list of dicts, each with file_path or data")
        given = {key: entry[key] for key in StructMedia._fields if entry.get(key) is not None}
        media.append(StructMedia(**given))
    return StructMessage(role, content, media)
