"""Images from files, buffers, Pillow and arrays, as upright 8-bit RGB on white."""

import importlib
import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Literal, cast

import numpy as np
from PIL import ExifTags, Image

from ailia_loaders.errors import AiliaError, InvalidInputError, MediaBufferError
from ailia_loaders.media import arrays, jpeg, png, radiance, softimage
from ailia_loaders.media.content import NEEDS_EXTRA, Content, Encoded, digest_of, read_content

if TYPE_CHECKING:
    import torch

__all__ = [
    "MAX_BYTES",
    "MAX_PIXELS",
    "MAX_SIDE",
    "ImageMedia",
    "ImageSource",
    "open_image",
    "raw_rgb",
]

MAX_PIXELS = 250_000_000  # the largest phone sensors have 200 million
MAX_SIDE = 250_000  # resampling needs memory for each row and column, however thin the image
MAX_BYTES = 1 << 30

_FORMAT_NAMES = "JPG, PNG, TGA, BMP, PSD, GIF, HDR, PIC, WebP, TIFF, HEIC or AVIF"
# Pillow knows many more, some of which start other programs. TGA has no signature, so it is last.
_PILLOW_PLUGINS = ("Jpeg", "WebP", "Gif", "Bmp", "Tiff", "Psd", "Tga")
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class ImageMedia:
    """An image that is not yet decoded. Its size is the upright one."""

    kind: ClassVar[Literal["image"]] = "image"
    digest: str
    width: int
    height: int
    _decode: Callable[[], Image.Image] = field(repr=False, compare=False)
    path: Path | None = field(default=None, compare=False)  # if it was read from a file
    content: Content | None = field(default=None, repr=False, compare=False)  # if it came encoded

    def decode(self) -> Image.Image:
        """A new Pillow image in RGB mode."""
        return self._decode()


ImageSource = Encoded | Image.Image | np.ndarray | ImageMedia


def open_image(source: "ImageSource | torch.Tensor") -> ImageMedia:
    """Open `source`: a path, a file's bytes, a Pillow image, an array or a tensor.

    The bytes decide the format. An array is grey or RGB, perhaps with alpha, and has its channels
    first or last. Floats run from 0 to 1 or to 255, and are rounded to 8 bits.
    """
    if isinstance(source, ImageMedia):
        return source
    if isinstance(source, Image.Image):
        return _from_pillow(source)
    if arrays.is_array(source):
        return _from_array(source)
    content = read_content("image", cast(Encoded, source), MAX_BYTES)
    with _decoding_errors(content):
        width, height, orientation = _read_header(content.data)
        _check_size(content.name, width, height)
    if orientation >= 5:
        width, height = height, width
    decode = partial(_decode, content, orientation)
    return ImageMedia(
        digest_of("image", content.data), width, height, decode, content.path, content
    )


def raw_rgb(data: bytes | bytearray | memoryview, width: int, height: int) -> ImageMedia:
    """An image from `data`: `height` rows from the top, of `width` × 3 bytes, with no padding."""
    if width <= 0 or height <= 0:
        raise MediaBufferError(f"raw RGB needs a positive width and height, not {width}x{height}")
    size = memoryview(data).nbytes
    if size != width * height * 3:
        raise MediaBufferError(
            f"raw RGB of {width}x{height} takes {width * height * 3:,} bytes, not {size:,}"
        )
    _check_size("the raw image", width, height)
    data = bytes(data)
    decode = partial(Image.frombytes, "RGB", (width, height), data)
    return ImageMedia(digest_of(f"rgb {width}x{height}", data), width, height, decode)


def _from_pillow(image: Image.Image) -> ImageMedia:
    """Copies the pixels at once, since the caller may go on to draw on them."""
    with _decoding_errors(Content("image", b"")):
        _check_size("the image", *image.size)
        image.load()
        image = _to_upright_rgb(image, _orientation(image))
        return raw_rgb(image.tobytes(), *image.size)


def _from_array(source: object) -> ImageMedia:
    with _decoding_errors(Content("image", b"")):
        grid = arrays.pixel_grid(source)
        _check_size("the image", grid.shape[1], grid.shape[0])
        return _from_pillow(arrays.image_of(grid))


@contextmanager
def _decoding_errors(content: Content) -> Iterator[None]:
    try:
        yield
    except (AiliaError, ImportError, MemoryError):
        raise
    except Image.DecompressionBombError as error:  # Pillow's own, lower limit for GIF and TIFF
        raise InvalidInputError(f"{content.name} is too large: {error}") from error
    except Exception as error:  # on damaged data Pillow raises nearly every built-in class
        raise content.undecodable(error) from error


def _check_size(name: str, width: int, height: int) -> None:
    if width <= 0 or height <= 0:
        raise ValueError("it has no pixels")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise InvalidInputError(
            f"{name} has {width}x{height} pixels; "
            f"the limits are {MAX_PIXELS:,} in all and {MAX_SIDE:,} a side"
        )


def _read_header(data: bytes) -> tuple[int, int, int]:
    """Width and height as stored, and the EXIF orientation."""
    if data.startswith(softimage.MAGIC):
        return *softimage.read_size(data), 1
    if data.startswith(radiance.MAGIC):
        return radiance.read_header(data)
    image = _open_with_pillow(data)
    # Pillow turns a TIFF upright by itself.
    return *image.size, 1 if image.format == "TIFF" else _orientation(image)


def _decode(content: Content, orientation: int) -> Image.Image:
    with _decoding_errors(content):
        if content.data.startswith(softimage.MAGIC):
            image = softimage.decode(content.data)
        elif content.data.startswith(radiance.MAGIC):
            image = radiance.decode(content.data)
        else:
            image = _decode_with_pillow(content.data)
        return _to_upright_rgb(image, orientation)


def _decode_with_pillow(data: bytes) -> Image.Image:
    if data.startswith(jpeg.MAGIC) and data.endswith(bytes(16)):
        data = data.rstrip(b"\0")  # the rest of an unfinished download, which decodes as pixels
    image = _open_with_pillow(data)
    try:
        image.load()
    except OSError as error:
        if image.format == "JPEG" and "truncated" in str(error):
            return jpeg.decode_unterminated(data)
        raise
    return image


def _open_with_pillow(data: bytes) -> Image.Image:
    """`Image.open` refuses 200-megapixel photos unless a setting of the whole process changes."""
    if data.startswith(png.MAGIC):
        return png.open_png(data)
    if data.startswith(b"ftyp", 4):
        return _open_heif(data)
    for plugin in _PILLOW_PLUGINS:
        importlib.import_module(f"PIL.{plugin}ImagePlugin")
        factory, accepts = Image.OPEN[plugin.upper()]
        if accepts is None:
            with suppress(SyntaxError):
                return factory(io.BytesIO(data), "")
        elif accepts(data[:16]):
            return factory(io.BytesIO(data), "")
    raise ValueError(f"it is not in {_FORMAT_NAMES} format")


def _open_heif(data: bytes) -> Image.Image:
    """HEIC and AVIF share a container. No opener is registered: that would change `Image.open`."""
    brands = data[8 : min(int.from_bytes(data[:4]), 256)]
    if b"avif" in brands or b"avis" in brands:
        from PIL.AvifImagePlugin import AvifImageFile

        return AvifImageFile(io.BytesIO(data))
    if not any(brand in brands for brand in (b"hei", b"hev", b"mif1", b"msf1")):
        raise ValueError(f"it is a video or other data, not in {_FORMAT_NAMES} format")
    try:
        from pillow_heif import HeifImageFile
    except ImportError as error:
        raise ValueError(f"HEIC pictures {NEEDS_EXTRA}") from error
    return HeifImageFile(io.BytesIO(data))


def _orientation(image: Image.Image) -> int:
    # Damaged EXIF is no reason to refuse sound pixels.
    with suppress(SyntaxError, ValueError, OSError, struct.error):
        # The base class reads the header alone; PNG's own method decodes the image.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        if orientation in _TO_UPRIGHT:
            return int(orientation)
    return 1


def _to_upright_rgb(image: Image.Image, orientation: int) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _to_8_bits(image)
    if image.has_transparency_data and not _alpha_is_padding(image):
        layer = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", layer.size, "white")
        image.paste(layer, mask=layer)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _alpha_is_padding(image: Image.Image) -> bool:
    """Many programs write 32-bit BMP and TGA with a fourth byte that is always zero."""
    padded = image.format in ("BMP", "TGA") and image.mode == "RGBA"
    return padded and image.getchannel("A").getbbox() is None


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep grey, which Pillow's `convert` would clip to white."""
    values = np.nan_to_num(np.array(image, np.float32), copy=False, posinf=0).clip(min=0)
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # 32-bit pixels state no range, so take the smallest usual one that holds them
        peak = float(values.max())
        white = next((usual for usual in (1.0, 255.0, 65535.0) if peak <= usual * 1.5), peak)
    grey = (values * (255 / white)).round().clip(max=255).astype(np.uint8)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey)
