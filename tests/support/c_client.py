"""The conformance suite's client, and our own two libraries for it."""

import functools
import tempfile

import pytest

from ailia_py.testing.conformance.client import *  # noqa: F403
from ailia_py.testing.conformance.client import open_library


@functools.cache
def built_library():
    """The path of our shared library, built once, with its header beside it."""
    from ailia_py.compat.capi.library import build_library
    from ailia_py.compat.capi.toolchain import Toolchain
    from ailia_py.errors import UnsupportedError

    try:
        Toolchain.find()
    except UnsupportedError as error:
        pytest.skip(str(error))
    # Windows cannot remove a library that is loaded.
    built_library.folder = tempfile.TemporaryDirectory("", "ailia lib ", ignore_cleanup_errors=True)
    return build_library(built_library.folder.name)[0]


def load_library(name):
    """ "capi", "built", or the path of a shared library."""
    if name == "capi":
        from ailia_py.compat import capi

        return capi
    return open_library(built_library() if name == "built" else name)
