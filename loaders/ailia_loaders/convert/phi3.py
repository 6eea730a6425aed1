"""`phi3`: Phi-3, Phi-3.5 and Phi-4. Their projections stay fused."""

import gguf
import torch

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, rename, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, head_size, rope_settings
from ailia_loaders.convert.writer import TensorSource

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config
    require_setting(config, "hidden_act", "silu")
    tensors = rename(checkpoint.decoder_tensors(), gguf.MODEL_ARCH.PHI3, config.num_hidden_layers)
    rope = config.rope_parameters
    settings = rope_settings(rope, "longrope") | {
        "attention.sliding_window": config.sliding_window or 0,
        "rope.dimension_count": int(head_size(config) * rope.get("partial_rotary_factor", 1)),
    }
    if rope["rope_type"] == "longrope":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        _, gain = ROPE_INIT_FUNCTIONS["longrope"](config)
        settings["rope.scaling.attn_factor"] = float(gain)
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        for kind in ("long", "short"):
            divisors = torch.tensor(rope[f"{kind}_factor"], dtype=torch.float32)
            tensors[f"rope_factors_{kind}.weight"] = TensorSource.of(divisors)
    return decoder_metadata(checkpoint, "phi3", settings), tensors
