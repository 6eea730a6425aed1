"""The released path of `matmul.py`."""

from .matmul import capped_project, gate_values, gated_project, project

__all__ = ["capped_project", "gate_values", "gated_project", "project"]
