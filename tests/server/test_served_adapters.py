"""Requests choose an adapter by the model's name, over every protocol."""

import io
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from ailia_py import Engine, Sampling, load_lora, load_model, load_projector, read_lora
from ailia_py.cli.serve import _read_adapters
from ailia_py.errors import FileAccessError, InvalidInputError
from ailia_py.research.adapters import write_lora
from support.low_rank import seeded_adapter
from support.serving import HELLO, Site, program, serving
from support.tiny import tiny_gemma4, tiny_llama

BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 6},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 6},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 6},
    "/v1/messages": {"messages": HELLO, "max_tokens": 6},
}


def watch(engine, monkeypatch):
    """The adapter of each reply from now on."""
    chosen, submit = [], engine.submit

    def watched(*arguments, adapter, **options):
        chosen.append(adapter)
        return submit(*arguments, adapter=adapter, **options)

    monkeypatch.setattr(engine, "submit", watched)
    return chosen


@pytest.fixture(scope="module")
def site(llama_model):
    engine = Engine(llama_model, parallel=4, n_ctx=512, threads=1)
    for seed, name in enumerate(["sql", "team/日本語"]):
        engine.add_adapter(name, seeded_adapter(llama_model, seed, rank=3))
    with serving(engine, Sampling(temperature=0)) as site:
        yield site


@pytest.mark.parametrize("path", BODIES)
def test_the_models_name_chooses(site, path, monkeypatch):
    chosen = watch(site.engine, monkeypatch)
    for name in ("sql", "tiny", None):
        assert site.post(BODIES[path] | {"model": name}, path).json()["model"] == (name or "tiny")
    streamed = site.post(BODIES[path] | {"model": "sql", "stream": True}, path).text
    assert set(re.findall(r'"model": ?"(\w+)"', streamed)) == {"sql"}
    assert chosen == ["sql", None, None, "sql"]
    refusal = site.post(BODIES[path] | {"model": "sqll"}, path)
    assert refusal.status_code == 404
    assert "choose one of tiny, sql" in refusal.json()["error"]["message"]


def test_they_are_listed(site):
    listed = [(each.id, getattr(each, "parent", None)) for each in site.client.models.list()]
    assert listed == [("tiny", None), ("sql", "tiny"), ("team/日本語", "tiny")]
    assert site.client.models.retrieve("team/日本語").id == "team/日本語"
    assert requests.get(f"{site.url}/v1/models/other").status_code == 404
    page = requests.get(f"{site.url}/v1/models", headers={"anthropic-version": "2023-06-01"}).json()
    assert (len(page["data"]), page["last_id"]) == (3, "team/日本語")


@pytest.mark.slow
def test_a_transcription_chooses_too(monkeypatch):
    tiny = tiny_gemma4()
    engine = Engine(load_model(tiny.gguf(), "cpu"), load_projector(tiny.mmproj(), "cpu"))
    engine.add_adapter("ears", seeded_adapter(engine.model, 0, rank=3))
    chosen = watch(engine, monkeypatch)
    soundfile, recording = pytest.importorskip("soundfile"), io.BytesIO()
    soundfile.write(recording, [0.1, -0.1] * 2000, 16_000, format="WAV")
    with serving(engine) as site:
        files = {"file": recording.getvalue()}
        requests.post(f"{site.url}/v1/audio/transcriptions", {"model": "ears"}, files=files)
    assert chosen == ["ears"]


def test_what_the_option_means(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("b", "b.gguf"):
        (tmp_path / name).touch()
    (old := tmp_path / "lr=1e-4").mkdir()
    attached, named = _read_adapters([f"a={old}", str(old), "b=b.gguf"], "tiny")
    assert (attached, named["a"], named["b"].name) == (str(old), old, "b.gguf")
    assert _read_adapters(["a", "b"], "tiny") == ("b", {})  # as in the release
    assert "b replaces a" in capsys.readouterr().err
    for given, cause in [
        (["=a"], "NAME=PATH"),
        (["a=b", "a=c"], "two models"),
        (["tiny=b"], "two models"),
    ]:
        with pytest.raises(InvalidInputError, match=cause):
            _read_adapters(given, "tiny")
    with pytest.raises(FileAccessError, match="--lora runs/lr=2e-4: neither that nor '2e-4'"):
        _read_adapters(["runs/lr=2e-4"], "tiny")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:deprecated")
def test_the_command_serves_named_adapters_beside_an_unnamed_one(tmp_path):
    model = load_model(tiny_llama().gguf("Q4_K_M"), "cpu")
    paths = {"a": tmp_path / "a.gguf", "b": tmp_path / "b", "all": tmp_path / "all.gguf"}
    for seed, path in enumerate(paths.values()):
        write_lora(model, seeded_adapter(model, seed, rank=3 + seed), path)
    options = ["--lora", f"a={paths['a']}", "--lora", paths["all"], "--lora", f"b={paths['b']}"]

    load_lora(model, paths["all"])
    engine, wanted = Engine(model), {}
    for name in ("base", "a", "b"):
        if adapter := None if name == "base" else name:
            engine.add_adapter(name, read_lora(model, paths[name]))
        prompt = engine.chat.raw_prompt("Hello")
        reply = engine.reply(prompt, Sampling(temperature=0), max_tokens=12, adapter=adapter)
        wanted[name] = reply.result().text
    assert len(set(wanted.values())) == 3

    arguments = "serve", "-m", model.path, "--port", 0, "--alias", "base", *options
    with program(*arguments, stderr=subprocess.PIPE) as process:
        client = Site(re.search(r"(http://\S+)/v1", process.stderr.readline())[1]).client

        def complete(name):
            options = {"prompt": "Hello", "max_tokens": 12, "temperature": 0}
            return client.completions.create(model=name, **options).choices[0].text

        with ThreadPoolExecutor(3) as pool:
            assert dict(zip(wanted, pool.map(complete, wanted), strict=True)) == wanted
