"""What a `Session` needs from an open model. Nothing here says that it must be a neural network."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ailia_py.chat import Message, Prompt, Tool
from ailia_py.engine import Sampling
from ailia_py.importing import importing_torch

if TYPE_CHECKING:
    from ailia_loaders.tokenizer import Tokenizer
    from ailia_py.engine import Engine
    from ailia_py.models.weights import WeightMode

__all__ = ["Capabilities", "ModelSettings", "Runtime", "TokenStream", "open_runtime", "prompt_text"]


class ModelSettings(NamedTuple):
    """What a handle was told up to and including its open call."""

    path: Path
    n_ctx: int
    device: str | None  # None unless a backend was set
    threads: int
    weights: "WeightMode"
    chat_template: str | None
    cache_type: str = "auto"


class Capabilities(NamedTuple):
    vision: bool
    audio: bool


class TokenStream(Protocol):
    """One reply, as ailia delivers it."""

    @property
    def prompt_tokens(self) -> int: ...

    def prompt_text(self) -> str:
        """The prompt as the model reads it, for a trace."""

    def next_token(self) -> bytes | None:
        """The next token's bytes, markers included.

        At the end, every call returns None, or raises `ContextFullError` if room ran out.
        """

    def message(self) -> Message:
        """What the delivered tokens spell. Inside a thought or a call, `ReplyParseError`."""

    def cancel(self) -> None: ...


class Runtime(Protocol):
    """An open model. The session has checked the order of calls, and makes one at a time."""

    @property
    def engine(self) -> "Engine":
        """For those who want the modules. A runtime that has none raises `StateError`."""

    @property
    def n_ctx(self) -> int: ...

    @property
    def capabilities(self) -> Capabilities | None:
        """None until a projector is open."""

    def open_assistant(self, path: Path, n_draft: int) -> None:
        """Let the file at `path` draft `n_draft` tokens a step."""

    def open_projector(self, path: Path, image_tokens: int | None) -> None:
        """Take media through the file at `path`, with at most `image_tokens` for an image."""

    def check_tools(self, tools: Sequence[Tool]) -> None:
        """Raise if this model cannot be held to `tools`."""

    def token_count(self, text: str) -> int:
        """The tokens in `text`, without BOS."""

    def start(
        self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool, sampling: Sampling
    ) -> TokenStream:
        """Begin the reply to `messages`, with the handle's tools, thinking and sampling."""

    def free_memory(self) -> None:
        """Memory has run out: give up what can be computed again."""

    def close(self) -> None:
        """Free the model. No call follows."""


def open_runtime(settings: ModelSettings) -> Runtime:
    """Open the GGUF file that `settings` names. This is where PyTorch is first needed."""
    with importing_torch():
        from ailia_py.compat.engine_runtime import EngineRuntime

    return EngineRuntime(settings)


def prompt_text(prompt: Prompt, tokenizer: "Tokenizer") -> str:
    """The tokens of `prompt` spelled out, with a count for each run of media embeddings."""
    runs = ((is_media, list(ids)) for is_media, ids in groupby(prompt.ids, lambda id: id < 0))
    return "".join(
        f"[{len(ids)} embeddings]" if is_media else tokenizer.decode(ids, special=True)
        for is_media, ids in runs
    )
