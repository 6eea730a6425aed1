import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants

from ailia_loaders import convert
from ailia_loaders.errors import AiliaError, FileAccessError, InvalidInputError
from ailia_loaders.hub.sources import (
    find_projector,
    resolve_checkpoint,
    resolve_model,
    resolve_projector,
)
from support.hub import REPOSITORY, downloaded

GGUF_NAMES = [
    *("m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "MTP/m-Q4_K_M.gguf", "m-Q4_K.gguf", "m-Q4_0.gguf"),
    *("m-Q4_0_4_4.gguf", "m.f16.gguf", "m-BF16.gguf", "imatrix.gguf", "README.md"),
    *("Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"),
    *("mmproj-F16.gguf", "mmproj-m-bf16.gguf", "mmproj-Q8_0.gguf"),
]
CHECKPOINT = {
    "config.json": '{"vision_config": {}}',
    "tokenizer.json": "{}",
    "chat_template.jinja": "x",
    "model.safetensors.index.json": '{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}',
    "a.safetensors": "A",
    "b.safetensors": "B",
}
CLUTTER = dict.fromkeys(
    ["onnx/model.onnx", "onnx/config.json", "consolidated.safetensors", "trainer_state.json"], "x"
)


@pytest.fixture(autouse=True)
def _files(hub):
    hub.hold(*GGUF_NAMES)


@pytest.fixture
def conversions(monkeypatch):
    """Replaces the converter, which has its own tests, and records its calls."""
    calls = []

    def write(folder, output, type="projector"):
        calls.append(type)
        output.write_text("half")
        time.sleep(0.05)
        output.write_text(f"{(folder / 'a.safetensors').read_text()} as {type}")

    monkeypatch.setattr(convert, "convert", write)
    monkeypatch.setattr(convert, "check_model", lambda folder: None)
    monkeypatch.setattr(convert, "convert_projector", write)
    monkeypatch.setattr(convert, "check_projector", lambda folder: None)
    return calls


def write_folder(folder, files):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    return folder


def test_a_local_file_in_every_spelling(tmp_path, monkeypatch):
    name, home = ("a b.gguf", "USERPROFILE") if os.name == "nt" else ("a:b.gguf", "HOME")
    path = write_folder(tmp_path / "私の models", {name: ""}) / name
    monkeypatch.setenv(home, str(tmp_path))
    for source in path, str(path), f"~/私の models/{name}", Path(f"私の models/{name}"):
        assert resolve_model(source).samefile(path)
        assert resolve_projector(source).samefile(path)
        assert find_projector(source) is None
    with pytest.raises(InvalidInputError, match="drop ':Q8_0'"):
        resolve_model(f"{path}:Q8_0")
    with pytest.raises(InvalidInputError, match="is a file"):
        resolve_checkpoint(path)


@pytest.mark.parametrize(
    "source",
    ["models/a.gguf", "./a/b", "a/b/c", "a", Path("a/b"), "~no-one/a", "a\0", "a" * 5000],
    ids=lambda source: ascii(source)[:20],
)
def test_a_mistyped_path_does_not_reach_the_hub(hub, source):
    with pytest.raises(FileAccessError, match="no such file or folder"):
        resolve_model(source)
    assert not hub.requests


@pytest.mark.parametrize(
    ("suffix", "name"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k", "m-Q4_K.gguf"),
        (":Q4_0", "m-Q4_0.gguf"),
        (":F16", "m.f16.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":MTP/m-Q4_K_M.gguf", "MTP/m-Q4_K_M.gguf"),
    ],
)
def test_only_the_chosen_gguf_is_downloaded(capsys, suffix, name):
    assert resolve_model(REPOSITORY + suffix).read_text() == name
    assert downloaded() == {Path(name).name}
    output = capsys.readouterr()
    assert f"Downloading {REPOSITORY}/{name}" in output.err and not output.out


def test_a_split_model_comes_whole(hub):
    first = resolve_model(f"{REPOSITORY}:Q8_0")
    assert first.name == "m-Q8_0-00001-of-00002.gguf"
    assert downloaded() == {first.name, "m-Q8_0-00002-of-00002.gguf"}
    hub.files["m-Q6_K-00001-of-00002.gguf"] = "x"
    with pytest.raises(FileAccessError, match="lacks the part m-Q6_K-00002-of-00002"):
        resolve_model(f"{REPOSITORY}:Q6_K")


def test_projectors_in_order_of_preference(hub):
    for name in "mmproj-m-bf16.gguf", "mmproj-F16.gguf", "mmproj-Q8_0.gguf":
        assert resolve_projector(f"{REPOSITORY}:Q8_0").name == name
        del hub.files[name]
        shutil.rmtree("cache")
    assert find_projector(REPOSITORY) is None
    with pytest.raises(FileAccessError, match="has no projector"):
        resolve_projector(REPOSITORY)


def test_an_absent_or_ambiguous_type_lists_the_choices(hub):
    with pytest.raises(FileAccessError, match=r"no Q2_K files.*m-Q4_0\.gguf"):
        resolve_model(f"{REPOSITORY}:Q2_K")
    hub.files["large-Q4_0.gguf"] = "x"
    with pytest.raises(FileAccessError, match=r"2 Q4_0 files.*large-Q4_0\.gguf, m-Q4_0\.gguf"):
        resolve_model(f"{REPOSITORY}:Q4_0")


def test_a_folder_with_one_gguf_needs_no_type(tmp_path):
    names = ["m_q4_0-it.gguf", "._m_q4_0-it.gguf", "m-mmproj.gguf"]
    folder = write_folder(tmp_path / "m", dict.fromkeys(names, ""))
    assert (resolve_model(folder).name, find_projector(folder).name) == (names[0], names[2])


def test_what_is_cached_asks_the_hub_nothing(hub):
    paths = resolve_model(REPOSITORY), find_projector(REPOSITORY)
    hub.revision = "2" * 40
    assert "2" * 40 in resolve_model(f"{REPOSITORY}:Q4_0").parts
    hub.requests.clear()
    assert (resolve_model(REPOSITORY), find_projector(REPOSITORY)) == paths
    assert not hub.requests


def test_a_projector_added_later_is_found(hub):
    hub.files = {"m-Q4_K_M.gguf": "x"}
    assert find_projector(REPOSITORY) is None
    os.utime(next(Path("cache").rglob("*.json")), (1, 1))
    hub.revision, hub.files = "2" * 40, {"m-Q8_0.gguf": "y", "mmproj.gguf": "z"}
    resolve_model(f"{REPOSITORY}:Q8_0")
    assert find_projector(REPOSITORY).read_text() == "z"


def test_offline_finds_what_another_program_downloaded(monkeypatch):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download(REPOSITORY, "m-Q4_0.gguf", revision="1" * 40)
    write_folder(Path(path).parents[2] / "refs", {"main": "1" * 40})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert resolve_model(f"{REPOSITORY}:Q4_0") == Path(path)
    with pytest.raises(FileAccessError, match=r"no Q8_0 files.*HF_HUB_OFFLINE"):
        resolve_model(f"{REPOSITORY}:Q8_0")


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ((404, "RepoNotFound"), "no such repository"),
        ((403, "GatedRepo"), "gated"),
        ((403, ""), "403 Forbidden"),
    ],
)
def test_hub_failures_are_one_line(hub, failure, cause):
    hub.failure = failure
    with pytest.raises(FileAccessError, match=rf"\A{REPOSITORY} is no file.*{cause}.*\Z"):
        resolve_model(REPOSITORY)


def test_a_cut_off_download_leaves_nothing_that_looks_whole(hub):
    hub.cut_off = "m-Q4_K_M.gguf"
    with pytest.raises(FileAccessError, match=r"cannot download m-Q4_K_M\.gguf"):
        resolve_model(REPOSITORY)
    assert not downloaded()
    hub.cut_off = None
    assert resolve_model(REPOSITORY).read_text() == "m-Q4_K_M.gguf"


def test_a_checkpoint_on_the_hub_is_converted_once_for_each_type(hub, conversions):
    hub.files = CHECKPOINT | CLUTTER
    with pytest.raises(AiliaError, match="Q9"):
        resolve_model(f"{REPOSITORY}:Q9")
    assert not downloaded()
    assert resolve_model(REPOSITORY).read_text() == "A as Q4_K_M"
    assert downloaded() == set(CHECKPOINT)

    hub.requests.clear()
    assert resolve_model(f"{REPOSITORY}:q8_0").read_text() == "A as Q8_0"
    assert find_projector(REPOSITORY).read_text() == "A as projector"
    assert (resolve_checkpoint(REPOSITORY) / "b.safetensors").read_text() == "B"
    shutil.rmtree("hub")
    assert resolve_model(f"{REPOSITORY}:Q4_K_M").is_file() and find_projector(REPOSITORY).is_file()
    assert conversions == ["Q4_K_M", "Q8_0", "projector"] and not hub.requests

    shutil.rmtree("cache/repositories")
    hub.revision, hub.files["a.safetensors"] = "2" * 40, "new"
    assert resolve_model(REPOSITORY).read_text() == "new as Q4_K_M"


def test_a_text_checkpoint_has_no_projector(hub):
    hub.files = CHECKPOINT | {"config.json": "{}"}
    assert find_projector(REPOSITORY) is None
    assert downloaded() == {"config.json"}


def test_a_changed_folder_is_converted_again(tmp_path, conversions):
    folder = write_folder(tmp_path / "私の model", CHECKPOINT)
    assert resolve_model(folder) == resolve_model("私の model:Q4_K_M")
    assert resolve_checkpoint(folder) == folder
    (folder / "a.safetensors").write_text("Z")
    os.utime(folder / "a.safetensors", (1, 1))
    assert resolve_model(folder).read_text() == "Z as Q4_K_M"
    assert len(conversions) == 2
    (folder / "b.safetensors").unlink()
    with pytest.raises(FileAccessError, match=r"lacks the shard b\.safetensors"):
        resolve_model(folder)


def test_an_interrupted_conversion_leaves_nothing(tmp_path, monkeypatch):
    def interrupt(folder, output, type):
        output.write_text("half")
        raise KeyboardInterrupt

    monkeypatch.setattr(convert, "convert", interrupt)
    with pytest.raises(KeyboardInterrupt):
        resolve_model(write_folder(tmp_path / "m", CHECKPOINT))
    assert [path.suffix for path in Path("cache").glob("converted/*/*")] in ([], [".lock"])


def test_callers_at_once_share_one_conversion(hub, conversions):
    hub.files = CHECKPOINT
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda source: resolve_model(source).read_text(), [REPOSITORY] * 3))
    assert (texts, conversions) == (["A as Q4_K_M"] * 3, ["Q4_K_M"])


def test_an_unusable_cache_folder_is_named(tmp_path, conversions):
    (tmp_path / "cache").write_text("a file")
    assert resolve_model(REPOSITORY).is_file()
    with pytest.raises(FileAccessError, match=r"cannot prepare .*cache"):
        resolve_model(write_folder(tmp_path / "m", CHECKPOINT))
