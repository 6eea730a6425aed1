"""Keeps the negative ids of media from the parts of `generate` that look tokens up."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

__all__ = ["Criteria", "Processors"]


class Processors(LogitsProcessorList):
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return super().__call__(_as_tokens(input_ids), scores, **kwargs)


class Criteria(StoppingCriteriaList):
    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        return super().__call__(_as_tokens(input_ids), scores, **kwargs)


def _as_tokens(ids: Tensor) -> Any:
    """Media reads as the marker before it, so that a penalty falls on no other token."""
    columns = torch.arange(ids.shape[1], device=ids.device).where(ids >= 0, 0)
    return ids.gather(1, columns.cummax(1).values).clamp(min=0)
