import io
from pathlib import Path

import numpy as np
import pytest
import soundfile

from ailia_loaders.errors import FileAccessError, InvalidInputError, MediaBufferError
from ailia_loaders.media import open_media
from support.pictures import encode, noise

each_kind = pytest.mark.parametrize("kind", ["image", "audio"])


def sample(kind, seed):
    if kind == "image":
        return encode("PNG", noise(4, 4, seed))
    buffer = io.BytesIO()
    soundfile.write(buffer, np.random.default_rng(seed).uniform(-1, 1, 99), 16000, format="WAV")
    return buffer.getvalue()


@each_kind
def test_an_overwritten_file_keeps_to_its_digest(tmp_path, kind):
    path = tmp_path / "media"
    path.write_bytes(sample(kind, 0))
    first = open_media(kind, path)
    path.write_bytes(sample(kind, 1))
    same = open_media(kind, sample(kind, 0))
    assert first.kind == kind
    assert first.digest == same.digest != open_media(kind, path).digest
    assert np.array_equal(first.decode(), same.decode())


@each_kind
def test_unreadable_files(tmp_path, kind):
    (tmp_path / "empty").touch()
    (tmp_path / "page").write_text("<html>404 Not Found</html>" * 9)
    causes = {
        "missing": "(No such file|cannot find|not found)",
        ".": "not a regular file",
        "empty": "it is empty",
        "page": "it is not",
        "a\0b": "null",
    }
    for name, cause in causes.items():
        with pytest.raises(FileAccessError, match=f"the {kind} file .*{cause}"):
            open_media(kind, tmp_path / name)


@each_kind
def test_undecodable_buffers(kind):
    for data in (b"", b"hello", sample("audio" if kind == "image" else "image", 0)):
        with pytest.raises(MediaBufferError, match=f"the {kind} buffer"):
            open_media(kind, data)


@each_kind
def test_a_url_is_refused_by_name(kind):
    url = "https://media.invalid/a"
    for source in (url, url.upper(), Path(url), "data:image/png;base64,AAAA"):
        with pytest.raises(InvalidInputError, match="is a URL"):
            open_media(kind, source)


@each_kind
def test_a_huge_file_is_refused_unread(tmp_path, kind):
    with (tmp_path / "huge").open("wb") as sparse:
        sparse.truncate(3 << 30)
    with pytest.raises(InvalidInputError, match="3,221,225,472 bytes; the limit"):
        open_media(kind, tmp_path / "huge")


@pytest.mark.parametrize(("kind", "source"), [("video", b"x"), ("image", 5), ("audio", None)])
def test_wrong_kinds_and_types(kind, source):
    with pytest.raises(InvalidInputError):
        open_media(kind, source)
