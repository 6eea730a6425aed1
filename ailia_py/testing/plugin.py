"""The pytest plugin. Every run loads it, so it imports and changes nothing until it is asked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ailia_py.testing.fixture import ScriptFixture

__all__ = ["ailia_script"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ailia-py")
    group.addoption("--ailia", action="store_true", help="serve `import ailia_llm` with ailia-py")
    group.addoption(
        "--ailia-strict",
        action="store_true",
        help="the same, and fail on whatever the vendor's binding fails on",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any `conftest.py` imports the app."""
    options = early_config.known_args_namespace
    if options.ailia or options.ailia_strict:
        _serve_ailia_llm(options.ailia_strict)


def pytest_configure(config: pytest.Config) -> None:
    """For a plugin that a `conftest.py` has loaded, too late for the hook above."""
    if config.option.ailia or config.option.ailia_strict:
        _serve_ailia_llm(config.option.ailia_strict)


@pytest.fixture
def ailia_script() -> Iterator[ScriptFixture]:
    """Queues an ailia model's replies and failures, and holds the calls that the app makes."""
    from ailia_py.compat.scripting.harness import using
    from ailia_py.testing.fixture import ScriptFixture

    _serve_ailia_llm(strict=False)
    script = ScriptFixture()
    with using(script.harness):
        yield script
    # The app may have swallowed the error, and the test then proves nothing.
    if unanswered := [call.detail for call in script.calls if call.cause == "script"]:
        pytest.fail(unanswered[0], pytrace=False)


def _serve_ailia_llm(strict: bool) -> None:
    from ailia_py.compat.drop_in import install_drop_in
    from ailia_py.errors import StateError

    try:
        install_drop_in(strict or None)  # None keeps what `ailia-py exec --strict` has chosen
    except StateError:
        raise pytest.UsageError(
            "the vendor's ailia_llm is already imported, and no script reaches it. "
            "Give pytest --ailia, or run it as `ailia-py exec pytest`"
        ) from None
