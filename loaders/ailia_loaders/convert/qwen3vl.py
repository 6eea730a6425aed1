"""`qwen3vl`, and the projector `qwen3vl_merger`, which Qwen 3.5 has too."""

import math
from functools import partial
from typing import Any

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.siglip import colour_metadata, image_settings
from ailia_loaders.convert.writer import TensorSource
from ailia_loaders.errors import BrokenFileError, UnsupportedError

__all__ = ["describe", "describe_projector", "multimodal_settings"]

_MERGER = {"norm": "v.post_ln", "linear_fc1": "mm.0", "linear_fc2": "mm.2"}
_NORM_EPSILON = 1e-6  # built into transformers' encoder


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "hidden_act", "silu")
    require_setting(config, "attention_bias", False)  # llama.cpp would not load the file
    found = checkpoint.decoder_tensors()
    tensors = rename(found, gguf.MODEL_ARCH.QWEN3VL, config.num_hidden_layers)
    settings = rope_settings(config.rope_parameters) | multimodal_settings(checkpoint.config)
    return decoder_metadata(checkpoint, "qwen3vl", settings), tensors


def multimodal_settings(config: Any) -> dict[str, Any]:
    """The keys that Qwen3-VL's decoder has beyond Qwen 3's."""
    sections = config.text_config.rope_parameters.get("mrope_section", (24, 20, 20))
    return {
        "rope.dimension_sections": [*sections, 0],
        "n_deepstack_layers": len(_deepstack_blocks(config.vision_config)),
    }


def describe_projector(checkpoint: Checkpoint) -> Conversion:
    vision, width = checkpoint.config.vision_config, checkpoint.config.text_config.hidden_size
    require_setting(vision, "hidden_act", "gelu_pytorch_tanh")
    require_setting(vision, "in_channels", 3)
    require_setting(vision, "spatial_merge_size", 2)
    require_setting(vision, "temporal_patch_size", 2)
    require_setting(vision, "out_hidden_size", width)
    require_setting(vision, "rope_parameters", {"rope_type": "axial", "rope_theta": 10000})
    deepstack = _deepstack_blocks(vision)
    metadata = colour_metadata(checkpoint) | {
        "clip.has_vision_encoder": True,
        "clip.projector_type": "qwen3vl_merger",
        "clip.use_gelu": True,
        "clip.vision.projection_dim": width,
        "clip.vision.spatial_merge_size": 2,
        "clip.vision.image_size": math.isqrt(vision.num_position_embeddings) * vision.patch_size,
        "clip.vision.patch_size": vision.patch_size,
        "clip.vision.embedding_length": vision.hidden_size,
        "clip.vision.feed_forward_length": vision.intermediate_size,
        "clip.vision.block_count": vision.depth,
        "clip.vision.attention.head_count": vision.num_heads,
        "clip.vision.attention.layer_norm_epsilon": _NORM_EPSILON,
        "clip.vision.is_deepstack_layers": [index in deepstack for index in range(vision.depth)],
    }
    return metadata | _pixel_range(checkpoint), _encoder_tensors(checkpoint, deepstack)


def _deepstack_blocks(vision: Any) -> list[int]:
    if not vision.model_type.startswith("qwen3_vl"):  # Qwen 3.5 ignores the setting
        return []
    blocks = list(vision.deepstack_visual_indexes)
    if len(set(blocks) & set(range(vision.depth))) != len(blocks):
        raise UnsupportedError(
            f"cannot convert deepstack_visual_indexes = {blocks}; "
            f"each must be another of the {vision.depth} blocks"
        )
    return blocks


def _pixel_range(checkpoint: Checkpoint) -> dict[str, int]:
    """Whichever ends the processor states. Its `size` is in pixels too, despite the names."""
    settings, found = image_settings(checkpoint), {}
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if (pixels := settings.get(key) or size.get(edge) or size.get(key)) is None:
            continue
        if type(pixels) is not int or pixels < 1:
            raise BrokenFileError(
                f"the image processor settings in {checkpoint.folder} give {pixels!r:.40} "
                f"as {key}, not a number of pixels"
            )
        found[f"clip.vision.image_{key}"] = min(pixels, 1 << 30)
    return found


def _encoder_tensors(checkpoint: Checkpoint, deepstack: list[int]) -> dict[str, TensorSource]:
    tensors, others = {}, {}
    for name, tensor in checkpoint.encoder_tensors("visual").items():
        match name.split(".")[2:]:
            case ["merger", layer, kind]:
                tensors[f"{_MERGER[layer]}.{kind}"] = tensor
            case ["deepstack_merger_list", index, layer, kind]:
                block, layer = deepstack[int(index)], layer.removeprefix("linear_")
                tensors[f"v.deepstack.{block}.{layer}.{kind}"] = tensor
            case ["patch_embed", "proj", "weight"]:  # one tensor for each of its two frames
                for frame, suffix in enumerate(("", ".1")):
                    half = tensor.map(partial(torch.select, dim=2, index=frame))
                    tensors[f"v.patch_embd.weight{suffix}"] = half
            case _:
                others[name.removeprefix("model.")] = tensor
    depth = checkpoint.config.vision_config.depth
    return rename(others, gguf.MODEL_ARCH.MMPROJ, depth) | tensors
