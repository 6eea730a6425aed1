from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ailia_loaders.errors import FileAccessError
from ailia_loaders.hub.sources import resolve_model, resolve_projector

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Reference material that is kept beside the checkout, not in it."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "gemma4").is_dir():
        pytest.skip("the Gemma 4 reference material (../shared) is absent")
    return folder


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the checks on large models")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: takes minutes, on a large model; needs --slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("takes minutes on a large model; run with --slow")


def _from_hub(resolve, repository):
    try:
        return resolve(repository)
    except FileAccessError as error:
        pytest.skip(f"{repository} cannot be downloaded: {error}")


@pytest.fixture(scope="session")
def smollm():
    return _from_hub(resolve_model, "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def smollm_large():
    return _from_hub(resolve_model, "HuggingFaceTB/SmolLM2-1.7B-Instruct")


@pytest.fixture(scope="session")
def smolvlm():
    """The model's path and the projector's."""
    repository = "HuggingFaceTB/SmolVLM-256M-Instruct"
    return _from_hub(resolve_model, repository), _from_hub(resolve_projector, repository)
