"""The keys of a SigLIP encoder, which Idefics3 and Gemma 3 share."""

from typing import Any

from ailia_loaders.convert.checkpoint import Checkpoint, read_json, require_setting
from ailia_loaders.errors import BrokenFileError

__all__ = ["colour_metadata", "image_settings", "siglip_metadata"]


def image_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    # transformers 5 nests these settings in the processor's file; older versions kept them apart.
    settings = checkpoint.optional_json("processor_config.json").get("image_processor")
    return settings or read_json(checkpoint.folder / "preprocessor_config.json")


def colour_metadata(checkpoint: Checkpoint) -> dict[str, Any]:
    settings = image_settings(checkpoint)
    try:
        mean = [float(settings["image_mean"][i]) for i in range(3)]
        std = [float(settings["image_std"][i]) for i in range(3)]
    except (LookupError, TypeError, ValueError) as error:
        raise BrokenFileError(
            f"the image processor settings in {checkpoint.folder} need an image_mean and an "
            "image_std of three numbers each"
        ) from error
    return {"clip.vision.image_mean": mean, "clip.vision.image_std": std}


def siglip_metadata(checkpoint: Checkpoint, type: str, scale_factor: int) -> dict[str, Any]:
    """`scale_factor` is the number of patches along one side of a token."""
    vision = checkpoint.config.vision_config
    require_setting(vision, "hidden_act", "gelu_pytorch_tanh")
    require_setting(vision, "num_channels", 3)
    return {
        "clip.has_vision_encoder": True,
        "clip.projector_type": type,
        "clip.use_gelu": True,
        "clip.vision.projection_dim": checkpoint.config.text_config.hidden_size,
        "clip.vision.projector.scale_factor": scale_factor,
        "clip.vision.image_size": vision.image_size,
        "clip.vision.patch_size": vision.patch_size,
        "clip.vision.embedding_length": vision.hidden_size,
        "clip.vision.feed_forward_length": vision.intermediate_size,
        "clip.vision.block_count": vision.num_hidden_layers,
        "clip.vision.attention.head_count": vision.num_attention_heads,
        "clip.vision.attention.layer_norm_epsilon": float(vision.layer_norm_eps),
        **colour_metadata(checkpoint),
    }
