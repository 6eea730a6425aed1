"""A folder of model files, and which of them make up a model, a projector or a checkpoint."""

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from ailia_loaders.errors import BrokenFileError, FileAccessError
from ailia_loaders.hub import file_names

if TYPE_CHECKING:
    from ailia_loaders.gguf.file import GGUFFile

__all__ = ["DEFAULT_TYPE", "NAMED_TEMPLATES", "HeaderCheck", "MissingFileError", "ModelFolder"]

HeaderCheck = Callable[["GGUFFile"], object]  # refuses a file by raising, and reads no weight

DEFAULT_TYPE = "Q4_K_M"
NAMED_TEMPLATES = "additional_chat_templates"  # a checkpoint's folder for them

_DEFAULT_TYPES = (DEFAULT_TYPE, "Q8_0")
_INDEX = "model.safetensors.index.json"
_SETTINGS = re.compile(
    r"(\w*config|tokenizer|vocab|added_tokens|special_tokens_map|chat_template)\.json"
    rf"|chat_template\.jinja|{NAMED_TEMPLATES}/[^/]+\.jinja|merges\.txt|tokenizer\.model"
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
    inner_path: str = ""  # the model is in this subfolder, or beside this file

    def _missing(self, complaint: str) -> MissingFileError:
        return MissingFileError(f"{self.name} {complaint}{self.note}")

    def fetch(self, names: Sequence[str]) -> None:
        """Makes sure that these files are on disk."""
        if absent := self._absent(names):
            raise self._missing(f"lacks the file {absent[0]}")

    def _absent(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if not (self.path / name).is_file()]

    def _check_header(self, parts: Sequence[str], check: HeaderCheck) -> None:
        """Only a folder that can download has anything to spare by it."""

    @property
    def has_checkpoint(self) -> bool:
        return "config.json" in self.files and bool(self._safetensors()) and not self._subfolder()

    def checkpoint(self, check: Callable[[Path], None] | None = None) -> Path:
        """Fetches the safetensors weights and their settings, and nothing else.

        `check` is given the folder before any weight is downloaded, and may refuse it.
        """
        if not self.has_checkpoint:
            raise self._missing("has no config.json with .safetensors weights")
        # Weights come last, so that a folder that has them is complete.
        self.fetch(self._settings())
        weights = self._weights()
        if check and self._absent(weights):
            check(self.path)
        self.fetch(weights)
        return self.path

    def checkpoint_files(self) -> list[str]:
        """Every file that `checkpoint` may fetch."""
        return [*self._settings(), *self._safetensors()]

    def gguf_model(self, type: str | None) -> str | None:
        """The name of the GGUF model to load. None means: convert the checkpoint.

        `type` is a quantization type, a file's name, or None for the default.
        """
        models = file_names.models(self._ggufs())
        is_of_type = not _is_file_name(type)
        if (
            is_of_type
            and self.has_checkpoint
            and not file_names.of_type(models, type or DEFAULT_TYPE)
        ):
            return None
        if is_of_type and not models:
            where = f" in {subfolder}" if (subfolder := self._subfolder()) else ""
            others = f", only {', '.join(names)}" if (names := self._ggufs()) else ""
            raise self._missing(f"has neither a GGUF model nor safetensors weights{where}{others}")
        return self._choose(models, type)

    def gguf_assistant(self, type: str | None) -> str:
        """The name of the MTP assistant. `type` is as for `gguf_model`."""
        assistants = file_names.assistants(self._ggufs())
        if not assistants:
            raise self._missing("has no MTP assistant in GGUF")
        return self._choose(assistants, type)

    def gguf_projector(self, type: str | None = None) -> str | None:
        """The name of the mmproj file that `type` names, or of the one for its model."""
        names, model = file_names.gguf_names(self.files), None
        if _is_file_name(type):
            model = self._choose(names, type)
            if file_names.is_projector(model):
                return model
        else:
            with suppress(MissingFileError):
                model = self.gguf_model(type)
        return file_names.best_projector(names, model or f"{self._subfolder()}model")

    def fetch_gguf(self, name: str, check: HeaderCheck | None = None) -> Path:
        """Fetches a GGUF file, or every part of a split one.

        `check` is given the file before any weight is downloaded, and may refuse it.
        """
        parts = file_names.parts_of(name)
        if missing := set(parts).difference(self.files):
            raise self._missing(f"lacks the part {min(missing)}")
        if check and self._absent(parts):
            self._check_header(parts, check)
        self.fetch(parts)
        return self.path / name

    def _choose(self, candidates: list[str], type: str | None) -> str:
        """By name any file can be had, and by type only a candidate. Two alike are an error."""
        if type is None:
            type = next((t for t in _DEFAULT_TYPES if file_names.of_type(candidates, t)), None)
        if type is None:
            if len(set(map(file_names.title, candidates))) == 1:
                return candidates[0]
            type = DEFAULT_TYPE  # different models, so the error lists them
        if _is_file_name(type):
            candidates = file_names.gguf_names(self.files)
            matches = file_names.named(candidates, type)
        else:
            matches = file_names.of_type(candidates, type)
        if len(matches) == 1:
            return matches[0]
        if not candidates:
            raise self._missing(f"lacks the file {type}")
        raise self._missing(
            f"has {len(matches) or 'no'} {type} files; after the colon, "
            f"give the type or the name of one of: {', '.join(matches or candidates)}"
        )

    def _subfolder(self) -> str:
        """With its last slash, or empty."""
        path = (
            self.inner_path.rpartition("/")[0] if self.inner_path in self.files else self.inner_path
        )
        return path and f"{path}/"

    def _ggufs(self) -> list[str]:
        subfolder = self._subfolder()
        return file_names.gguf_names(name for name in self.files if name.startswith(subfolder))

    def _settings(self) -> list[str]:
        return [name for name in self.files if _SETTINGS.fullmatch(name) or name == _INDEX]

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


def _is_file_name(type: str | None) -> bool:
    return type is not None and type.lower().endswith(".gguf")
