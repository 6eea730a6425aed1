"""Images and audio as one type: known by a digest, sized from the header, decoded on demand."""

from typing import Any

from ailia_loaders.errors import InvalidInputError
from ailia_loaders.media.audio import AudioMedia, AudioSource, open_audio
from ailia_loaders.media.images import ImageMedia, ImageSource, open_image, raw_rgb

__all__ = [
    "AudioMedia",
    "AudioSource",
    "ImageMedia",
    "ImageSource",
    "Media",
    "open_audio",
    "open_image",
    "open_media",
    "raw_rgb",
]

Media = ImageMedia | AudioMedia


def open_media(kind: str, source: Any) -> Media:
    """Open `source` with `open_image` if `kind` is "image", or `open_audio` if it is "audio"."""
    if kind == "image":
        return open_image(source)
    if kind == "audio":
        return open_audio(source)
    raise InvalidInputError(f"the media type must be 'image' or 'audio', not {kind!r}")
