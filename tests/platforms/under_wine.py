"""The `sitecustomize` of `.ci/platforms`'s Windows Python: it hides what Wine 8 lacks."""

import _winapi
import os
import sys


def _refuse_symlink(*_, **__):
    """As Windows does outside Developer Mode. Wine would report success, and make nothing."""
    raise OSError(0, "A required privilege is not held by the client", None, 1314)


sys.modules["_wmi"] = None
vars(_winapi).pop("CopyFile2", None)
os.symlink = _refuse_symlink
