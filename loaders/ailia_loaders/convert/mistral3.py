"""`mistral3`: the language model of Ministral 3, Devstral Small 2 and Mistral Small 3.1 and 3.2."""

from typing import Any

from ailia_loaders.convert.checkpoint import Checkpoint, Conversion, require_setting
from ailia_loaders.convert.decoder import decoder_metadata, rope_settings
from ailia_loaders.convert.llama import llama_layout
from ailia_loaders.errors import UnsupportedError

__all__ = ["describe"]


def describe(checkpoint: Checkpoint) -> Conversion:
    config = checkpoint.config.get_text_config()
    require_setting(config, "model_type", "ministral3", "mistral")
    rope = dict(config.rope_parameters)
    settings = _take_yarn_details(rope) if rope["rope_type"] == "yarn" else {}
    settings |= rope_settings(rope) | {"attention.sliding_window": config.sliding_window}
    if config.model_type == "ministral3" and (beta := rope.get("llama_4_scaling_beta")):
        if not (original := rope.get("original_max_position_embeddings")):
            raise UnsupportedError(
                "cannot convert llama_4_scaling_beta without original_max_position_embeddings"
            )
        settings["attention.temperature_scale"] = float(beta)
        settings["rope.scaling.original_context_length"] = original
    tensors = llama_layout(checkpoint.decoder_tensors(), config)
    return decoder_metadata(checkpoint, "mistral3", settings), tensors


def _take_yarn_details(rope: dict[str, Any]) -> dict[str, Any]:
    """Removes from `rope` the settings that this architecture has keys for, and gives the keys."""
    settings = {
        "rope.scaling.yarn_beta_fast": float(rope.pop("beta_fast", None) or 32),
        "rope.scaling.yarn_beta_slow": float(rope.pop("beta_slow", None) or 1),
    }
    # transformers divides the gain of one by that of the other, if both are given.
    if rope.get("mscale") == 1:
        del rope["mscale"]
        settings["rope.scaling.yarn_log_multiplier"] = float(rope.get("mscale_all_dim") or 0)
    return settings
