"""Whether a GGUF file would load, and in how much memory, judged from its header alone."""

import math
from dataclasses import dataclass, field

from ailia_loaders.gguf.file import GGUFFile
from ailia_py.errors import AiliaError
from ailia_py.models import ARCHITECTURES, read_config
from ailia_py.models.config import Hyperparameters
from ailia_py.models.dry_run import DryRun
from ailia_py.models.footprint import held_bytes
from ailia_py.models.gemma4_assistant import Gemma4Assistant
from ailia_py.models.state import RecurrentState
from ailia_py.projectors import Projector
from ailia_py.research.adapter_gguf import read_pairs

__all__ = ["Assessment", "assess"]


@dataclass
class Assessment:
    kind: str = "model"
    problem: str | None = None  # why it would not load
    weight_bytes: dict[str, int] = field(default_factory=dict)  # for each --weights
    mapped_bytes: int = 0  # of the tables that are read by row
    cache_bytes_per_token: int = 0  # in 16 bits
    context_length: int = 0
    state_bytes_per_sequence: int = 0  # of the recurrent layers


def assess(file: GGUFFile) -> Assessment:
    found, weights = Assessment(), DryRun.of(file)
    try:
        _dry_run(weights, found)
    except AiliaError as error:
        found.problem = str(error)
    # A model may leave some tensors unread. Any other file is counted whole.
    used = weights.used if found.context_length else set(file.tensors.values())
    held = used - weights.mapped
    found.weight_bytes = {
        mode: sum(held_bytes(tensor, mode) for tensor in held)
        for mode in ("packed", "bfloat16", "float32")
    }
    found.mapped_bytes = sum(tensor.n_bytes for tensor in weights.mapped)
    return found


def _dry_run(weights: DryRun, found: Assessment) -> None:
    file = weights.file
    architecture = str(file.require("general.architecture"))
    if architecture == "clip":
        found.kind = "projector"
        projector = Projector(weights)
        towers = ["images"] * projector.has_vision + ["audio"] * projector.has_audio
        found.kind += f" for {' and '.join(towers)}, for models {projector.width} wide (--mmproj)"
    elif file.metadata.get("general.type") == "adapter":
        found.kind = f"adapter for {architecture} models (--lora)"
        read_pairs(weights)
    elif architecture == "gemma4-assistant":
        found.kind = "MTP assistant"
        width = Hyperparameters(file).count("embedding_length_out")
        found.kind += f" for gemma4 models {width} wide (--mtp)"
        Gemma4Assistant.dry_run(weights)
    else:
        found.kind = f"{architecture} model"
        config = read_config(file)
        found.kind += f", {len(config.layers)} layers, {config.width} wide"
        ARCHITECTURES[architecture](Hyperparameters(file), weights)
        found.cache_bytes_per_token = 2 * config.cached_values_per_token
        found.context_length = config.context_length
        found.state_bytes_per_sequence = 4 * sum(
            math.prod(s.shape)
            for s in config.layer_states().values()
            if isinstance(s, RecurrentState)
        )
