"""Targets that read files: a GGUF's bytes, a model with edited keys and tensors, images, audio."""

import json
import math
import tempfile
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.media import open_audio, open_image
from ailia_py.errors import AiliaError
from ailia_py.models import read_model
from ailia_py.models.weights import Weights
from ailia_py.projectors import Projector
from support import (
    pictures,
    recordings,
    tiny,
    tiny_experts,
    tiny_families,
    tiny_gemma3n,
    tiny_gpt_oss,
    tiny_llama_kin,
    tiny_qwen3vl,
    tiny_qwen35,
)

_SMALL = {"hidden_size": 64, "intermediate_size": 64}
MODELS = {
    "llama": lambda: tiny.tiny_llama(**_SMALL).gguf(),
    "qwen3": lambda: tiny_families.tiny_decoder(model_type="qwen3", **_SMALL).gguf(),
    "lfm2": lambda: tiny_families.tiny_lfm2().gguf(),
    "mistral3": lambda: tiny_llama_kin.tiny_ministral3().gguf(),
    "qwen35": lambda: tiny_qwen35.tiny_qwen35().gguf(),
    "gpt-oss": lambda: tiny_gpt_oss.tiny_gpt_oss().gguf(),
    "gemma3n": lambda: tiny_gemma3n.tiny_gemma3n().gguf(),
    "qwen3moe": lambda: tiny_experts.tiny_mixture(model_type="qwen3_moe").gguf(),
    "gemma3": lambda: tiny_families.tiny_gemma3().gguf(),
    "gemma4": lambda: tiny.tiny_gemma4().gguf("Q4_K_M"),
    "qwen projector": lambda: tiny_qwen3vl.tiny_qwen_vision(architecture="qwen3vl").mmproj(),
    "gemma3 projector": lambda: tiny_families.tiny_gemma3().mmproj(),
    "gemma4 projector": lambda: tiny.tiny_gemma4().mmproj(),
    "idefics3 projector": lambda: tiny.tiny_idefics3().mmproj(),
}


@cache
def _folder():
    return tempfile.TemporaryDirectory(prefix="ailia-fuzz-")


def gguf_seeds():
    writer = gguf.GGUFWriter(path := Path(_folder().name, "seed.gguf"), "llama")
    writer.add_custom_alignment(8)
    for key, value in {"a": 1, "b": 0.5, "c": True, "d": ["x", "é"], "e": [[1], [2, 3]]}.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in {"split.no": 0, "split.count": 1, "split.tensors.count": 2}.items():
        writer.add_uint16(key, value)
    writer.add_tensor("floats", np.ones((2, 2), np.float32))
    writer.add_tensor("blocks", np.ones((1, 34), np.uint8), None, gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return [path.read_bytes()]


def open_gguf(data):
    (path := Path(_folder().name, "input.gguf")).unlink(missing_ok=True)
    path.write_bytes(data)
    try:
        file = GGUFFile(path)
    except AiliaError:
        return False
    assert all(len(info.data) == info.n_bytes for info in file.tensors.values())
    return True


def image_seeds():
    picture = pictures.picture().resize((9, 3))
    seeds = [pictures.encode("PIC", picture, compression=kind) for kind in range(3)]
    return seeds + [pictures.encode(format, picture) for format in ("HDR", "PNG", "JPG")]


def read_image(data):
    with suppress(AiliaError):
        image = open_image(data)
        if image.width * image.height < 1 << 16:  # the size limit has its own test
            assert image.decode().size == (image.width, image.height)
            return True
    return False


def audio_seeds():
    tone = recordings.tone(16_000, 0.005)
    formats = "WAV", "RF64", "AIFF", "CAF", "FLAC", "MP3", "OGG"
    seeds = [recordings.encode(tone, 16_000, format) for format in formats]
    return [*seeds, recordings.mux(tone, 16_000, "adts", "aac")]


def read_audio(data):
    with suppress(AiliaError):
        audio = open_audio(data)
        if audio.seconds < 10:
            assert sum(map(len, audio.pieces(4000))) == audio.samples
            return True
    return False


@cache
def _original(name):
    return GGUFFile(MODELS[name]())


def edit_seeds():
    """A model's name, its short values, and tensors as [shape, type]. Null removes an entry."""
    seeds = []
    for name in MODELS:
        file = _original(name)
        keys = {key: value for key, value in file.metadata.items() if len(repr(value)) < 60}
        tensors = {t.name: [t.shape, t.type] for t in list(file.tensors.values())[::16][:5]}
        seeds.append(json.dumps([name, keys, tensors]).encode())
    return seeds


@cache
def edit_words():
    files = [_original(name) for name in MODELS]
    keys = [key for file in files for key in file.metadata]
    values = [v for file in files for v in file.metadata.values() if len(repr(v)) < 20]
    known = [key for key in vars(gguf.Keys.Rope).values() if "{arch}" in str(key)]
    tensors = [name for file in files for name in list(file.tensors)[::4]]
    return [*keys, *values, *tensors, *(key.format(arch="llama") for key in known)]


def _storable(value):
    if isinstance(value, list):
        return len(set(map(type, value))) < 2 and all(map(_storable, value))
    if isinstance(value, str):
        return value == value.encode(errors="replace").decode()
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**64)


def _retyped(info, name, entry):
    """The tensor that `GGUFFile` would give for this entry of the table, if it took the entry."""
    match entry:
        case [[*shape], int(kind)] if kind in list(gguf.GGMLQuantizationType) and len(shape) < 5:
            block, size = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType(kind)]
            if (
                all(type(n) is int and 0 <= n < 2**63 for n in shape)
                and not [1, *shape][-1] % block
            ):
                count = math.prod(shape) // block * size
                if count <= info.n_bytes:
                    changes = {"name": name, "shape": tuple(shape), "type": kind, "n_bytes": count}
                    return replace(info, data=info.data[:count], **changes)
    return None


def _edited(name, keys, tensors):
    """In memory: writing the file for each input would take most of the time."""
    file = object.__new__(GGUFFile)  # a copy would open the file again
    vars(file).update(vars(original := _original(name)))
    largest = max(original.tensors.values(), key=lambda info: info.n_bytes)
    file.metadata = {k: v for k, v in original.metadata.items() if k not in keys}
    file.metadata |= {key: value for key, value in keys.items() if _storable(value)}
    changed = {n: _retyped(original.tensors.get(n, largest), n, e) for n, e in tensors.items()}
    file.tensors = {n: info for n, info in (original.tensors | changed).items() if info}
    return file


def load(data):
    match json.loads(data or "0"):  # libFuzzer begins with no bytes
        case [str(name), dict(keys), dict(tensors)] if name in MODELS:
            with suppress(AiliaError), torch.no_grad():
                (_encode if "projector" in name else _predict)(_edited(name, keys, tensors))
                return True
    return False


def _predict(file):
    model = read_model(file, "cpu")
    ids = model.tokenizer.encode("Hi, 世界")
    model.tokenizer.decode(ids)
    assert model(torch.tensor([ids[:3] or [0]])).shape[-1] == model.config.vocabulary


def _encode(file):
    few = 4 if file.metadata.get("clip.vision.projector_type") == "gemma4v" else None
    projector = Projector(Weights(file, "packed", torch.device("cpu")), image_tokens=few)
    media = [open_image(pictures.noise(8, 8))] * projector.has_vision
    for item in media + [open_audio((np.zeros(800), 16_000))] * projector.has_audio:
        runs = [entry for entry in projector.layout(item) if not isinstance(entry, str)]
        tokens = sum(run if isinstance(run, int) else len(run) for run in runs)
        rows, width = projector.encode(item).shape
        assert rows == tokens and width % projector.width == 0  # wider with DeepStack
