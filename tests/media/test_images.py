import struct
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageFile, ImageOps

from ailia_loaders.errors import FileAccessError, InvalidInputError, MediaBufferError
from ailia_loaders.media import open_image, raw_rgb
from support.pictures import FORMATS, LOSSLESS, encode, noise, picture


def pixels(source):
    media = open_image(source)
    image = media.decode()
    assert (image.mode, image.size) == ("RGB", (media.width, media.height))
    return np.asarray(image).astype(int)


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT")


@pytest.mark.parametrize("format", LOSSLESS)
def test_each_lossless_format_gives_the_same_pixels(format):
    assert np.array_equal(pixels(encode(format)), picture())


def test_the_example_is_the_test_picture():
    assert np.array_equal(pixels(Path(__file__).parents[2] / "examples/shapes.png"), picture())


def test_each_way_in_gives_the_same_pixels(tmp_path):
    image = noise(7, 5)
    path = tmp_path / "写真 1.JPG"
    path.write_bytes(data := encode("PNG", image))
    raw = raw_rgb(image.tobytes(), 7, 5)
    for source in (path, str(path), data, bytearray(data), memoryview(data), image, raw):
        assert np.array_equal(pixels(source), image)


@pytest.mark.parametrize("format", ["JPG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_undone(tmp_path, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = tmp_path / "photo"
    path.write_bytes(encode(format, noise(12, 8), exif=exif))
    with path.open("rb") as file, Image.open(file) as photo:
        upright = ImageOps.exif_transpose(photo)
    assert upright.size == ((8, 12) if orientation > 4 else (12, 8))
    assert np.array_equal(pixels(path), upright)
    with path.open("rb") as file, Image.open(file) as photo:
        assert np.array_equal(pixels(photo), upright)


def test_damaged_exif_is_ignored():
    assert pixels(encode("JPG", noise(12, 8), exif=b"Exif\0\0garbage!")).shape == (8, 12, 3)


def test_transparency_is_composited_on_white():
    rgba = Image.fromarray(np.uint8([[[0, 0, 0, 0], [0, 0, 0, 255], [0, 0, 0, 128]]]))
    for source in (rgba, rgba.convert("LA"), *(encode(f, rgba) for f in ("PNG", "TGA", "PIC"))):
        assert pixels(source)[0].tolist() == [[255] * 3, [0] * 3, [127] * 3]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([9, 9, 9, 0, 0, 200])
    for format in ("PNG", "GIF"):
        data = encode(format, palette, transparency=0)
        assert pixels(data)[0].tolist() == [[255] * 3, [0, 0, 200]]


def test_an_unused_alpha_byte_does_not_blank_a_tga():
    assert pixels(encode("TGA", Image.new("RGBA", (1, 1), (9, 8, 7, 0)))).tolist() == [[[9, 8, 7]]]


def test_deep_pixels_are_scaled_not_clipped():
    deep = np.array([[0, 257 * 100, 65535]], np.uint16)
    sources = [
        encode("PNG", Image.fromarray(deep)),
        encode("TIFF", Image.fromarray(deep.astype(">u2"))),
        encode("TIFF", Image.fromarray(deep.astype(np.int32))),
        encode("TIFF", Image.fromarray(np.float32(deep / 65535))),
        imagecodecs.png_encode(np.stack([deep] * 3, -1)),
    ]
    for source in sources:
        assert pixels(source)[0, :, 0].tolist() == [0, 100, 255]


def test_jpeg_in_rgb_and_cmyk():
    for mode in ("RGB", "CMYK"):
        assert np.abs(pixels(encode("JPG", picture().convert(mode))) - picture()).mean() < 1


def test_one_bit():
    assert pixels(encode("PNG", Image.frombytes("1", (2, 1), b"\x80")))[0, :, 1].tolist() == [
        255,
        0,
    ]


@pytest.mark.parametrize("format", ["GIF", "WEBP", "PNG", "TIFF"])
def test_an_animation_gives_its_first_frame(format):
    red, blue = (Image.new("RGB", (4, 4), colour) for colour in ("red", "blue"))
    assert np.array_equal(pixels(encode(format, red, save_all=True, append_images=[blue])), red)


def test_hdr_is_gamma_encoded_and_clipped():
    light = np.repeat(np.float32([[[0.25] * 3, [0, 0, 0], [90, 90, 90]]]), 10, axis=1)
    data = imagecodecs.rgbe_encode(light, header=True, rle=True)
    assert pixels(data)[0, ::10, 0].tolist() == [round(255 * 0.25 ** (1 / 2.2)), 0, 255]


def test_hdr_headers_as_programs_write_them():
    image = noise(9, 4).point(lambda value: 255 * (value > 127))
    header = b"#?RGBE\n# made by a renderer\nFORMAT=32-bit_rle_rgbe\nEXPOSURE=1.0\n"
    assert np.array_equal(pixels(encode("HDR", image, header=header)), image)
    assert np.array_equal(pixels(encode("HDR", image, axes=b"+Y %d +X %d")), np.flipud(image))
    by_column = encode("HDR", image, axes=b"+X %d +Y %d")  # left to right, each from the bottom
    assert np.array_equal(pixels(by_column), np.rot90(image))


@given(
    arrays(np.uint8, st.tuples(st.integers(1, 3), st.integers(1, 400), st.just(3))),
    st.integers(0, 2),
)
def test_pic_round_trip(values, compression):
    data = encode("PIC", Image.fromarray(values), compression=compression)
    assert np.array_equal(pixels(data), values)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
@given(st.integers(0, 10_000), st.binary(min_size=1, max_size=2), st.booleans())
def test_damage_gives_pixels_or_our_error(format, place, junk, cut):
    data = encode(format, noise(9, 6))
    place %= len(data)
    damaged = data[:place] + (b"" if cut else junk + data[place + len(junk) :])
    with suppress(MediaBufferError, InvalidInputError):
        if (media := open_image(damaged)).width * media.height < 1e6:
            pixels(media)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_off_file_is_an_error(tmp_path, format):
    data = encode(format, noise(40, 40))
    (path := tmp_path / "cut").write_bytes(data[: len(data) // 2])
    with pytest.raises(FileAccessError, match=r"cannot decode the image file .*cut"):
        pixels(path)
    with pytest.raises(MediaBufferError, match="cannot decode the image buffer"):
        pixels(path.read_bytes())


@pytest.mark.parametrize("format", ["EPS", "PPM", "ICO", "PCX", "PDF"])
def test_unlisted_formats_are_not_opened(format):
    with pytest.raises(MediaBufferError, match="not in JPG, PNG"):
        open_image(encode(format, noise(16, 16)))


def test_opening_decodes_nothing(monkeypatch):
    files = [encode(format, noise(9, 6)) for format in FORMATS]
    monkeypatch.delattr(ImageFile.ImageFile, "load")
    monkeypatch.delattr(Image.Image, "load")
    assert {(media.width, media.height) for media in map(open_image, files)} == {(9, 6)}


@pytest.mark.filterwarnings("error")
def test_the_pixel_limit_comes_from_the_header():
    assert open_image(png_header(16320, 12240)).width == 16320  # a 200-megapixel phone
    pic = encode("PIC", noise(1, 1))
    huge = [
        png_header(20_000, 20_000),
        png_header(1, 1_000_000),
        b"#?RADIANCE\n\n-Y 90000 +X 90000\n",
        pic[:92] + b"\xff" * 4 + pic[96:],
    ]
    for data in huge:
        with pytest.raises(InvalidInputError, match="the limits are 250,000,000"):
            open_image(data)


@pytest.mark.parametrize(
    ("size", "width", "height"), [(11, 2, 2), (16, 2, 2), (0, 0, 0), (3, -1, -1)]
)
def test_raw_rgb_of_the_wrong_size(size, width, height):
    with pytest.raises(MediaBufferError, match=f"{width}x{height}"):
        raw_rgb(bytes(size), width, height)


def test_the_digest_of_raw_pixels_covers_their_shape():
    assert raw_rgb(bytes(18), 2, 3).digest != raw_rgb(bytes(18), 3, 2).digest


def test_a_pillow_image_is_copied():
    image = noise(3, 3)
    media = open_image(image)
    image.paste(0, (0, 0, 3, 3))
    assert np.array_equal(pixels(media), noise(3, 3))


def test_a_png_imports_neither_torchaudio_nor_imagecodecs():
    program = (
        "import sys; from ailia_loaders.media import open_image;"
        "open_image(sys.stdin.buffer.read()).decode();"
        "sys.exit('torchaudio' in sys.modules or 'imagecodecs' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], input=encode("PNG"), check=True)
