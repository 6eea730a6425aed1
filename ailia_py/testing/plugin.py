"""The pytest plugin. Every run loads it, so it imports and changes nothing until it is asked."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack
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
    group.addoption(
        "--ailia-scripted",
        action="store_true",
        help="as --ailia, and open no model file, even at import or in a fixture that tests share",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any `conftest.py` imports the app."""
    _obey_flags(early_config, early_config.known_args_namespace)


def pytest_configure(config: pytest.Config) -> None:
    """For a plugin that a `conftest.py` has loaded, too late for the hook above."""
    _obey_flags(config, config.option)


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


def _obey_flags(config: pytest.Config, flags: Namespace) -> None:
    if flags.ailia or flags.ailia_strict or flags.ailia_scripted:
        _serve_ailia_llm(flags.ailia_strict)
    if flags.ailia_scripted:
        from ailia_py.compat.scripting.harness import Harness, using
        from ailia_py.compat.scripting.script import Script

        config.add_cleanup((stack := ExitStack()).close)
        stack.enter_context(using(Harness(Script("the script outside ailia_script"))))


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
