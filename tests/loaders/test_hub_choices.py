"""Which file a source means."""

import pytest
from huggingface_hub import constants
from hypothesis import given
from hypothesis import strategies as st

from ailia_loaders.errors import AiliaError, FileAccessError
from ailia_loaders.hub.address import Address, parse_address
from ailia_loaders.hub.sources import (
    find_projector,
    resolve_assistant,
    resolve_model,
    resolve_projector,
)
from support.hub import REPOSITORY, downloaded

SPLIT = "m-Q4_K_M-00001-of-00002 m-Q4_K_M-00002-of-00002"


def hold(hub, stems):
    hub.hold(*(f"{stem}.gguf" for stem in stems.split()))


@pytest.mark.parametrize(
    ("stems", "suffix", "chosen"),
    [
        ("m-BF16 m-Q8_0", "", "m-Q8_0"),
        ("m-BF16 m-Q8_0 m-Q4_K_M", ":latest", "m-Q4_K_M"),
        ("m-Q6_K m-Q5_K_M m-UD-Q2_K_XL a-imatrix", "", "m-Q5_K_M"),
        ("model-Q8_0 dflash-model-Q8_0", ":Q8_0", "model-Q8_0"),
        ("m-Q8_0 eagle3-m-Q4_K_M dspark-m-Q4_K_M m-DFlash-Q4_K_M", "", "m-Q8_0"),
        ("x-UD-Q4_K_XL mtp-x-Q4_0", "", "x-UD-Q4_K_XL"),
        ("m-Q6_K m-assistant-Q4_K_M MTP/m-Q8_0 mmproj-Q8_0", "", "m-Q6_K"),
        ("m-MTP-Q4_K_M m-MTP-Q8_0", "", "m-MTP-Q4_K_M"),  # a model that has drafting layers
        ("my-assistant-Q8_0 my-assistant-mtp-Q8_0", ":Q8_0", "my-assistant-Q8_0"),
        (f"m-Q4_K_M {SPLIT}", ":Q4_K_M", "m-Q4_K_M"),
        (f"m-Q4_K_M {SPLIT}", ":m-Q4_K_M-00002-of-00002.gguf", "m-Q4_K_M-00001-of-00002"),
        ("model-imatrix-Q4_K_M imatrix", ":Q4_K_M", "model-imatrix-Q4_K_M"),
        ("m-imatrix-Q4_K_M m-Q4_K_M", ":Q4_K_M", "m-Q4_K_M"),
        ("imatrix-m-BF16 m-BF16", ":BF16", "m-BF16"),
        ("m-F16 m-F16-Q4_K_M", ":F16", "m-F16"),
        ("m-qat-q4_0-Q4_0 m-qat-q4_0-Q8_0", ":Q4_0", "m-qat-q4_0-Q4_0"),
        ("old/m-Q4_0 m-Q8_0", ":M-q4_0.gguf", "old/m-Q4_0"),
    ],
)
def test_the_model_among_its_companions(hub, stems, suffix, chosen):
    hold(hub, stems)
    assert resolve_model(REPOSITORY + suffix).read_text() == f"{chosen}.gguf"


@pytest.mark.parametrize(
    ("stems", "suffix", "words"),
    [
        ("x-UD-Q4_K_XL mtp-x-Q4_0", ":Q4_0", r"no Q4_0 files.*: x-UD-Q4_K_XL\.gguf$"),
        ("m-Q4_K_M mmproj-Q8_0", ":Q8_0", "no Q8_0 files"),
        ("mtp-m-Q4_K_M mmproj-F16", "", "neither a GGUF model.*only mmproj-F16.gguf, mtp-m"),
        ("one-Q5_K_M other-Q6_K", "", "no Q4_K_M files.*one-Q5_K_M.gguf, other"),
        ("m-bf16-Q4_K_M", ":BF16", "no BF16 files"),
        ("a/m-Q4_K_M b/m-Q4_K_M", "", "2 Q4_K_M files"),
        ("m-Q4_K_M-00002-of-00002", "", "lacks the part m-Q4_K_M-00001"),
    ],
)
def test_nothing_else_stands_in_for_the_model(hub, stems, suffix, words):
    hold(hub, stems)
    with pytest.raises(AiliaError, match=words):
        resolve_model(REPOSITORY + suffix)
    assert not hub.sent


def test_a_projector_by_its_name_or_beside_its_model(hub):
    hold(hub, "mmproj-BF16 mmproj-Q8_0 a/m-Q4_0 b/m-Q8_0 b/mmproj-F16 a/old/mmproj-BF16")
    assert resolve_projector(f"{REPOSITORY}:mmproj-Q8_0.gguf").read_text() == "mmproj-Q8_0.gguf"
    assert find_projector(f"{REPOSITORY}:Q4_0").read_text() == "mmproj-BF16.gguf"
    for source in f"{REPOSITORY}:b/m-Q8_0.gguf", REPOSITORY:
        assert find_projector(source).read_text() == "b/mmproj-F16.gguf"
    with pytest.raises(FileAccessError, match=r"no mmproj-Q4_0\.gguf files"):
        resolve_projector(f"{REPOSITORY}:mmproj-Q4_0.gguf")


@pytest.mark.parametrize(
    ("names", "chosen"),
    [(["m-Q8_0", "dflash-m-Q8_0", "mtp-m-Q8_0"], "mtp-m-Q8_0"), (["tiny-F16"], "tiny-F16")],
)
def test_the_assistant_is_the_drafter_and_not_the_model(tmp_path, names, chosen):
    for name in names:
        (tmp_path / f"{name}.gguf").touch()
    assert resolve_assistant(tmp_path).stem == chosen


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("hf.co/o/r", ()),
        (" https://www.huggingface.co/o/r/?local-app=ollama#files\n", ()),
        ("hf.co/o/r:latest", ()),
        ("https://huggingface.co/o/r.git", ()),
        ("https://huggingface.co/o/r/tree/main", ()),
        ("hf.co/o/r:Q8_0", (None, "Q8_0")),
        ("https://huggingface.co/o/r:Q8_0", (None, "Q8_0")),
        ("huggingface.co/o/r:sub/m.gguf", (None, "sub/m.gguf")),
        ("https://huggingface.co/o/r/resolve/v2/a/m%201.gguf?download=true", ("v2", "a/m 1.gguf")),
        ("https://huggingface.co/o/r/blob/refs%2Fpr%2F3/m.gguf", ("refs/pr/3", "m.gguf")),
        ("https://huggingface.co/o/r?show_file_info=m.gguf", (None, "m.gguf")),
        ("https://huggingface.co/o/r/tree/main/Q8_0", (None, None, "Q8_0")),
        ("hf://o/r@v2/m.gguf", ("v2", "m.gguf")),
        ("hf://o/r:Q8_0", (None, "Q8_0")),
        ("hf.co/o/r@v2:Q8_0", ("v2", "Q8_0")),
        ("hf.co/o/r@refs/pr/3", ("refs/pr/3",)),
        ("hf.co/o/r:Q8_0@v2", ("v2", "Q8_0")),
        ("o/r@v2:Q8_0", ("v2", "Q8_0")),
        ("o/r:Q8_0@v2", ("v2", "Q8_0")),
        ("o/r@refs/pr/3", ("refs/pr/3",)),
        ("o/r:m@2.gguf", (None, "m@2.gguf")),
    ],
)
def test_addresses_as_people_paste_them(text, parts):
    assert parse_address(text) == Address("o/r", *parts)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("https://models.example/o/r/m.gguf", "not that of a model"),
        ("https://huggingface.co/o", "not that of a model"),
        ("hf.co/datasets/o/r", "is a dataset"),
        ("hf.co/o/r/blob/main/m.gguf:Q8_0", "drop ':Q8_0'"),
        ("hf.co/o/r/tree/..%2F..", "not the name of a revision"),
    ],
)
def test_a_link_to_something_else_is_named(text, words):
    with pytest.raises(FileAccessError, match=words):
        parse_address(text)


PIECES = "https://", "hf.co/", "o/r", "/tree/", "..", "m.gguf", *"/@:?#%[\n\0é"


@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_any_text_is_an_address_a_path_or_refused(text):
    for start in "", "hf.co/o/r", "o/r":
        try:
            address = parse_address(start + text)
        except FileAccessError:
            continue
        if address:
            assert address.repository.count("/") == 1 and ".." not in (address.revision or "")


def test_a_link_leads_to_its_file_or_folder(hub):
    hub.hold("m-Q4_K_M.gguf", "small/m-Q8_0.gguf", "small/README.md", "onnx/model.onnx")
    page = f"{constants.ENDPOINT}/{REPOSITORY}"
    for inside in "blob/main/small/m-Q8_0.gguf", "tree/main/small", "blob/main/small/README.md":
        assert resolve_model(f"{page}/{inside}").read_text() == "small/m-Q8_0.gguf"
    with pytest.raises(FileAccessError, match=r"neither .* in onnx/"):
        resolve_model(f"{page}/tree/main/onnx")
    assert downloaded() == {"m-Q8_0.gguf"}


def test_a_revision_and_the_main_branch_do_not_mix(hub, monkeypatch):
    hub.files = {"m.gguf": "new"}
    hub.branches = {"release/v1": ("2" * 40, {"m.gguf": "old"})}
    contents = {"@release/v1": "old", "": "new", "@main": "new", "@" + "2" * 40: "old"}
    with pytest.raises(FileAccessError, match=r"model@v9 .*no such branch"):
        resolve_model(f"{REPOSITORY}@v9")
    for is_offline in False, True:
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert {at: resolve_model(REPOSITORY + at).read_text() for at in contents} == contents


@pytest.mark.parametrize("name", ["m-1.5b", "m-7b", "m-7b-it"])
def test_each_model_of_a_repository_gets_its_own_projector(hub, name):
    hold(hub, "m-1.5b-Q4_0 m-7b-Q4_0 m-7b-it-Q4_0")
    hub.hold(*hub.files, *(f"mmproj-{each.replace('Q4_0', 'F16')}" for each in hub.files))
    found = find_projector(f"{REPOSITORY}:{name}-Q4_0.gguf")
    assert found.read_text() == f"mmproj-{name}-F16.gguf"
