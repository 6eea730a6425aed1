"""What the names of a folder's GGUF files say about them, by the conventions of llama.cpp."""

import re
from collections.abc import Callable, Iterable
from pathlib import PurePosixPath

from ailia_loaders.gguf.header import SPLIT_SUFFIX

__all__ = [
    "assistants",
    "best_projector",
    "gguf_names",
    "is_projector",
    "models",
    "named",
    "of_type",
    "parts_of",
    "title",
    "type_of",
]

_PROJECTOR_TYPES = ("BF16", "F16", "F32")
_DRAFTER = re.compile(r"(?i)(^|/)(mtp|dflash|eagle3|dspark)[-/]")
# Later in a name these may belong to the model's own title, so they count only against a rival.
_DRAFTER_WORD = re.compile(r"(?i)(?<![a-z0-9])(mtp|dflash|eagle3|dspark|assistant|draft)(?![a-z])")
_QUANTIZED = re.compile(r"(?i)(?<![a-z0-9])([it]?q[1-8]_|mxfp4|nvfp4)")
_TYPE_ONWARDS = re.compile(r"(?i)(?<![a-z0-9])((ud-)?[it]?q[1-8]_|b?fp?(16|32)|(mx|nv)fp4).*")
_FLOAT = re.compile(r"(?i)b?fp?(16|32)")
_VARIANTS = ("UD", "imatrix")  # other mixes, under the plain one's type


def gguf_names(files: Iterable[str]) -> list[str]:
    """One name for each GGUF, in order: of a split one, its first part."""
    return sorted(
        {
            parts_of(name)[0]
            for name in files
            if name.lower().endswith(".gguf")
            and not PurePosixPath(name).name.startswith(".")  # macOS leaves "._" twins
        }
    )


def parts_of(name: str) -> list[str]:
    """Every part of the GGUF that the file `name` belongs to."""
    if not (suffix := SPLIT_SUFFIX.search(name)) or not int(suffix[2]):
        return [name]
    before, after = name[: suffix.start(1)], name[suffix.end(1) :]
    return [f"{before}{number:05}{after}" for number in range(1, int(suffix[2]) + 1)]


def named(names: list[str], wanted: str) -> list[str]:
    """The GGUF with the file `wanted`; failing that, those with it in another case or folder."""
    if (wanted := parts_of(wanted)[0]) in names:
        return [wanted]
    return [name for name in names if f"/{name}".lower().endswith(f"/{wanted}".lower())]


def title(name: str) -> str:
    """What comes before the type, and so is the same for all files of one model."""
    return _TYPE_ONWARDS.sub("", PurePosixPath(name).stem).lower().rstrip("-_.")


def type_of(name: str) -> str:
    """The type and whatever follows it, such as `UD-Q4_K_XL`. Empty if the name has none."""
    found = _TYPE_ONWARDS.search(PurePosixPath(SPLIT_SUFFIX.sub(".gguf", name)).stem)
    return found[0].upper() if found else ""


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def models(names: list[str]) -> list[str]:
    """Those that are no projector, drafter or importance matrix."""
    found = [name for name in _networks(names) if not _DRAFTER.search(name)]
    return _lowest(found, lambda name: len(_DRAFTER_WORD.findall(name)))


def assistants(names: list[str]) -> list[str]:
    """The MTP assistants beside a model. In a repository of their own they may have any name."""
    networks, plain = _networks(names), models(names)
    found = [name for name in networks if name not in plain] or networks
    return _lowest(found, lambda name: not _mentions(name, "MTP", "assistant"))


def of_type(names: list[str], type: str) -> list[str]:
    """The plainest of those in `type`. A model that is there both whole and split counts once."""
    found = [name for name in names if _mentions(name, type)]
    if _FLOAT.fullmatch(type):
        found = [name for name in found if not _is_quantized_from(name, type)]
    found = _lowest(found, lambda name: _is_quantized_from(name, type))
    found = _lowest(found, lambda name: sum(_mentions(name, word) for word in _VARIANTS))
    whole = {PurePosixPath(name).name for name in found if not SPLIT_SUFFIX.search(name)}
    return [
        name
        for name in found
        if not SPLIT_SUFFIX.search(name)
        or SPLIT_SUFFIX.sub(".gguf", PurePosixPath(name).name) not in whole
    ]


def best_projector(names: list[str], model: str) -> str | None:
    """The projector in the folder of `model`, or in the nearest above; then by name and type."""
    folders, own = PurePosixPath(model).parents, _words(model)
    titles = [_words(name) for name in models(names)]
    # Only words that some of the models lack can tell whose a projector is.
    foreign = {word for words in titles for word in words - own}
    telling = {word for words in titles for word in own - words}

    def rank(name: str) -> tuple[int, int, int, list[bool]]:
        folder = PurePosixPath(name).parent
        distance = folders.index(folder) if folder in folders else len(folders)
        words = _words(name)
        return (
            distance,
            len(words & foreign),
            -len(words & telling),
            [not _mentions(name, type) for type in _PROJECTOR_TYPES],
        )

    return min(filter(is_projector, names), key=rank, default=None)


def _networks(names: list[str]) -> list[str]:
    """`m-imatrix.gguf` is an importance matrix, and `m-imatrix-Q4_K_M.gguf` was made with one."""
    return [
        name
        for name in names
        if not is_projector(name) and ("imatrix" not in name.lower() or _QUANTIZED.search(name))
    ]


def _is_quantized_from(name: str, type: str) -> bool:
    """`m-bf16-Q4_K_M.gguf` has the name of the checkpoint that it was made from, then its type."""
    _, found, rest = PurePosixPath(name).name.lower().rpartition(type.lower())
    return bool(found and _QUANTIZED.search(rest))


def _words(name: str) -> set[str]:
    """Those that may say which model a file belongs to."""
    words = re.findall(r"\d+(?:\.\d+)?[a-z]*|[a-z]+\d*", title(name))
    return set(words) - {"mmproj", "model"}


def _lowest(names: list[str], score: Callable[[str], int]) -> list[str]:
    least = min(map(score, names), default=0)
    return [name for name in names if score(name) == least]


def _mentions(name: str, *words: str) -> bool:
    """Whole words only: F16 is not in BF16, nor Q4_K in Q4_K_M."""
    choices = "|".join(map(re.escape, words))
    return bool(re.search(rf"(?i)(?<![a-z0-9])(?:{choices})(?![a-z0-9_])", name))
