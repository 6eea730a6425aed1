"""Batch jobs in OpenAI's JSONL format, on one machine or on a Ray cluster."""

from .answering import answer
from .cluster import answer_on_ray
from .output import Batch

__all__ = ["Batch", "answer", "answer_on_ray"]
