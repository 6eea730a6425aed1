import io
import struct
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from ailia_loaders.errors import FileAccessError, InvalidInputError, MediaBufferError
from ailia_loaders.media import open_image, raw_rgb
from support.pictures import LOSSLESS, encode, noise, picture

FORMATS = (*LOSSLESS, "JPG", "HEIC", "AVIF")


def pixels(source):
    media = open_image(source)
    image = media.decode()
    assert (image.mode, image.size) == ("RGB", (media.width, media.height))
    return np.asarray(image).astype(int)


def by_ffmpeg(format, values, layout):
    codec = av.CodecContext.create(format, "w")
    (codec.height, codec.width), codec.pix_fmt = values.shape[:2], layout
    [packet] = codec.encode(av.VideoFrame.from_ndarray(values, layout))
    return bytes(packet)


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


@pytest.mark.parametrize("format", ["HEIC", "AVIF"])
@pytest.mark.parametrize("orientation", [1, 2, 3, 6, 8])
def test_a_phone_photo_is_turned_once(format, orientation):
    stored = picture().resize((96, 72))
    stored.getexif()[0x0112] = orientation
    upright = ImageOps.exif_transpose(stored)
    data = encode(format, picture().resize((96, 72)), exif=stored.getexif().tobytes(), quality=90)
    assert np.abs(pixels(data) - upright).mean() < 4


@pytest.mark.parametrize("format", ["HEIC", "AVIF"])
def test_transparency_in_a_phone_photo(format):
    assert pixels(encode(format, Image.new("RGBA", (64, 64), (0, 0, 0, 0)))).min() > 250


def test_only_heic_needs_the_media_extra(monkeypatch):
    files = {format: encode(format, noise(9, 6)) for format in FORMATS}
    for module in ("av", "pillow_heif"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MediaBufferError, match=r'HEIC .* pip install "\.\[media\]"'):
        open_image(files.pop("HEIC"))
    assert {pixels(data).shape for data in files.values()} == {(6, 9, 3)}


@pytest.mark.parametrize("chunk", ["iCCP", "zTXt", "iTXt", "after the pixels"])
def test_a_png_with_megabytes_of_metadata(chunk):
    info, options, text = PngImagePlugin.PngInfo(), {}, "<li>a step</li>" * 200_000
    if chunk == "iCCP":
        options = {"icc_profile": text.encode()}
    elif chunk == "iTXt":
        info.add_itxt("XML:com.adobe.xmp", text, zip=True)
    else:
        info.add_text("history", text, zip=True)
    data = encode("PNG", noise(9, 6), pnginfo=info, **options)
    if chunk == "after the pixels":
        end = data.index(b"IDAT") - 4
        data = data[:33] + data[end:-12] + data[33:end] + data[-12:]
    assert np.array_equal(pixels(data), noise(9, 6))
    with pytest.raises(ValueError, match="too large"):  # the host's own Pillow is as it was
        Image.open(io.BytesIO(data)).load()


@pytest.mark.parametrize("zip", [False, True])
def test_a_png_text_says_which_way_is_up(zip):
    exif = Image.Exif()
    exif[0x0112] = 6
    xmp, profile = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", " " * (2 << 20) + '<a tiff:Orientation="6"/>', zip=zip)
    profile.add_text("Raw profile type exif", f"\nexif\n32\n{exif.tobytes().hex()}", zip=zip)
    for info in (xmp, profile):
        data = encode("PNG", noise(9, 6), pnginfo=info)
        assert np.array_equal(pixels(data), np.rot90(noise(9, 6), -1))


JPEG_LAYOUTS = [{}, {"progressive": True}, {"restart_marker_blocks": 1}, {"optimize": True}]


@pytest.mark.parametrize("options", JPEG_LAYOUTS, ids=str)
def test_a_jpeg_that_lacks_only_its_end_marker(options):
    for seed, mode in enumerate(["RGB", "L", "CMYK"] * 4):
        data = encode("JPG", noise(40, 24, seed).convert(mode), **options)
        assert np.array_equal(pixels(data[:-2]), pixels(data))
        assert np.array_equal(pixels(data[:-1]), pixels(data))


@pytest.mark.parametrize("options", JPEG_LAYOUTS, ids=str)
def test_a_jpeg_that_lacks_more_is_refused_wherever_it_ends(options):
    data = encode("JPG", noise(32, 16), quality=30, **options)
    for end in range(data.index(b"\xff\xda"), len(data) - 4):
        with pytest.raises(MediaBufferError):
            pixels(data[:end])


def test_zeros_after_a_jpeg_are_not_pixels():
    data = encode("JPG", noise(64, 64))
    assert np.array_equal(pixels(data + bytes(5000)), pixels(data))
    with pytest.raises(MediaBufferError, match="cut off"):
        pixels(data[: len(data) // 2] + bytes(50_000))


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
        by_ffmpeg("png", np.stack([deep] * 3, -1), "rgb48be"),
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
    data = by_ffmpeg("hdr", light, "gbrpf32le")
    assert pixels(data)[0, ::10, 0].tolist() == [round(255 * 0.25 ** (1 / 2.2)), 0, 255]


@pytest.mark.parametrize("width", [3, 8, 300])
def test_hdr_agrees_with_ffmpeg_and_is_refused_if_cut(width):
    light = np.random.default_rng(0).uniform(0, 1, (3, width, 3)).astype(np.float32)
    light[1, 1:] = 0.5
    data = by_ffmpeg("hdr", light, "gbrpf32le")
    [frame] = av.CodecContext.create("hdr", "r").decode(av.Packet(data))
    expected = (frame.to_ndarray() ** (1 / 2.2) * 255).round()
    assert np.array_equal(pixels(data), expected)
    for missing in range(1, 30):
        with pytest.raises(MediaBufferError):
            pixels(data[:-missing])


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


def test_libraries_load_on_use_and_leave_pillow_as_it_was():
    program = (
        "import sys; from PIL import Image, ImageFile; from ailia_loaders.media import open_image;"
        "assert not {'av', 'pillow_heif', 'torch'} & sys.modules.keys();"
        "open_image(sys.stdin.buffer.read()).decode();"
        "assert 'HEIF' not in Image.OPEN and not ImageFile.LOAD_TRUNCATED_IMAGES"
    )
    subprocess.run([sys.executable, "-c", program], input=encode("HEIC", noise(9, 6)), check=True)
