"""PNG metadata, over 1 MiB of which Pillow refuses unless a setting of the process changes."""

import io
import struct
import zlib
from contextlib import suppress

from PIL import Image, PngImagePlugin

__all__ = ["MAGIC", "open_png"]

MAGIC = b"\x89PNG\r\n\x1a\n"
_CHUNK = struct.Struct(">I4s")
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
# The texts in which Pillow looks for an orientation.
_ORIENTATION_KEYS = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_MAX_TEXT = 64 << 20


def open_png(data: bytes) -> Image.Image:
    """The file `data`, undecoded, with only the metadata that can say which way is up."""
    view, kept, texts = memoryview(data), io.BytesIO(), {}
    copied, place = 0, len(MAGIC)
    while place + _CHUNK.size <= len(data):
        size, name = _CHUNK.unpack_from(data, place)
        end = place + _CHUNK.size + size + 4
        if name in _METADATA:
            kept.write(view[copied:place])
            copied = end
            key, _, body = data[place + _CHUNK.size : end - 4].partition(b"\0")
            if key in _ORIENTATION_KEYS and key not in texts:
                texts[key] = _text(name, body)
        place = end
    kept.write(view[copied:])
    kept.seek(0)
    image = PngImagePlugin.PngImageFile(kept)
    for key, text in texts.items():
        image.info.setdefault(key.decode(), text if key == b"exif" else text.decode("latin-1"))
    return image


def _text(name: bytes, body: bytes) -> bytes:
    is_compressed = name == b"zTXt" or (name == b"iTXt" and body.startswith(b"\1"))
    if name == b"iTXt":  # two flags, a language and a translated key come first
        body = body[2:].split(b"\0", 2)[-1]
    elif name == b"zTXt":
        body = body[1:]
    with suppress(zlib.error):
        return zlib.decompressobj().decompress(body, _MAX_TEXT) if is_compressed else body
    return b""
