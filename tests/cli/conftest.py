import io
from typing import NamedTuple

import pytest

from ailia_loaders.gguf.file import GGUFFile
from ailia_loaders.tokenizer import Tokenizer
from ailia_py.cli import execute
from ailia_py.engine import Engine
from support.rewrite import rewrite
from support.scripted import script
from support.tiny import tiny_llama


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def complaint(self):
        """The one line of a command that failed."""
        assert self.status != 0 and self.out == ""
        [line] = self.err.splitlines()
        assert line.startswith("ailia-py: ")
        return line


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs a command in this process, with `stdin` piped or `typed` lines from a terminal."""

    def run(*arguments, stdin=b"", typed=None):
        data = stdin if typed is None else "".join(f"{line}\n" for line in typed).encode()
        stream = io.TextIOWrapper(io.BytesIO(data), "utf-8")
        stream.isatty = lambda: typed is not None
        monkeypatch.setattr("sys.stdin", stream)
        capsys.readouterr()
        return Outcome(execute([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def asked(monkeypatch):
    """Each history that reached the engine, as (role, text or kind of media, ...) tuples."""
    histories, prompt = [], Engine.prompt

    def spy(self, messages, **options):
        histories.append([(m.role, *(getattr(p, "kind", p) for p in m.parts)) for m in messages])
        return prompt(self, messages, **options)

    monkeypatch.setattr(Engine, "prompt", spy)
    return histories


@pytest.fixture
def saying(monkeypatch):
    """The start of a command line whose model gives these replies."""

    def start(*replies, tiny=None):
        path = (tiny or tiny_llama()).gguf()
        script(monkeypatch, Tokenizer(GGUFFile(path).metadata), *replies)
        return "run", "-m", path

    return start


@pytest.fixture
def base_model(tmp_path):
    return rewrite(tiny_llama().gguf(), tmp_path / "base.gguf", {"tokenizer.chat_template": None})
