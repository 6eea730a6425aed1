"""`qwen2` and `qwen3`, whose tensors need new names and nothing else."""

import gguf

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require_setting(config, "hidden_act", "silu")
    require_setting(config, "use_sliding_window", False)
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    tensors = rename(checkpoint.decoder_tensors(), architecture, config.num_hidden_layers)
    settings = rope_settings(config.rope_parameters)
    return decoder_metadata(checkpoint, config.model_type, settings), tensors
