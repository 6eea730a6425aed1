"""The towers that Ollama keeps inside a Gemma's own file, seen as a projector file."""

import math
import re
from pathlib import Path
from typing import Any

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import BrokenFileError

from .settings import Settings

__all__ = ["OllamaTowers", "holds_towers"]

_TYPES = {"gemma3": {"vision": "gemma3"}, "gemma4": {"vision": "gemma4v", "audio": "gemma4a"}}
_PREFIXES = ("v.", "a.", "mm.")
# From Ollama's tensor names to llama.cpp's. The first pattern that matches is the only one used.
_RENAMED = {
    "gemma3": {
        r"^v\.(patch|position)_embedding\.": r"v.\1_embd.",
        r"^v\.post_layernorm\.": "v.post_ln.",
        r"\.layer_norm([12])\.": r".ln\1.",
        r"\.attn_output\.": ".attn_out.",
        r"\.mlp\.fc1\.": ".ffn_up.",
        r"\.mlp\.fc2\.": ".ffn_down.",
        r"^mm\.mm_": "mm.",
    },
    "gemma4": {
        r"^a\.pre_encode\.out\.": "a.input_projection.",
        r"^mm\.a\.fc\.": "a.pre_encode.out.",
        r"^(a\.blk\.\d+)\.ln1\.": r"\1.attn_pre_norm.",
        r"^(a\.blk\.\d+)\.ln2\.": r"\1.attn_post_norm.",
        r"^(a\.blk\.\d+)\.layer_pre_norm\.": r"\1.ln2.",
        r"^(a\.blk\.\d+)\.linear_pos\.": r"\1.attn_k_rel.",
    },
}
# What Ollama's runner knows without a key.
_IMPLIED: dict[str, dict[str, Any]] = {
    "gemma3": {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    "gemma4v": {},
    "gemma4a": {"num_mel_bins": 128},
}


def holds_towers(file: GGUFFile) -> bool:
    """Whether `file` is a language model that can also be opened as its own projector."""
    architecture = str(file.metadata.get("general.architecture"))
    return architecture in _TYPES and any(name.startswith(_PREFIXES) for name in file.tensors)


class OllamaTowers(GGUFFile):
    """Shares the map of `model`, a file that `holds_towers`."""

    def __init__(self, model: GGUFFile) -> None:
        self.path, self.paths, self._parts = model.path, model.paths, model._parts
        architecture = model.metadata["general.architecture"]
        self.metadata, self.value_types = _metadata(model, architecture), {}
        held = {name: info for name, info in model.tensors.items() if name.startswith(_PREFIXES)}
        self.tensors = {_rename(name, _RENAMED[architecture]): info for name, info in held.items()}
        if len(self.tensors) < len(held):
            raise BrokenFileError(f"{self.path} holds a tower's tensor under two names")
        if "v.blk.0.attn_q.input_min" in self.tensors:
            self.tensors.pop("v.clamp_data", None)  # the same bounds again, in one tensor
        if (tokens := model.metadata.get("gemma3.mm.tokens_per_image")) is not None:
            self.metadata["clip.vision.projector.scale_factor"] = self._pooling(tokens)

    def __reduce__(self) -> tuple[Any, tuple[Path]]:
        return _reopen, (self.path.absolute(),)

    def _pooling(self, tokens: Any) -> int:
        settings = Settings(self, "vision")
        patches = settings.size("image_size") // settings.size("patch_size")
        side = math.isqrt(tokens) if type(tokens) is int and tokens > 0 else 0
        if not side or side**2 != tokens or patches % side:
            raise BrokenFileError(
                f"{self.path}: gemma3.mm.tokens_per_image is {tokens!r:.40}, "
                f"which {patches} x {patches} patches cannot be pooled into"
            )
        return patches // side


def _reopen(path: Path) -> OllamaTowers:
    return OllamaTowers(GGUFFile(path))


def _rename(name: str, patterns: dict[str, str]) -> str:
    return next(
        (re.sub(old, new, name) for old, new in patterns.items() if re.search(old, name)), name
    )


def _metadata(model: GGUFFile, architecture: str) -> dict[str, Any]:
    metadata: dict[str, Any] = {"general.architecture": "clip"}
    for tower, kind in _TYPES[architecture].items():
        if not any(name.startswith(f"{tower[0]}.") for name in model.tensors):
            continue
        prefix = f"{architecture}.{tower}."
        stored = {
            k.removeprefix(prefix): v for k, v in model.metadata.items() if k.startswith(prefix)
        }
        implied = _IMPLIED[kind] | {
            "projector_type": kind,
            "projection_dim": model.require(f"{architecture}.embedding_length"),
            "attention.layer_norm_epsilon": 1e-6,
        }
        metadata |= {f"clip.{tower}.{key}": value for key, value in (implied | stored).items()}
        metadata[f"clip.has_{tower}_encoder"] = True
    return metadata
