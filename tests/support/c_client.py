"""The conformance suite's client, and our own two libraries for it."""

import functools
import shutil
import tempfile

import pytest

from ailia_py.testing.conformance.client import *  # noqa: F403
from ailia_py.testing.conformance.client import open_library


@functools.cache
def built_library():
    """The path of our shared library, built once, with its header beside it."""
    from ailia_py.compat.capi.library import build_library

    if not shutil.which("cc"):
        pytest.skip("building the C library needs a C compiler")
    built_library.folder = tempfile.TemporaryDirectory(prefix="ailia lib ")
    return build_library(built_library.folder.name)[0]


def load_library(name):
    """ "capi", "built", or the path of a shared library."""
    if name == "capi":
        from ailia_py.compat import capi

        return capi
    return open_library(built_library() if name == "built" else name)
