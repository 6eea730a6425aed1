"""A transformers checkpoint folder: its configuration, and its tensors a piece at a time."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors import SafetensorError, safe_open

from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import BrokenFileError, FileAccessError, UnsupportedError

__all__ = [
    "Checkpoint",
    "Conversion",
    "open_weights",
    "read_json",
    "read_text",
    "rename",
    "require_setting",
]

# What an architecture's `describe` gives: GGUF metadata, and tensors under their GGUF names.
Conversion = tuple[dict[str, Any], dict[str, TensorSource]]

_PIECE = 1 << 23  # weights read at a time
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_DECODER_PREFIXES = ("model.", "model.language_model.", "model.text_model.", "")
# How a name starts in transformers, and how published checkpoints may store it instead.
_STORED_AS = (
    ("model.language_model.", "language_model.model."),
    ("lm_head.", "language_model.lm_head."),
    ("model.vision_tower.", "vision_tower."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.vision_tower.", "model.vision_tower.vision_model."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
    ("model.embed_vision.", "model.vision_embedder."),
    ("model.embed_vision.multimodal_embedder.", "model.embed_vision."),
)
# transformers stacks the experts. Most checkpoints hold each apart, under one of these namings.
_EXPERTS_APART = {
    "experts.gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "experts.down_proj": (("down_proj",), ("w2",)),
}
_LFS_POINTER = b"version https://git-lfs"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._settings = read_json(folder / "config.json")
        self.model_type = self._settings.get("model_type")
        if not isinstance(self.model_type, str):
            raise BrokenFileError(f"{folder / 'config.json'} names no model_type")
        quantized = self._settings.get("quantization_config")
        method = quantized.get("quant_method") if isinstance(quantized, dict) else None
        self.is_mxfp4 = (self.model_type, method) == ("gpt_oss", "mxfp4")  # as it is published
        if quantized and not self.is_mxfp4:
            raise UnsupportedError(
                f"{folder} is already quantized (config.json has a quantization_config); "
                "convert the model's 16- or 32-bit checkpoint"
            )

    @property
    def name(self) -> str:
        folder = self.folder.resolve()
        if folder.parent.name == "snapshots":  # the hub's cache: models--owner--name/snapshots/hash
            return folder.parents[1].name.split("--")[-1]
        return folder.name.encode(errors="replace").decode()

    def files(self) -> list[Path]:
        """Everything that an output must not replace. Earlier conversions may lie here too."""
        beside = [path for path in self.folder.iterdir() if path.suffix != ".gguf"]
        return [path for path in {*beside, *self._locations.values()} if path.is_file()]

    def float_type(self) -> str:
        """The narrowest of F16, BF16 and F32 that holds its matrices unchanged."""
        found = set()
        for path in set(self._locations.values()):
            with open_weights(path) as file:
                slices = map(file.get_slice, file.keys())
                found |= {each.get_dtype() for each in slices if len(each.get_shape()) > 1}
        found.discard("U8")  # MXFP4
        return found.pop() if found in ({"F16"}, {"BF16"}) else "F32"

    def optional_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).exists() else {}

    def stated(self, name: str) -> list[Any]:
        """What config.json itself gives for a setting, whole model first; no default."""
        parts = (self._settings, self._settings.get("text_config"))
        return [part[name] for part in parts if isinstance(part, dict) and name in part]

    @cached_property
    def config(self) -> Any:
        """config.json with transformers' defaults filled in and its old spellings resolved."""
        # Building a model takes time for each layer, so an absurd count must not get that far.
        for part in (self._settings, *self._settings.values()):
            layers = part.get("num_hidden_layers") if isinstance(part, dict) else None
            if isinstance(layers, int) and not 0 < layers <= len(self._locations):
                raise BrokenFileError(
                    f"config.json in {self.folder} asks for {layers} layers, "
                    f"and the checkpoint has {len(self._locations)} tensors"
                )
        from transformers import CONFIG_MAPPING

        with self._blaming_config():
            return CONFIG_MAPPING[self.model_type].from_dict(self._settings)

    def decoder_tensors(self, without: str | None = None) -> dict[str, TensorSource]:
        """The language model's tensors, named as in a text-only checkpoint.

        Those whose names hold `without` are left to the caller.
        """
        config = self.config.get_text_config()
        prefix = next(
            (p for p in _DECODER_PREFIXES if self._find(f"{p}embed_tokens.weight")), "model."
        )
        shapes = self._expected_shapes(config)
        shapes = {name: shapes[name] for name in shapes if not (without and without in name)}
        tensors = {f"model.{name}": self._tensor(prefix + name, shapes[name]) for name in shapes}
        if self._find("lm_head.weight") or not self.config.tie_word_embeddings:
            head = self._tensor("lm_head.weight", shapes["embed_tokens.weight"])
            tensors["lm_head.weight"] = head
        return tensors

    def encoder_tensors(self, *modules: str) -> dict[str, TensorSource]:
        """The tensors of the named children of a multimodal model."""
        return {
            f"model.{name}": self._tensor(f"model.{name}", shape)
            for name, shape in self._expected_shapes(self.config).items()
            if name.split(".")[0] in modules
        }

    def extra_tensors(self, shapes: dict[str, tuple[int, ...]]) -> dict[str, TensorSource]:
        """What transformers does not load: all of `shapes`, or none if the first is absent."""
        present = self._find(next(iter(shapes)))
        return {name: self._tensor(name, shape) for name, shape in shapes.items() if present}

    def tensor(self, name: str, shape: tuple[int, ...]) -> TensorSource:
        """One tensor, which must be there, in this shape."""
        return self._tensor(name, shape)

    def _expected_shapes(self, config: Any) -> dict[str, tuple[int, ...]]:
        """What transformers would load, from a model built without any storage."""
        from transformers import AutoModel

        with self._blaming_config(), torch.device("meta"):
            model = AutoModel.from_config(config, trust_remote_code=False)
        return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}

    @contextmanager
    def _blaming_config(self) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise
        except Exception as error:  # transformers reports bad settings in many unrelated classes
            cause = " ".join(str(error).split())
            raise BrokenFileError(f"config.json in {self.folder} is invalid: {cause}") from error

    def _find(self, name: str) -> str | None:
        others = (name.replace(ours, old, 1) for ours, old in _STORED_AS if name.startswith(ours))
        mixtral = name.replace(".mlp.", ".block_sparse_moe.")
        return next((each for each in (name, *others, mixtral) if each in self._locations), None)

    def _stacked(self, wanted: str, shape: tuple[int, ...]) -> TensorSource | None:
        """A stack of experts, if `wanted` is one and the checkpoint holds them apart."""
        parent = wanted.rpartition(".")[0]
        namings = _EXPERTS_APART.get(".".join(wanted.split(".")[-2:]), ())
        roles = next((r for r in namings if self._find(f"{parent}.0.{r[0]}.weight")), None)
        if roles is None:
            return None
        count, rows, columns = shape
        experts = [
            [self._tensor(f"{parent}.{i}.{r}.weight", (rows // len(roles), columns)) for r in roles]
            for i in range(count)
        ]

        def pieces() -> Iterator[torch.Tensor]:
            for parts in experts:
                yield torch.cat([piece for part in parts for piece in part.pieces()])[None]

        return TensorSource(shape, pieces)

    def _tensor(self, wanted: str, shape: tuple[int, ...]) -> TensorSource:
        if not (name := self._find(wanted) or ""):
            if stacked := self._stacked(wanted, shape):
                return stacked
            raise BrokenFileError(f"the checkpoint in {self.folder} lacks the tensor {wanted}")
        path = self._locations[name]
        with open_weights(path) as file:
            stored = file.get_slice(name)
            stored_shape, dtype = tuple(stored.get_shape()), stored.get_dtype()
        if self.is_mxfp4 and name.endswith(("_blocks", "_scales")):
            if dtype != "U8":
                raise BrokenFileError(f"tensor {name} in {path} is {dtype}, not MXFP4's bytes")
        elif dtype not in _FLOAT_TYPES:
            raise UnsupportedError(f"tensor {name} in {path} is {dtype}, not a 16- or 32-bit float")
        # Qwen3-VL's mixtures are published with each expert transposed.
        if wanted.endswith(tuple(_EXPERTS_APART)) and shape != stored_shape == (
            shape[0],
            *shape[:0:-1],
        ):
            turned = self._tensor(wanted, stored_shape)
            return TensorSource(shape, lambda: (piece.mT for piece in turned.pieces()))
        if stored_shape != shape:
            raise BrokenFileError(
                f"tensor {name} in {path} has shape {stored_shape}, but config.json implies {shape}"
            )
        if 0 in shape:
            raise BrokenFileError(f"tensor {name} in {path} is empty")

        def pieces() -> Iterator[torch.Tensor]:
            rows = max(1, _PIECE // math.prod(shape[1:]))
            for start in range(0, shape[0] if shape else 1, rows):
                # Mapping the file anew lets go of the pages that earlier pieces touched.
                with open_weights(path) as file:
                    if shape:
                        piece = file.get_slice(name)[start : min(start + rows, shape[0])]
                    else:
                        piece = file.get_tensor(name).reshape(1)
                yield piece

        return TensorSource(shape or (1,), pieces)  # GGUF has no scalars

    @cached_property
    def _locations(self) -> dict[str, Path]:
        locations: dict[str, Path] = {}
        for path in self._weight_files():
            with open_weights(path) as file:
                locations |= dict.fromkeys(file.keys(), path)
        return locations

    def _weight_files(self) -> list[Path]:
        single = self.folder / "model.safetensors"
        index = self.folder / "model.safetensors.index.json"
        if single.exists():
            return [single]
        if not index.exists():
            if files := sorted(self.folder.glob("[!.]*.safetensors")):  # not macOS's "._" twins
                return files
            raise FileAccessError(f"{self.folder} has no .safetensors file; no other is read")
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in shards.values()
        ):
            raise BrokenFileError(f"{index} has no weight_map of file names in its own folder")
        return [self.folder / name for name in sorted(set(shards.values()))]


def rename(
    tensors: dict[str, TensorSource], architecture: gguf.MODEL_ARCH, layers: int
) -> dict[str, TensorSource]:
    """The same tensors under their GGUF names. A bare parameter becomes a `.weight`."""
    names = gguf.get_tensor_name_map(architecture, layers)
    suffixes = (".weight", ".bias", ".input_min", ".input_max", ".output_min", ".output_max")
    renamed = {}
    for name, tensor in tensors.items():
        new_name = names.get_name(name if name.endswith(suffixes) else f"{name}.weight", suffixes)
        if new_name is None:
            raise UnsupportedError(f"GGUF has no place for the tensor {name}")
        renamed[new_name] = tensor
    return renamed


def require_setting(config: Any, name: str, *supported: object) -> None:
    """Refuses a setting that a GGUF has no key for, and that its readers would get wrong."""
    if (value := getattr(config, name)) not in supported:
        choices = " or ".join(map(repr, supported))
        raise UnsupportedError(
            f"cannot convert {config.model_type} with {name} = {value!r}; only {choices} works"
        )


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise BrokenFileError(f"{path} is not UTF-8 text") from error
    _refuse_lfs_pointer(path, text[:64].encode())
    return text


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path), object_hook=_tagged_float)
    except (ValueError, RecursionError) as error:
        raise BrokenFileError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise BrokenFileError(f"{path} does not hold a JSON object")
    return content


def _tagged_float(found: dict[str, Any]) -> Any:
    """transformers writes an infinity as {"__float__": "Infinity"}."""
    return float(str(found["__float__"])) if found.keys() == {"__float__"} else found


@contextmanager
def open_weights(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file:
            _refuse_lfs_pointer(path, file.read(64))
        with safe_open(path, framework="pt") as weights:
            yield weights
    except OSError as error:
        raise FileAccessError(f"cannot read {path}: {error.strerror or error}") from error
    except SafetensorError as error:
        raise BrokenFileError(f"{path} is cut off or is no safetensors file: {error}") from error


def _refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(_LFS_POINTER):
        raise BrokenFileError(f"{path} is a Git LFS pointer; fetch the file with `git lfs pull`")
