"""Triton's interpreter must be chosen before Triton is imported, so it gets a process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("tier", ["--quick", pytest.param("--slow", marks=pytest.mark.slow)])
def test_triton_kernels_match_the_reference_under_the_interpreter(tier):
    pytest.importorskip("triton")
    cases = Path(__file__).with_name("test_triton_kernels.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", cases]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([*command, tier], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert "skipped" not in done.stdout
