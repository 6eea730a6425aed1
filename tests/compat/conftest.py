import json

import pytest

from ailia_py.compat.scripting import harness


@pytest.fixture
def variables():
    """A `monkeypatch` for the harness's variables, which leaves none of them in force."""
    with pytest.MonkeyPatch.context() as patch:
        yield patch
    harness.read_variables()


@pytest.fixture
def script_file(tmp_path, variables):
    """Saves the lines as the script in force, and returns its path."""
    variables.setenv(harness.SCRIPT, str(path := tmp_path / "my script.jsonl"))

    def save(*lines):
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        return path

    return save
