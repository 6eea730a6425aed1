"""`gemma3`: Gemma 3's SigLIP encoder, and the norm and projection after its pooling."""

import math

import gguf

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.siglip import siglip_metadata
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config, vision = checkpoint.config, checkpoint.config.vision_config
    require_setting(vision, "model_type", "siglip_vision_model")
    patches, tokens = vision.image_size // vision.patch_size, config.mm_tokens_per_image
    side = math.isqrt(max(tokens, 1))
    if side**2 != tokens or patches % side:
        raise UnsupportedError(f"cannot pool {patches} x {patches} patches into {tokens} tokens")

    # The gguf package knows the encoder under an older path. Its pooling head is never used.
    found = checkpoint.encoder_tensors("vision_tower", "multi_modal_projector")
    tensors = {
        name.removeprefix("model.")
        .replace("vision_tower.", "vision_tower.vision_model.")
        .replace("projection_weight", "projection.weight"): tensor
        for name, tensor in found.items()
        if ".head." not in name
    }
    tensors = rename(tensors, gguf.MODEL_ARCH.MMPROJ, vision.num_hidden_layers)
    norm = "mm.soft_emb_norm.weight"
    tensors[norm] = tensors[norm].map(lambda weight: weight + 1)
    return siglip_metadata(checkpoint, "gemma3", patches // side), tensors
