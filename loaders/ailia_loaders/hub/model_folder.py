"""A folder of model files, and which of them make up a model, a projector or a checkpoint."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from ailia_loaders.errors import BrokenFileError, FileAccessError
from ailia_loaders.gguf.file import SPLIT_SUFFIX

__all__ = ["DEFAULT_TYPE", "MissingFileError", "ModelFolder"]

DEFAULT_TYPE = "Q4_K_M"

_PROJECTOR_TYPES = ("BF16", "F16", "F32")
# Drafting heads and Unsloth's own mixes carry the same type in their names as the model does.
_VARIANTS = ("MTP", "assistant", "draft", "UD")
_INDEX = "model.safetensors.index.json"
_SETTINGS = re.compile(
    r"(\w*config|tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.json"
    r"|chat_template\.jinja|merges\.txt|tokenizer\.model"
)


class MissingFileError(FileAccessError):
    """The folder does not hold what was asked for."""


@dataclass(frozen=True)
class ModelFolder:
    """A local folder, or one revision of a hub repository. Error messages call it `name`."""

    name: str
    path: Path
    files: Sequence[str]  # relative to `path`, with forward slashes
    revision: str  # changes whenever the checkpoint does
    note: str = ""  # for error messages: why files may be missing

    def _missing(self, complaint: str) -> MissingFileError:
        return MissingFileError(f"{self.name} {complaint}{self.note}")

    def fetch(self, names: Sequence[str]) -> None:
        """Makes sure that these files are on disk."""
        for name in names:
            if not (self.path / name).is_file():
                raise self._missing(f"lacks the file {name}")

    @property
    def has_checkpoint(self) -> bool:
        return "config.json" in self.files and bool(self._safetensors())

    def checkpoint(self) -> Path:
        """Fetches the safetensors weights and their settings, and nothing else."""
        if not self.has_checkpoint:
            raise self._missing("has no config.json with .safetensors weights")
        # Weights come last, so that a folder that has them is complete.
        self.fetch([name for name in self.files if _SETTINGS.fullmatch(name) or name == _INDEX])
        self.fetch(self._weights())
        return self.path

    def gguf_model(self, type: str | None) -> str | None:
        """The name of the GGUF model to load. None means: convert the checkpoint.

        `type` is a quantization type, a file's name, or None for the default.
        """
        models = [name for name in self._ggufs() if not re.search("(?i)mmproj|imatrix", name)]
        if type in models:
            return type
        matches = [name for name in models if _mentions(name, type or DEFAULT_TYPE)]
        if not matches and self.has_checkpoint:
            return None
        if not models:
            raise self._missing("has neither a GGUF model nor safetensors weights")
        if not matches and type is None and len(models) == 1:
            return models[0]
        for variant in _VARIANTS:
            matches = [name for name in matches if not _mentions(name, variant)] or matches
        if len(matches) != 1:
            raise self._missing(
                f"has {len(matches) or 'no'} {type or DEFAULT_TYPE} files; after the "
                f"colon, give the type or the name of one of: {', '.join(matches or models)}"
            )
        return matches[0]

    def gguf_projector(self) -> str | None:
        """The name of the mmproj file, preferring BF16, F16 and F32 in that order."""
        projectors = [name for name in self._ggufs() if "mmproj" in name.lower()]
        preferred = (name for t in _PROJECTOR_TYPES for name in projectors if _mentions(name, t))
        return next(preferred, projectors[0] if projectors else None)

    def fetch_gguf(self, name: str) -> Path:
        """Fetches a GGUF file, or every part of a split one."""
        parts = [name]
        if suffix := SPLIT_SUFFIX.search(name):
            before, after = name[: suffix.start(1)], name[suffix.end(1) :]
            parts += [f"{before}{number:05}{after}" for number in range(2, int(suffix[2]) + 1)]
        if missing := set(parts).difference(self.files):
            raise self._missing(f"lacks the part {min(missing)}")
        self.fetch(parts)
        return self.path / name

    def _ggufs(self) -> list[str]:
        """One name for each model: of a split one, its first part."""
        return sorted(
            name
            for name in self.files
            if name.lower().endswith(".gguf")
            and not PurePosixPath(name).name.startswith(".")  # macOS leaves "._" twins
            and ((suffix := SPLIT_SUFFIX.search(name)) is None or int(suffix[1]) == 1)
        )

    def _safetensors(self) -> list[str]:
        return [name for name in self.files if name.endswith(".safetensors") and "/" not in name]

    def _weights(self) -> list[str]:
        # Some repositories hold the weights twice, as Mistral's do in consolidated.safetensors.
        if "model.safetensors" in self.files:
            return ["model.safetensors"]
        if _INDEX not in self.files:
            return self._safetensors()
        try:
            shards = set(json.loads((self.path / _INDEX).read_bytes())["weight_map"].values())
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BrokenFileError(f"{self.name}: {_INDEX} is damaged ({error})") from error
        if missing := shards.difference(self.files):
            raise self._missing(f"lacks the shard {min(map(str, missing))}")
        return sorted(shards)


def _mentions(file_name: str, word: str) -> bool:
    """Whole words only: F16 is not in BF16, nor Q4_K in Q4_K_M."""
    return bool(re.search(rf"(?i)(?<![a-z0-9]){re.escape(word)}(?![a-z0-9_])", file_name))
