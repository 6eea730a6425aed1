from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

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
