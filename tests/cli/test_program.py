import io
import os
import pickle
import subprocess
import sys

import pytest
import torch

from ailia_py.cli import COMMANDS
from ailia_py.cli.options import ModelOptions
from ailia_py.cli.terminal import prepare_streams
from ailia_py.engine import Engine, Sampling
from ailia_py.errors import InvalidInputError
from support.tiny import tiny_idefics3, tiny_llama


def test_help_and_version_do_not_import_torch():
    lines = [["--version"], ["--help"], *([name, "--help"] for name in COMMANDS)]
    code = (
        "import sys; from ailia_py.cli import execute\n"
        f"assert not any(execute(line) for line in {lines})\n"
        "assert not {'torch', 'prompt_toolkit', 'huggingface_hub'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.startswith("ailia-py 0.")


def test_a_closed_pipe_ends_the_program_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "ailia_py", "--version"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["runn"], "runn"),
        (["run", "hello"], "--model"),
        (["run", "-m", "x", "--weights", "int4", "hi"], "bfloat16"),
        (["run", "-m", "x", "--top-p", "2", "hi"], "--top-p"),
        (["run", "-m", "x", "--temperature", "nan", "hi"], "finite"),
        (["run", "-m", "[red]a\nb\x1b[2J.gguf", "hi"], "[red]a b\\x1b[2J.gguf"),
        (["run", "-m", "x", "--chat-template", "~nobody-here/t", "hi"], "~nobody-here/t"),
    ],
)
def test_a_mistake_is_one_line(cli, arguments, cause):
    assert cause in cli(*arguments).complaint


def test_a_file_that_a_later_option_drops_is_warned_of(cli):
    with pytest.warns(UserWarning) as warned:
        cli("run", "-m", "x.gguf", "--lora", "a", "--lora=b", "--seed", 1, "--seed", 2, "hi")
        cli("imatrix", "-m", "x.gguf", "-f", "a", "--text", "b", "-o", "c")
        cli("serve", "-m", "x.gguf", "--lora", "a", "--lora", "b")
    assert [str(each.message) for each in warned] == [
        f"only the last of 2 {name} options counts" for name in ("--lora", "--text")
    ]


def test_running_out_of_memory_is_one_line(cli, monkeypatch):
    monkeypatch.setattr(
        ModelOptions, "load_model", lambda self: torch.empty(2**60, dtype=torch.uint8)
    )
    assert "out of memory" in cli("run", "-m", "x", "hi").complaint


def test_a_fault_of_ours_keeps_its_traceback(cli, monkeypatch):
    monkeypatch.setattr(ModelOptions, "load_model", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cli("run", "-m", "x", "hi")


def test_options_survive_pickling_and_reach_the_engine(tmp_path):
    (tmp_path / "t.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!")
    options = ModelOptions(
        str(tiny_llama().gguf()),
        weights="float32",
        n_ctx=99,
        threads=1,
        chat_template=str(tmp_path / "t.jinja"),
    )
    engine = pickle.loads(pickle.dumps(options)).engine(parallel=2)
    assert (engine.n_ctx, engine.threads, engine.parallel) == (99, 1, 2)
    assert engine.model.weight_mode == "float32"
    assert engine.chat.template == "{{ messages[0].content }}\n!"
    assert options.sampling() == Sampling()
    assert ModelOptions("x", seed=-1).sampling().seed is None


@pytest.mark.parametrize("command", ["run", "serve", "batch"])
def test_the_cache_options_reach_the_engine(cli, command, tmp_path, monkeypatch):
    def refuse(self, model, cache_memory, cache_type, **options):
        raise InvalidInputError(f"got {cache_memory} of {cache_type}")

    monkeypatch.setattr(Engine, "__init__", refuse)
    (tmp_path / "in").write_text("{}")
    own = {"run": ["Hi"], "serve": ["--port", 0], "batch": [tmp_path / "in", tmp_path / "out"]}
    flags = "--cache-memory", "3MiB", "--cache-type", "q8"
    outcome = cli(command, "-m", tiny_llama().gguf(), *flags, *own[command])
    assert "got 3MiB of q8" in outcome.complaint


def test_an_alias_names_the_served_model(cli, monkeypatch):
    def refuse(self, service, *settings):
        raise InvalidInputError(f"got {service.card()['id']}")

    monkeypatch.setattr("ailia_py.server.web.Server.__init__", refuse)
    outcome = cli("serve", "-m", tiny_llama().gguf(), "--port", 0, "--alias", "my/model")
    assert outcome.complaint.endswith("got my/model")


def test_a_sources_projector_is_converted_only_when_it_is_wanted(tmp_path, monkeypatch):
    monkeypatch.setattr("ailia_loaders.hub.sources.cache_folder", lambda: tmp_path)
    options = ModelOptions(f"{tiny_idefics3().folder}:F32")
    assert options.engine().projector is None
    assert not list(tmp_path.rglob("mmproj.gguf"))
    assert options.engine(find_projector=True).projector.has_vision


@pytest.mark.parametrize(
    ("platform", "given", "written"),
    [
        ("win32", ("cp1252", "surrogateescape"), "é世\\udcff".encode()),
        ("linux", ("cp1252", "surrogateescape"), b"\xe9\\u4e16\\udcff"),
        ("linux", ("ascii", "strict"), b"\\xe9\\u4e16\\udcff"),
        ("linux", ("utf-8", "surrogateescape"), "é世".encode() + b"\xff"),
    ],
)
def test_redirected_output_takes_any_text(monkeypatch, platform, given, written):
    streams = [io.TextIOWrapper(io.BytesIO(), *given, write_through=True) for _ in range(2)]
    with monkeypatch.context() as patch:
        patch.delenv("PYTHONIOENCODING", raising=False)
        for name, value in ("platform", platform), ("stdout", streams[0]), ("stderr", streams[1]):
            patch.setattr(sys, name, value)
        prepare_streams()
    for stream in streams:
        stream.write("é世\udcff")
        assert stream.buffer.getvalue() == written
