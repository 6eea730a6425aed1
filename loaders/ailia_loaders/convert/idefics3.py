"""`idefics3`: the SigLIP encoder and pixel-shuffle connector of Idefics3 and SmolVLM."""

from typing import Any

import gguf

from ailia_loaders.convert.checkpoint import (
    Checkpoint,
    Conversion,
    read_json,
    rename,
    require_setting,
)
from ailia_loaders.errors import BrokenFileError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config, vision = checkpoint.config, checkpoint.config.vision_config
    require_setting(vision, "hidden_act", "gelu_pytorch_tanh")
    require_setting(vision, "num_channels", 3)
    tensors = checkpoint.encoder_tensors("vision_model", "connector")
    metadata = {
        "clip.has_vision_encoder": True,
        "clip.projector_type": "idefics3",
        "clip.use_gelu": True,
        "clip.vision.projection_dim": config.text_config.hidden_size,
        "clip.vision.projector.scale_factor": config.scale_factor,
        "clip.vision.image_size": vision.image_size,
        "clip.vision.patch_size": vision.patch_size,
        "clip.vision.embedding_length": vision.hidden_size,
        "clip.vision.feed_forward_length": vision.intermediate_size,
        "clip.vision.block_count": vision.num_hidden_layers,
        "clip.vision.attention.head_count": vision.num_attention_heads,
        "clip.vision.attention.layer_norm_epsilon": float(vision.layer_norm_eps),
        **_preprocessing(checkpoint),
    }
    return metadata, rename(tensors, gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers)


def _preprocessing(checkpoint: Checkpoint) -> dict[str, Any]:
    # transformers 5 nests these settings in the processor's file; older versions kept them apart.
    settings = checkpoint.optional_json("processor_config.json").get("image_processor")
    settings = settings or read_json(checkpoint.folder / "preprocessor_config.json")
    try:
        return {
            "clip.vision.image_mean": [float(settings["image_mean"][i]) for i in range(3)],
            "clip.vision.image_std": [float(settings["image_std"][i]) for i in range(3)],
            "clip.vision.preproc_image_size": int(settings["size"]["longest_edge"]),
        }
    except (LookupError, TypeError, ValueError) as error:
        raise BrokenFileError(
            f"the image processor settings in {checkpoint.folder} need an image_mean and an "
            "image_std of three numbers each, and a size with a longest_edge"
        ) from error
