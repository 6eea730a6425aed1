"""The cache, prefill and decode, sampling, speculation and batching."""

from .cache import KVCache
from .engine import Engine
from .generation import Generation, Logprobs
from .sampling import Sampler, Sampling

__all__ = ["Engine", "Generation", "KVCache", "Logprobs", "Sampler", "Sampling"]
