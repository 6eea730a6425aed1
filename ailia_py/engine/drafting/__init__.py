"""Speculative decoding: drafted tokens, for the model to verify in one step."""

from .costs import may_guess
from .draft_model import DraftModel
from .guesser import Guesser
from .proposer import Decoding, Proposer, Turn

__all__ = ["Decoding", "DraftModel", "Guesser", "Proposer", "Turn", "may_guess"]
