"""The `qwen2` architecture: Qwen 2 and 2.5, QwQ, and DeepSeek's distillations of them."""

from .llama import Llama

__all__ = ["Qwen2"]


class Qwen2(Llama):
    """Queries, keys and values have biases, which any layer loads where the file has them."""

    interleaved = False
