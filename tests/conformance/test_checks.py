"""Every check of the suite, on `capi` and a newly built library, or on $AILIA_LLM_LIBRARY."""

import os
from pathlib import Path

import pytest

from ailia_py.testing.conformance import CHECKS
from ailia_py.testing.conformance.checks import Kind, Skip
from ailia_py.testing.conformance.fixtures import Fixtures, Model
from support.c_client import load_library
from support.talker import talker

OTHER_LIBRARY = os.environ.get("AILIA_LLM_LIBRARY")
PATHS = [os.environ.get(f"AILIA_LLM_{part}") for part in ("MODEL", "PROJECTOR", "ASSISTANT")]
NEED_A_FILE = "the_library[", "the_jni_"


@pytest.fixture(scope="session")
def model():
    if PATHS[0]:
        return Model.read(*(path and Path(path) for path in PATHS))
    if OTHER_LIBRARY:
        pytest.skip("AILIA_LLM_MODEL is not set")
    return Model.read(talker().model, talker().projector, talker().assistant)


def cases():
    for library in [OTHER_LIBRARY] if OTHER_LIBRARY else ["capi", "built"]:
        for name, check in CHECKS.items():
            marks = [pytest.mark.choice] * (check.kind is Kind.CHOICE)
            marks += [pytest.mark.slow] * ("host_exits" in name)
            if library != "capi" or not name.startswith(NEED_A_FILE):
                yield pytest.param(library, check, id=f"{library}-{name}", marks=marks)


@pytest.mark.parametrize(("library", "check"), list(cases()))
def test_check(library, check, model, tmp_path):
    try:
        Fixtures(load_library(library), model, tmp_path).run(check)
    except Skip as reason:
        assert PATHS[0] or "JNI" in str(reason), "the tiny model can do all that the checks need"
        pytest.skip(str(reason))
