"""Better small files, from what a model's matrices are multiplied by on a calibration text."""

from .importance import compute_imatrix
from .quantizing import calibrate

__all__ = ["calibrate", "compute_imatrix"]
