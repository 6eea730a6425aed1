"""Speculative decoding: drafted tokens, for the model to verify in one step."""

from .proposer import Decoding, Proposer, Turn

__all__ = ["Decoding", "Proposer", "Turn"]
