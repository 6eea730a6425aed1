"""Encoders that turn images and audio into a decoder's embeddings."""

from .projector import Projector, load_projector

__all__ = ["Projector", "load_projector"]
