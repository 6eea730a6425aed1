"""Text to token ids and back, from the vocabulary inside a GGUF file."""

from ailia_loaders.tokenizer.tokenizer import Tokenizer

__all__ = ["Tokenizer"]
