import json
import shutil

import pytest


@pytest.fixture
def copy_of(tmp_path):
    """Copies a tiny checkpoint, with `settings` merged into its config.json."""

    def copy(tiny, **settings):
        folder = shutil.copytree(tiny.folder, tmp_path / "モデル [v1]")
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
        return folder

    return copy
