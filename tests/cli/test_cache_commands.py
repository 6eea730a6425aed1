import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from ailia_loaders.hub.sources import resolve_model, resolve_projector
from support.hub import REPOSITORY, downloaded, local_hub
from support.tiny import tiny_idefics3, tiny_llama

SPLIT = "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with local_hub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def listed(cli):
    return lambda: [(e["name"], e["bytes"]) for e in json.loads(cli("list", "--json").out)]


@pytest.fixture
def stocked(hub):
    """Two models and a projector, whose content is their name."""
    hub.hold("m-Q4_K_M.gguf", *SPLIT, "m-Q2_K.gguf", "mmproj-F16.gguf")
    resolve_model(REPOSITORY), resolve_model(f"{REPOSITORY}:Q8_0"), resolve_projector(REPOSITORY)
    return hub


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_empty_cache(cli, hub):
    outcome = cli("list")
    assert (outcome.status, outcome.out) == (0, "") and "pull" in outcome.err


def test_each_listed_name_loads_its_file_and_has_its_size(cli, stocked, listed):
    stocked.requests.clear()
    files = {"mmproj-F16.gguf": ["mmproj-F16.gguf"], "Q4_K_M": ["m-Q4_K_M.gguf"], "Q8_0": SPLIT}
    assert listed() == [(f"{REPOSITORY}:{tag}", len("".join(f))) for tag, f in files.items()]
    for tag, names in files.items():
        assert resolve_model(f"{REPOSITORY}:{tag}").read_text() == names[0]
    outcome = cli("list")
    assert "62 bytes" in outcome.out and outcome.err == "90 bytes in all\n"
    assert stocked.requests == []


@pytest.mark.parametrize("name", [f"hf.co/{REPOSITORY}:q8_0", f"{REPOSITORY}:{SPLIT[0]}"])
def test_rm_removes_what_is_named_and_no_more(cli, stocked, name):
    outcome = cli("rm", name, name)
    assert outcome.status == 0 and "Freed 62 bytes" in outcome.err
    assert downloaded() == {"m-Q4_K_M.gguf", "mmproj-F16.gguf"}
    assert len(list(Path("hub").glob("*/blobs/*"))) == 2
    assert resolve_model(f"{REPOSITORY}:Q8_0").read_text() == SPLIT[0]  # it can be had again


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (REPOSITORY, "--all"),
        (f"{REPOSITORY}:Q2_K", f"which has {REPOSITORY}:"),
        (f"{REPOSITORY}@v2", "not in the cache"),
        (f"hf.co/{REPOSITORY}/tree/main/Q8_0", "not in the cache"),
        (f"{REPOSITORY}:", "not in the cache"),
        ("owner/*", "not in the cache"),
        ("", "not in the cache"),
        ("mine.gguf", "is a path"),
        ("hub", "is a path"),
        ("..", "is a path"),
    ],
)
def test_one_wrong_name_removes_nothing(cli, stocked, name, cause):
    Path("mine.gguf").write_text("mine")
    before = everything()
    assert cause in cli("rm", f"{REPOSITORY}:Q4_K_M", name).complaint
    assert everything() == before


@pytest.mark.parametrize("has_links", [True, False])
def test_a_users_files_in_the_caches_stay(cli, hub, listed, monkeypatch, has_links):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", not has_links)
    hub.hold("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    download = resolve_model(REPOSITORY)
    assert download.is_symlink() == has_links
    conversions = Path("cache/converted", f"model-{hub.revision[:16]}")
    conversions.mkdir(parents=True)
    own = Path("mine.gguf"), download.with_name("own-Q5_0.gguf"), conversions / "model-MINE.gguf"
    for path in (*own, conversions / "model-F16.gguf"):
        path.write_text("mine")
    download.with_name("m-Q8_0.gguf").symlink_to(own[0].absolute())

    assert [name for name, _ in listed()] == [f"{REPOSITORY}:F16", f"{REPOSITORY}:Q4_K_M"]
    assert cli("rm", REPOSITORY, "--all").status == 0
    assert listed() == [] and not download.exists()
    assert [path.read_text() for path in own] == ["mine"] * 3


def test_revisions_are_apart_and_keep_the_blobs_that_they_share(cli, hub, listed):
    hub.hold("m-Q4_K_M.gguf")
    hub.branches["pr/2"] = "2" * 40, hub.files
    resolve_model(REPOSITORY), resolve_model(f"{REPOSITORY}@pr/2")
    assert cli("list").err == "13 bytes in all\n"
    assert "Freed 0 bytes" in cli("rm", REPOSITORY).err
    assert listed() == [(f"{REPOSITORY}@pr/2:Q4_K_M", 13)]
    assert "Freed 13 bytes" in cli("rm", f"{REPOSITORY}@2222222:Q4_K_M").err


def test_of_other_programs_downloads_only_ggufs_are_ours_to_list(cli, hub, listed):
    hub.hold("config.json", "model.safetensors", "m-Q8_0.gguf")
    for name in hub.files:
        hf_hub_download(REPOSITORY, name)
    assert listed() == [(f"{REPOSITORY}:Q8_0", 11)]
    assert cli("rm", REPOSITORY).status == 0
    assert downloaded() == {"config.json", "model.safetensors"}


def test_pull_converts_a_checkpoint_and_rm_undoes_it(cli, hub, listed):
    hub.hold_folder(tiny_idefics3().folder)
    model, projector = map(Path, cli("pull", f"{REPOSITORY}:Q8_0").out.splitlines())
    assert listed() == [
        (f"{REPOSITORY}:mmproj", projector.stat().st_size),
        (f"{REPOSITORY}:Q8_0", model.stat().st_size),
        (f"{REPOSITORY}:safetensors", sum(len(hub.files[name]) for name in downloaded())),
    ]
    assert f"Kept {REPOSITORY}:Q8_0" in cli("rm", f"{REPOSITORY}:safetensors").err
    hub.requests.clear()
    assert (resolve_model(f"{REPOSITORY}:Q8_0"), resolve_projector(REPOSITORY)) == (
        model,
        projector,
    )
    assert hub.requests == [] and downloaded() == set()
    assert cli("rm", REPOSITORY).status == 0
    assert list(Path("cache/converted").iterdir()) == []


def test_pull_notices_a_new_upload(cli, hub, listed):
    old = tiny_llama().gguf().read_bytes()
    hub.files = {"m-F32.gguf": old}
    cli("pull", REPOSITORY)
    hub.files, hub.revision = {"m-F32.gguf": old + bytes(32)}, "2" * 40
    assert resolve_model(REPOSITORY).read_bytes() == old
    assert cli("pull", REPOSITORY).status == 0
    assert resolve_model(REPOSITORY).read_bytes() == old + bytes(32)
    assert cli("rm", f"{REPOSITORY}@1111111").status == 0
    assert listed() == [(f"{REPOSITORY}:F32", len(old) + 32)]


def test_what_pull_refuses(cli, hub):
    hub.hold("m-Q4_K_M.gguf")
    Path("mine.gguf").touch()
    assert "was not downloaded" in cli("pull", REPOSITORY).complaint
    assert "owner/repo" in cli("pull", "llama3.2:1b").complaint
    assert "needs no pulling" in cli("pull", "mine.gguf").complaint
    hf_hub_download(REPOSITORY, "m-Q4_K_M.gguf")
    hub.failure = 403, ""
    assert "cannot be brought up to date" in cli("pull", REPOSITORY).complaint


def test_removing_a_folders_conversion_leaves_the_folder(cli, hub, listed):
    shutil.copytree(tiny_llama().folder, "my model")
    before = everything()
    assert cli("pull", "my model:F16").status == 0
    assert "is a path" in cli("rm", "my model").complaint
    [(name, _)] = listed()
    assert name.startswith("my model-") and cli("rm", name).status == 0
    assert everything() == before


def test_list_and_rm_do_not_import_torch(stocked, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
    code = (
        "import sys; from ailia_py.cli import execute\n"
        f"assert execute(['list']) == execute(['rm', '{REPOSITORY}', '--all']) == 0\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
    assert downloaded() == set()
