"""Where compiled kernels and converted models are kept between runs."""

import os
from pathlib import Path

__all__ = ["cache_folder"]


def cache_folder() -> Path:
    """$AILIA_PY_CACHE, or `ailia-py` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("AILIA_PY_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "ailia-py"
