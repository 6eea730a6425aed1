"""What PEFT needs to find in a decoder, and the mistakes that it would let pass."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ailia_py.errors import InvalidInputError
from ailia_py.models import Decoder
from ailia_py.models.standard_layers import standardize

from .configuration import AiliaConfig

__all__ = ["check_peft_configs", "offer_layers"]

_OUR_NAMES = {"embed_tokens": "token_embd", "lm_head": "output"}

with suppress(ImportError):  # PEFT is an extra
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as _DEFAULT_TARGETS

    _DEFAULT_TARGETS[AiliaConfig.model_type] = ["attn_q", "attn_v", "attn_qkv"]


def offer_layers(decoder: Decoder) -> None:
    """Standardize the layers that an adapter file has a place for, so "all-linear" finds those."""
    blocks = decoder.blk.named_modules()
    usual = [each for name, each in blocks if ".experts." not in name and ".altup_" not in name]
    for layer in [*decoder.token_embd.modules(), *usual, *decoder.output.modules()]:
        standardize(layer)


def check_peft_configs(configs: Mapping[str, Any]) -> None:
    """PEFT passes over a name that matches nothing, and that layer would never be trained."""
    for config in configs.values():
        for setting in ("target_modules", "modules_to_save"):
            names = getattr(config, setting, None)
            for name in () if isinstance(names, str) else names or ():
                if name in _OUR_NAMES:
                    raise InvalidInputError(
                        f"this model's layers have the GGUF's names: in {setting}, "
                        f"write {_OUR_NAMES[name]!r} for {name!r}"
                    )
