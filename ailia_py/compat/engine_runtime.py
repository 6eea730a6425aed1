"""The `Runtime` of a GGUF file: an `Engine`, whose reply loop it forwards a token at a time."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.tokenizer import Tokenizer
from ailia_py.chat import Message, Tool
from ailia_py.compat.runtime import Capabilities, ModelSettings, TokenStream, prompt_text
from ailia_py.engine import Engine, Reply, Sampling
from ailia_py.engine.cache import CacheType
from ailia_py.errors import StateError
from ailia_py.models import read_model
from ailia_py.models.weights import Weights
from ailia_py.projectors import Projector

__all__ = ["EngineRuntime"]


class EngineRuntime:
    def __init__(self, settings: ModelSettings) -> None:
        self.engine = Engine(
            read_model(
                GGUFFile(settings.path), settings.device, settings.weights, n_ctx=settings.n_ctx
            ),
            n_ctx=settings.n_ctx,
            threads=settings.threads,
            chat_template=settings.chat_template,
            cache_type=cast(CacheType, settings.cache_type),  # the engine checks it
        )
        self.n_ctx = self.engine.n_ctx
        self._device_chosen = settings.device is not None

    @property
    def capabilities(self) -> Capabilities | None:
        if (projector := self.engine.projector) is None:
            return None
        return Capabilities(projector.has_vision, projector.has_audio)

    def open_assistant(self, path: Path, n_draft: int) -> None:
        self.engine.load_assistant(path, n_draft)

    def open_projector(self, path: Path, image_tokens: int | None) -> None:
        model = self.engine.model
        weights = Weights(GGUFFile(path), model.weight_mode, model.device)
        self.engine.projector = Projector(weights, image_tokens, self._device_chosen)

    def check_tools(self, tools: Sequence[Tool]) -> None:
        self.engine.chat.check_tools(tools)

    def token_count(self, text: str) -> int:
        return len(self.engine.model.tokenizer.encode(text))

    def start(
        self, messages: Sequence[Message], tools: Sequence[Tool], thinking: bool, sampling: Sampling
    ) -> TokenStream:
        prompt = self.engine.prompt(messages, tools, thinking)
        reply = self.engine.reply(prompt, sampling)
        prompt.media.clear()  # only its embeddings are needed from here on
        return _ReplyTokens(reply, self.engine.model.tokenizer)

    def free_memory(self) -> None:
        self.engine.clear_cache()

    def close(self) -> None:
        on_gpu = self.engine.model.device.type == "cuda"
        del self.engine
        if on_gpu:
            gc.collect()
            torch.cuda.empty_cache()


class _ReplyTokens:
    def __init__(self, reply: Reply, tokenizer: Tokenizer) -> None:
        self.prompt_tokens = reply.usage.prompt_tokens
        self._reply, self._tokenizer = reply, tokenizer

    def prompt_text(self) -> str:
        return prompt_text(self._reply.generation.prompt, self._tokenizer)

    def next_token(self) -> bytes | None:
        if (token := self._reply.read().token) is not None:
            return self._tokenizer.token_bytes(token, special=True)
        self._reply.raise_if_context_full()
        if self._reply.finish != "stop":
            raise StateError("the reply was cancelled")
        return None

    def message(self) -> Message:
        return self._reply.checked_message()

    def cancel(self) -> None:
        self._reply.cancel()
