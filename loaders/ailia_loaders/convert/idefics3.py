"""`idefics3`: the SigLIP encoder and pixel-shuffle connector of Idefics3 and SmolVLM."""

import gguf

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename
from ailia_loaders.convert.siglip import image_settings, siglip_metadata
from ailia_loaders.errors import BrokenFileError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    metadata = siglip_metadata(checkpoint, "idefics3", config.scale_factor)
    settings = image_settings(checkpoint)
    try:
        metadata["clip.vision.preproc_image_size"] = int(settings["size"]["longest_edge"])
    except (LookupError, TypeError, ValueError) as error:
        raise BrokenFileError(
            f"the image processor settings in {checkpoint.folder} need a size with a longest_edge"
        ) from error
    tensors = checkpoint.encoder_tensors("vision_model", "connector")
    return metadata, rename(tensors, gguf.MODEL_ARCH.MMPROJ, config.vision_config.num_hidden_layers)
