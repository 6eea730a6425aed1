"""A text to calibrate on, and a tiny model of each architecture and layout."""

import random
from functools import partial

from support import tiny_families as families
from support import tiny_llama_kin as kin
from support.tiny import tiny_gemma4, tiny_llama
from support.tiny_experts import MODEL_TYPES, tiny_mixture
from support.tiny_gemma3n import tiny_gemma3n
from support.tiny_gpt_oss import tiny_gpt_oss
from support.tiny_qwen3vl import tiny_qwen_vision
from support.tiny_qwen35 import tiny_qwen35

_SENTENCE = "The capital of Japan is Tokyo, and 2024 was a year with weather in it."

MODELS = {
    "llama": tiny_llama,
    "gemma2": families.tiny_gemma2,
    "gemma3": families.tiny_gemma3,
    "gemma3n": tiny_gemma3n,
    "gemma4": tiny_gemma4,
    "gemma4 with experts": partial(families.tiny_large_gemma4, size="26B"),
    "gpt-oss": tiny_gpt_oss,
    "granite": kin.tiny_granite,
    "lfm2": families.tiny_lfm2,
    "mistral3": kin.tiny_ministral3,
    "smollm3": kin.tiny_smollm3,
    "qwen35": tiny_qwen35,
    **{
        name: partial(families.tiny_decoder, model_type=name) for name in ("phi3", "qwen2", "qwen3")
    },
    **{name: partial(tiny_mixture, model_type=name) for name in MODEL_TYPES},
    **{name: partial(tiny_qwen_vision, architecture=name) for name in ("qwen3vl", "qwen3vlmoe")},
}


def text(words, seed=0):
    return " ".join(random.Random(seed).choices(_SENTENCE.split(), k=words))
