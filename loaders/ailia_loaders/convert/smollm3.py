"""`smollm3`, whose tensors are Llama's."""

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.llama import llama_layout
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require_setting(config, "use_sliding_window", False)
    layers = range(config.num_hidden_layers)
    # Despite its name, the list has a 1 where a layer has the rotary.
    if config.no_rope_layers[: len(layers)] != [int((index + 1) % 4 > 0) for index in layers]:
        raise UnsupportedError(
            "cannot convert smollm3 with these no_rope_layers; "
            "in a GGUF it is always each fourth layer that has no rotary"
        )
    tensors = llama_layout(checkpoint.decoder_tensors(), config)
    return decoder_metadata(checkpoint, "smollm3", rope_settings(config.rope_parameters)), tensors
