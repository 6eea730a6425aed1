"""A projector file: a vision tower, an audio tower or both, each loaded when first used."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ailia_kernels.torch_internals import StateDictModule, child_table
from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.hub.sources import resolve_projector
from ailia_loaders.media import AudioSource, ImageSource, Media, open_audio, open_image
from ailia_py import progress
from ailia_py.errors import BrokenFileError, InvalidInputError, StateError, UnsupportedError
from ailia_py.models import Decoder
from ailia_py.models.devices import pick_device
from ailia_py.models.layers import NarrowLinear
from ailia_py.models.placement import build_on
from ailia_py.models.weights import Shape, WeightMode, Weights

from .gemma3 import Gemma3Preprocessor, Gemma3Tower
from .gemma4a import Gemma4AudioPreprocessor, Gemma4AudioTower
from .gemma4u import UnifiedAudioPreprocessor, UnifiedAudioTower, UnifiedVisionTower
from .gemma4v import Gemma4ImagePreprocessor, Gemma4VisionTower
from .idefics3 import Idefics3Preprocessor, Idefics3Tower
from .ollama import OllamaTowers, holds_towers
from .qwen3vl import Qwen3VLPreprocessor, Qwen3VLTower, deepstack_blocks
from .settings import Settings

__all__ = ["ENCODERS", "Projector", "check_loadable", "load_projector"]


class Preprocessor(Protocol):
    def layout(self, media: Any) -> Sequence[str | int | list[int]]: ...
    def pieces(self, media: Any) -> Iterator[Tensor]: ...


def _count_pieces(preprocessor: Preprocessor, media: Media) -> int:
    """For progress: one for each run of tokens in the layout, unless the preprocessor says."""
    if count := getattr(preprocessor, "count_pieces", None):
        return count(media)
    return sum(not isinstance(part, str) for part in preprocessor.layout(media))


class Encoder(NamedTuple):
    preprocessor: Callable[[GGUFFile, int | None], Preprocessor]  # takes `image_tokens`
    tower: Callable[[Weights], nn.Module]
    for_mrope: bool = False  # its layout gives each embedding a row and a column


ENCODERS = {
    "vision": {
        "gemma3": Encoder(Gemma3Preprocessor, Gemma3Tower),
        "gemma4uv": Encoder(Gemma4ImagePreprocessor, UnifiedVisionTower),
        "gemma4v": Encoder(Gemma4ImagePreprocessor, Gemma4VisionTower),
        "idefics3": Encoder(Idefics3Preprocessor, Idefics3Tower),
        "qwen3vl_merger": Encoder(Qwen3VLPreprocessor, Qwen3VLTower, for_mrope=True),
    },
    "audio": {
        "gemma4a": Encoder(Gemma4AudioPreprocessor, Gemma4AudioTower),
        "gemma4ua": Encoder(UnifiedAudioPreprocessor, UnifiedAudioTower),
    },
}
_TOWER_OF = {"image": "vision", "audio": "audio"}
_HARMLESS = (
    # llama.cpp wants these of every tower. Where one has no use for a size, its tensors decide.
    "clip.*.attention.head_count",
    "clip.*.block_count",
    "clip.*.embedding_length",
    "clip.*.feed_forward_length",
    "clip.audio.num_mel_bins",
    "clip.vision.image_size",
    "clip.audio.attention.layer_norm_epsilon",  # wrong in older files
)
# What all the encoders compute with.
_BUILT_IN = {
    "clip.has_llava_projector": False,
    "clip.has_text_encoder": False,
    "clip.use_gelu": True,
    "clip.use_silu": False,
    "clip.vision.num_channels": 3,
}


def check_loadable(file: GGUFFile) -> None:
    """Raise what opening `file` would, as far as its header tells. Reads no weight."""
    Projector(Weights(file, "float32", torch.device("cpu")))


def load_projector(
    source: str | os.PathLike[str],
    device: str | torch.device | None = None,
    weights: WeightMode = "packed",
    image_tokens: int | None = None,
    *,
    or_cpu: bool = False,
) -> "Projector":
    """Open a projector from a GGUF path, a hub repository or a safetensors folder.

    The GGUF may be one of Ollama's Gemmas, which hold their towers themselves.
    `device` and `weights` are as for `load_model`.
    `image_tokens` sizes every image to at most that many embeddings.
    With `or_cpu`, as with no `device`, an encoder that does not fit its GPU stays on the CPU.
    """
    if image_tokens is not None and (type(image_tokens) is not int or image_tokens < 1):
        raise InvalidInputError(f"image_tokens must be a positive integer, not {image_tokens!r}")
    place = pick_device(device)
    w = Weights(GGUFFile(resolve_projector(source, check_loadable)), weights, place)
    return Projector(w, image_tokens, device_chosen=device is not None and not or_cpu)


class Projector(StateDictModule):
    """Turns media into embeddings `[tokens, width]` for a decoder.

    With DeepStack, a row goes on with `deepstack` more parts of that width.
    Listing the modules, the parameters or the state loads every tower; `children()` and `.to()`
    load none.
    """

    vision: nn.Module
    audio: nn.Module
    _placement: Tensor

    def __init__(
        self, w: Weights, image_tokens: int | None = None, device_chosen: bool = True
    ) -> None:
        """Unless the device was chosen, a tower that does not fit a GPU stays on the CPU."""
        super().__init__()
        self._device_chosen = device_chosen
        if holds_towers(w.file):
            w = replace(w, file=OllamaTowers(w.file))
        self.path, self.image_tokens = w.file.path, image_tokens
        self._source = _Shared(w)
        self._encoders = _find_encoders(w.file)
        for encoder in self._encoders.values():
            encoder.tower(_DryRun(w.file, "float32", torch.device("cpu")))
        self._preprocessors = {
            name: encoder.preprocessor(w.file, image_tokens)
            for name, encoder in self._encoders.items()
        }
        widths = {Settings(w.file, name).size("projection_dim") for name in self._encoders}
        if len(widths) > 1:
            raise BrokenFileError(f"{self.path}: its towers differ in width: {sorted(widths)}")
        self.width = widths.pop()
        self._for_mrope = {encoder.for_mrope for encoder in self._encoders.values()}
        self.deepstack = len(deepstack_blocks(w.file)) if any(self._for_mrope) else 0
        _check_all_used(w.file)
        self.has_vision = "vision" in self._encoders
        self.has_audio = "audio" in self._encoders
        # Follows `.to()`, and so tells a tower that is loaded later where to go.
        placement = torch.empty(0, dtype=w.dtype, device=w.device)
        self.register_buffer("_placement", placement, persistent=False)

    @property
    def device(self) -> torch.device:
        return self._placement.device

    def check_suits(self, model: Decoder) -> None:
        """Raise `InvalidInputError` if this is known to be the projector of another model."""
        config, name = model.config, model.path.name
        if self.width != config.width:
            cause = f"its embeddings are {self.width} wide, and {name} takes {config.width}"
        elif self._for_mrope != {bool(config.rope_sections)}:
            cause = f"only one of it and {name} places images by row and column (M-RoPE)"
        elif self.deepstack != config.deepstack:
            cause = f"it has {self.deepstack} DeepStack layers, and {name} has {config.deepstack}"
        else:
            return
        raise InvalidInputError(f"{self.path.name} belongs to another model: {cause}")

    def layout(self, media: Media) -> list[str | int | list[int]]:
        """What stands in the prompt: marker text, and for each run of embeddings their count.

        For M-RoPE a run is given as its `grid_ids` instead. Decodes nothing.
        """
        return list(self._preprocessor(media).layout(media))

    def preprocess(self, media: Media) -> Iterator[Tensor]:
        """The tower's inputs, one tile or piece of audio at a time: pixels or a waveform."""
        return (piece.to(self.device) for piece in self._preprocessor(media).pieces(media))

    def forward(self, media: Media) -> Tensor:
        preprocessor = self._preprocessor(media)
        tower = getattr(self, _TOWER_OF[media.kind])
        place = next(tower.parameters(), self._placement).device
        count, embeddings = _count_pieces(preprocessor, media), []
        for index, piece in enumerate(preprocessor.pieces(media)):
            with progress.part(index, max(count, index + 1)):
                embeddings.append(tower(piece.to(place)))
        return torch.cat(embeddings).to(self.device)

    def encode(self, media: Media) -> Tensor:
        """The embeddings [tokens, width] of an opened image or sound."""
        return self(media)

    def encode_image(self, source: ImageSource) -> Tensor:
        """`encode` for any `source` that `open_image` takes, such as a path or bytes."""
        return self(open_image(source))

    def encode_audio(self, source: AudioSource) -> Tensor:
        """`encode` for any `source` that `open_audio` takes, such as a path or bytes."""
        return self(open_audio(source))

    def load_towers(self) -> None:
        for name in self._encoders:
            getattr(self, name)

    def __getattr__(self, name: str) -> Any:
        if name in ENCODERS and name not in child_table(vars(self)):
            self._require(name)
            child_table(vars(self))[name] = self._load(name)
        return super().__getattr__(name)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        self.load_towers()
        return super().named_modules(*args, **kwargs)

    def before_saving(self, metadata: dict[str, Any]) -> None:
        self.load_towers()

    def before_loading(self, metadata: dict[str, Any]) -> None:
        self.load_towers()

    def extra_repr(self) -> str:
        waiting = [name for name in self._encoders if name not in child_table(vars(self))]
        return f"width={self.width}" + "".join(f", {name} not yet loaded" for name in waiting)

    def _load(self, name: str) -> nn.Module:
        def build(device: torch.device) -> nn.Module:
            w = replace(self._source.weights, device=device)
            tower = self._encoders[name].tower(w).train(self.training)
            for layer in tower.modules():
                if isinstance(layer, NarrowLinear):
                    layer.allow_int16 = True
            return tower if self._placement.dtype == w.dtype else tower.to(self._placement.dtype)

        # Weights made in inference mode could never take part in a backward pass.
        with torch.inference_mode(False):
            what = f"the {name} encoder of {self.path.name}"
            return build_on(build, self.device, self._device_chosen, what)

    def _preprocessor(self, media: Media) -> Preprocessor:
        self._require(_TOWER_OF[media.kind])
        return self._preprocessors[_TOWER_OF[media.kind]]

    def _require(self, name: str) -> None:
        if name not in self._encoders:
            raise _MissingTowerError(f"the projector {self.path.name} has no {name} encoder")


class _MissingTowerError(StateError, AttributeError):
    """Also an AttributeError, so that `hasattr(projector, "audio")` answers."""


@dataclass(frozen=True)
class _Shared:
    """Copies of a projector share the mapped file, which cannot be copied."""

    weights: Weights

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Shared":
        return self


class _DryRun(Weights):
    """Checks each tensor's name, shape and type, and reads none."""

    def tensor(
        self, name: str, dtype: torch.dtype | None = None, shape: Shape | None = None
    ) -> Tensor:
        return torch.ones(()).expand(self.info(name, shape).shape)


def _check_all_used(file: GGUFFile) -> None:
    file.usage.harmless_keys.update(_HARMLESS)
    for key, value in _BUILT_IN.items():
        file.usage.accept(key, value)
    file.usage.check("clip.")


def _find_encoders(file: GGUFFile) -> dict[str, Encoder]:
    architecture = file.require("general.architecture")
    if architecture != "clip":
        raise BrokenFileError(
            f"{file.path} is a model ({str(architecture)[:80]}), not a projector; "
            "a projector's name usually contains 'mmproj'"
        )
    found = {}
    for name, supported in ENCODERS.items():
        if not file.get(f"clip.has_{name}_encoder"):
            continue
        key = f"clip.{name}.projector_type"
        if key not in file.metadata and "clip.projector_type" in file.metadata:
            key = "clip.projector_type"  # files with a single tower often use this one
        kind = str(file.require(key))
        if kind not in supported:
            raise UnsupportedError(
                f"{file.path}: the {name} projector type {kind[:80]!r} is not supported; "
                f"the supported ones are {', '.join(supported)}"
            )
        file.usage.accept("clip.projector_type", kind)
        found[name] = supported[kind]
    if not found:
        raise BrokenFileError(f"{file.path} has neither a vision nor an audio encoder")
    return found
