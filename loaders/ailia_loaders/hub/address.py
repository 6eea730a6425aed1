"""The ways in which people write a model's place on the Hugging Face hub."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qs

from ailia_loaders.errors import FileAccessError

__all__ = ["Address", "parse_address"]

_REVISION = r"(?!.*\.\.)\w[\w./+-]*"
_NAME = re.compile(
    rf"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>{_REVISION}))?"
    rf"(?::(?P<type>.*?)(?:@(?P<late_revision>{_REVISION})(?<!\.gguf))?)?",
    re.ASCII,
)
_LINK = re.compile(r"(?i)([a-z]+://)?(www\.)?(?:(hf|huggingface)\.co/)?")
_FILE_SUFFIXES = (".gguf", ".safetensors", ".qnn", ".bin")


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str | None = None  # a branch, a tag or a commit; None is the main branch
    type: str | None = None  # a quantization type, or a GGUF file's name
    inner_path: str = ""  # the folder, or some other file, that a link points to


def parse_address(text: str) -> Address | None:
    """`owner/repo@revision:TYPE` or a link to the hub. None for anything that is a path."""
    text = text.strip()
    start = _LINK.match(text)
    assert start is not None  # every part of the pattern is optional
    scheme, www, hub = start.groups()
    if hub and re.match(r"[^/]+/[^/:]+@", text[start.end() :]):  # the slashes are a branch's
        text = text[start.end() :]
    elif scheme or hub:
        return _parse_link(text.replace(www, "", 1) if www and hub else text)
    found = _NAME.fullmatch(text)
    if not found or (found["revision"] and found["late_revision"]):
        return None
    if found["repository"] == text and text.lower().endswith(_FILE_SUFFIXES):
        return None
    return _address(found["repository"], found["revision"] or found["late_revision"], found["type"])


def _parse_link(link: str) -> Address:
    from huggingface_hub import constants, parse_hf_uri

    text, _, query = link.partition("#")[0].partition("?")
    type = late_revision = None
    # Ollama's `hf.co/owner/repo:TYPE`. The colons of a scheme and of a port come earlier.
    if tagged := re.fullmatch(rf"(.*?[^/]/[^/]+/[^:]+|hf://[^:]+):(.*?)(?:@({_REVISION}))?", text):
        text, type, late_revision = tagged.groups()
    try:
        uri = parse_hf_uri(text.removesuffix(".git"), constants.ENDPOINT)
    except ValueError as error:
        raise FileAccessError(
            f"{link} is a URL, but not that of a model on the Hugging Face hub; download the file, "
            "or name a hub model as owner/repository:TYPE"
        ) from error
    if uri.type != "model":
        raise FileAccessError(f"{link} is a {uri.type}, not a model")
    revision = uri.revision or late_revision
    if revision and not re.fullmatch(_REVISION, revision):
        raise FileAccessError(f"{link}: {revision!r} is not the name of a revision")
    # A model's page shows one of its files in a side panel.
    path = uri.path_in_repo or parse_qs(query).get("show_file_info", [""])[0]
    if not path.lower().endswith(".gguf"):
        return _address(uri.id, revision, type, path)
    if type:
        raise FileAccessError(f"{text} is a file, so its type is fixed: drop ':{type}'")
    return _address(uri.id, revision, path)


def _address(repository: str, revision: str | None, type: str | None, path: str = "") -> Address:
    """Each default has one spelling. Ollama calls the default type `latest`."""
    revision = None if revision == "main" else revision
    return Address(repository, revision, None if type in ("", "latest") else type, path)
