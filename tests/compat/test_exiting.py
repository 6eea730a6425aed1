"""A host that exits while another of its threads is inside the library."""

import random
import subprocess
from pathlib import Path

import pytest

from support.programs import compiled
from support.talker import talker

WAYS = "return", "thread", "signal", "join"
CLEAN = 42, "the host's destructor ran", ""


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    source = Path(__file__).with_name("programs") / "exits.cpp"
    program = compiled(source, tmp_path_factory.mktemp("exits"))

    def run(model, how, microseconds):
        command = [*program, model, how, str(microseconds)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=600)
        return result.returncode, result.stdout, result.stderr

    return run


@pytest.mark.slow
def test_the_host_keeps_its_status_and_its_destructors(ending):
    assert ending(talker().model, "return", 0) == CLEAN


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(100))
def test_at_any_moment_of_a_reply(ending, smollm, seed):
    assert ending(smollm, WAYS[seed % 4], random.Random(seed).randrange(300_000)) == CLEAN


@pytest.mark.slow
@pytest.mark.parametrize("milliseconds", [0, 100, 300, 600, 1000, 1500, 2500, 4000])
def test_while_pytorch_loads(ending, smollm, milliseconds):
    assert ending(smollm, "opening", 1000 * milliseconds) == CLEAN
