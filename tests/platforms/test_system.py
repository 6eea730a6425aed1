"""Small things that systems do differently."""

import json
import os
from datetime import datetime

import pytest
import torch

from ailia_loaders.errors import FileAccessError
from ailia_loaders.hub.sources import resolve_model
from ailia_py.chat.templates.template import _strftime_now
from ailia_py.compat.scripting.trace import TraceFile
from ailia_py.compat.status import Status, status_of
from support.threads import together


def test_a_templates_date_may_drop_its_padding():
    assert _strftime_now("%-m %%-d") == f"{datetime.now().month} %-d"


def test_pytorchs_words_for_a_lack_of_memory_are_known():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    assert status_of(refusal.value) == Status.MEMORY_INSUFFICIENT


def test_writers_of_one_trace_lose_no_line(tmp_path):
    trace = TraceFile(path := tmp_path / "trace.jsonl")
    starts = together(4, lambda number: [trace._append(b"[%d]\n" % number) for _ in range(25)])
    _, *lines = map(json.loads, path.read_bytes().splitlines())
    assert sorted(lines) == [[number] for number in range(4) for _ in range(25)]
    assert len({start for each in starts for start in each}) == 100


@pytest.mark.skipif(os.name != "nt", reason="only Windows has drives")
def test_a_drives_letter_is_no_folder_with_a_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / tmp_path.drive[0]).mkdir()
    with pytest.raises(FileAccessError, match="no such file or folder"):
        resolve_model(str(tmp_path / "absent.gguf"))
