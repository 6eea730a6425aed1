"""What a check may ask for by the names of its parameters: handles, model files and media."""

import inspect
import math
import wave
from array import array
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

from PIL import Image, ImageDraw

from ailia_py.errors import InvalidInputError
from ailia_py.testing.conformance.checks import Check, Mismatch, Skip
from ailia_py.testing.conformance.client import Client

__all__ = ["Fixtures", "Model"]


@dataclass(frozen=True)
class Model:
    """The files that the checks open, and what their headers say."""

    path: Path
    projector: Path | None
    assistant: Path | None
    is_gemma4: bool
    is_split: bool
    context_length: int
    special_token: str  # the spelling of one
    media: frozenset[str]  # the kinds that the projector encodes

    @classmethod
    def read(cls, path: Path, projector: Path | None = None, assistant: Path | None = None) -> Self:
        from ailia_loaders.gguf.file import GGUFFile  # the library's process does without PyTorch

        file = GGUFFile(path)
        architecture = file.require("general.architecture")
        if "tokenizer.ggml.tokens" not in file.metadata:
            raise InvalidInputError(f"{path} has no vocabulary, so it is not a language model")
        end = file.require("tokenizer.ggml.tokens")[file.require("tokenizer.ggml.eos_token_id")]
        encoders = GGUFFile(projector).metadata if projector else {}
        flags = {"image": "clip.has_vision_encoder", "audio": "clip.has_audio_encoder"}
        return cls(
            file.path.absolute(),
            projector and projector.absolute(),
            assistant and assistant.absolute(),
            is_gemma4=architecture == "gemma4",
            is_split=len(file.paths) > 1,
            context_length=file.require(f"{architecture}.context_length"),
            special_token="<turn|>" if architecture == "gemma4" else end,
            media=frozenset(kind for kind, flag in flags.items() if encoders.get(flag)),
        )

    def given(self, part: Literal["projector", "assistant"]) -> Path:
        if (path := getattr(self, part)) is None:
            raise Skip(f"no {part} was given")
        return path

    def need_encoder(self, kind: str) -> None:
        self.given("projector")
        if kind not in self.media:
            raise Skip(f"the projector takes no {kind}")

    def should(self, condition: object, action: str) -> None:
        """The vendor promises `action` of Gemma 4. Another model may just be unable."""
        if not condition:
            raise (Mismatch if self.is_gemma4 else Skip)(f"the model did not {action}")

    def whole_reply(self, llm: Client, most: int = 256) -> list[bytes]:
        """The remaining deltas, up to `done`."""
        deltas = llm.deltas(most)
        self.should(len(deltas) < most, f"end its reply within {most} tokens")
        return deltas


class Fixtures:
    """Those of one check, which may write in `folder`."""

    def __init__(self, library: Any, model: Model, folder: Path) -> None:
        self.library, self.model, self.folder = library, model, folder
        self._handles = ExitStack()

    def run(self, check: Check) -> None:
        """Raises `Skip`, or whatever made the check fail. Its handles are destroyed."""
        with self._handles:
            names = inspect.signature(check.function).parameters
            asked = {name: getattr(self, name) for name in names if name not in check.case}
            check.function(**asked, **check.case)

    def create(self) -> Client:
        client = Client(self.library)
        self._handles.callback(client.Destroy)
        return client

    @cached_property
    def new(self) -> Client:
        """A handle with no model."""
        return self.create()

    @cached_property
    def llm(self) -> Client:
        """A handle with the model, decoding greedily."""
        client = self.create()
        return client.ok(client.open(self.model.path)).ok(client.sampling(temp=0))

    @cached_property
    def vlm(self) -> Client:
        """The same, with the projector."""
        projector = self.projector
        return self.llm.ok(self.llm.open_projector(projector))

    @property
    def projector(self) -> Path:
        return self.model.given("projector")

    @property
    def assistant(self) -> Path:
        return self.model.given("assistant")

    def sample(self, kind: str) -> Path:
        return self.image if kind == "image" else self.sound

    @cached_property
    def image(self) -> Path:
        self.model.need_encoder("image")
        picture = Image.new("RGB", (128, 96), "white")
        ImageDraw.Draw(picture).ellipse((12, 26, 56, 70), fill="red")
        ImageDraw.Draw(picture).rectangle((74, 27, 116, 69), fill="blue")
        picture.save(path := self.folder / "図 1.png")
        return path

    @cached_property
    def sound(self) -> Path:
        self.model.need_encoder("audio")
        with wave.open(str(path := self.folder / "tone.wav"), "wb") as file:
            file.setparams((1, 2, 16_000, 0, "NONE", ""))
            file.writeframes(array("h", (int(9830 * math.sin(t / 6)) for t in range(8000))))
        return path
