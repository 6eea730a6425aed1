"""Decoders as plain modules, one file to an architecture."""

import os
from collections.abc import Mapping

import torch

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.hub.sources import resolve_model
from ailia_py.errors import BrokenFileError, UnsupportedError

from .config import Config, Hyperparameters
from .decoder import Decoder
from .dry_run import DryRun
from .footprint import Footprint
from .gemma2 import Gemma2
from .gemma3 import Gemma3
from .gemma3n import Gemma3n
from .gemma4 import Gemma4
from .gpt_oss import GptOss
from .granite import Granite
from .lfm2 import Lfm2
from .llama import Llama
from .mistral3 import Mistral3
from .offload import GpuLayers, build_offloaded, parse_gpu_layers
from .phi3 import Phi3
from .qwen2 import Qwen2
from .qwen3 import Qwen3
from .qwen3moe import Qwen3Moe
from .qwen3vl import Qwen3VL, Qwen3VLMoe
from .qwen35 import Qwen35
from .qwen35moe import Qwen35Moe
from .smollm3 import SmolLm3
from .step import ForwardContext, Step
from .tile_cache import TileCache
from .weights import WeightMode, Weights

__all__ = [
    "ARCHITECTURES",
    "Config",
    "Decoder",
    "ForwardContext",
    "Step",
    "check_loadable",
    "load_model",
    "read_config",
    "read_model",
]

ARCHITECTURES: dict[str, type[Decoder]] = {
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3n": Gemma3n,
    "gemma4": Gemma4,
    "gpt-oss": GptOss,
    "granite": Granite,
    "lfm2": Lfm2,
    "llama": Llama,
    "mistral3": Mistral3,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3moe": Qwen3Moe,
    "qwen35": Qwen35,
    "qwen35moe": Qwen35Moe,
    "qwen3vl": Qwen3VL,
    "qwen3vlmoe": Qwen3VLMoe,
    "smollm3": SmolLm3,
}

_COMPANIONS = {"clip": "a projector (mmproj)", "gemma4-assistant": "an MTP assistant"}


def _architecture(file: GGUFFile) -> type[Decoder]:
    name = str(file.require("general.architecture"))
    if name in _COMPANIONS:
        raise BrokenFileError(f"{file.path.name} is {_COMPANIONS[name]}, not a language model")
    if file.metadata.get("general.type") == "adapter":
        raise BrokenFileError(f"{file.path.name} is an adapter, not a language model")
    if name not in ARCHITECTURES:
        raise UnsupportedError(
            f"{file.path.name} has the architecture {name!r:.60}; "
            f"the supported ones are {', '.join(ARCHITECTURES)}"
        )
    return ARCHITECTURES[name]


def read_config(file: GGUFFile) -> Config:
    """The sizes of the model in `file`, and through them its `layer_states()`. Loads no weight."""
    return _architecture(file).read_config(Hyperparameters(file))


def check_loadable(file: GGUFFile) -> None:
    """Raise what loading `file` would, as far as its header tells. Reads no weight."""
    _architecture(file)(Hyperparameters(file), DryRun.of(file))


def read_model(
    file: GGUFFile,
    device: str | torch.device | None = None,
    weights: WeightMode = "packed",
    *,
    gpu_layers: GpuLayers | None = None,
    cpu_moe: int = 0,
    n_ctx: int = 0,
    exact: bool = False,
) -> Decoder:
    """Load the model in an open `file`. The other arguments are as for `load_model`."""
    architecture = _architecture(file)

    def build(home: torch.device, device_map: Mapping[str, torch.device]) -> Decoder:
        tiles = TileCache(file.path) if home.type == "cpu" and weights == "packed" else None
        view = Weights(file, weights, home, device_map=device_map, exact=exact, tile_cache=tiles)
        model = architecture(Hyperparameters(file), view).eval()
        if tiles:
            tiles.save()
        return model

    sizes = Footprint.of(file, read_config(file), weights, exact)
    with torch.inference_mode(False):  # inference tensors could neither be trained nor watched
        return build_offloaded(build, file.path.name, sizes, device, gpu_layers, cpu_moe, n_ctx)


def load_model(
    source: str | os.PathLike[str],
    device: str | torch.device | None = None,
    weights: WeightMode = "packed",
    *,
    gpu_layers: GpuLayers | None = None,
    cpu_moe: int = 0,
    n_ctx: int = 0,
    exact: bool = False,
) -> Decoder:
    """Load a language model as an `nn.Module`.

    `source` is a GGUF path, `owner/repo:TYPE` on the hub, or a safetensors repository or folder.
    `device` is "cpu", "cuda:N" or a list, "cuda:0,cuda:1". With none, any GPUs are used.
    `weights` that are "packed" stay quantized; "float32" and "bfloat16" become `nn.Linear`s.
    `gpu_layers` of the first blocks go to the GPUs, and the rest to the CPU: a count, "all", or
    "auto" for as many as fit. The default is "all" with a `device`, and "auto" without.
    `cpu_moe` of the first blocks, or with True all, keep their experts on the CPU.
    `n_ctx` is the context that a split leaves room for; 0 is 4,096 tokens.
    `exact` is for research: weights stay packed, but no activation is rounded and PyTorch sees
    every operation, so hooks add no noise, and `torch.func` and `torch.compile` work. It is slower.
    """
    if gpu_layers is not None:
        parse_gpu_layers(gpu_layers)  # before a download
    file = GGUFFile(resolve_model(source, check_loadable))
    return read_model(
        file, device, weights, gpu_layers=gpu_layers, cpu_moe=cpu_moe, n_ctx=n_ctx, exact=exact
    )
