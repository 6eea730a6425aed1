"""The test picture, a red circle and a blue square, encoded in every supported format."""

import io
import itertools
import struct

import numpy as np
import pillow_heif
from PIL import Image, ImageDraw

FORMATS = ("JPG", "PNG", "TGA", "BMP", "PSD", "GIF", "HDR", "PIC", "WEBP", "TIFF")
# HDR is among these only for pictures like this one, whose channels are all 0 or 255.
LOSSLESS = tuple(name for name in FORMATS if name != "JPG")


def picture():
    image = Image.new("RGB", (640, 480), "white")
    draw = ImageDraw.Draw(image)
    draw.ellipse((60, 130, 280, 350), fill="red")
    draw.rectangle((370, 135, 580, 345), fill="blue")
    return image


def noise(width, height, seed=0):
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(values)


def encode(format, image=None, **options):
    """The bytes of a file in one of FORMATS, HEIC or AVIF, holding `image` or the test picture."""
    image = picture() if image is None else image
    if writer := {"PSD": _psd, "HDR": _hdr, "PIC": _pic, "HEIC": _heic}.get(format):
        return writer(image, **options)
    defaults = {"JPG": {"quality": 95}, "WEBP": {"lossless": True}}.get(format, {})
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if format == "JPG" else format, **defaults | options)
    return buffer.getvalue()


def _heic(image, **options):
    buffer = io.BytesIO()
    pillow_heif.from_pillow(image).save(buffer, enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()


def _psd(image):
    header = struct.pack(">4sH6xHIIHH", b"8BPS", 1, 3, image.height, image.width, 8, 3)
    empty_sections_and_no_compression = bytes(14)
    return header + empty_sections_and_no_compression + b"".join(c.tobytes() for c in image.split())


def _hdr(image, header=b"#?RADIANCE\nFORMAT=32-bit_rle_rgbe\n", axes=b"-Y %d +X %d"):
    """Flat RGBE: three mantissas that share an exponent."""
    light = (np.asarray(image) / 255) ** 2.2
    exponent = np.frexp(light.max(-1, keepdims=True))[1]
    rgbe = np.concatenate([np.ldexp(light, 8 - exponent), exponent + 128], -1)
    rgbe[~light.any(-1)] = 0
    resolution = axes % (image.height, image.width)
    return header + b"\n" + resolution + b"\n" + rgbe.astype(np.uint8).tobytes()


def _pic(image, compression=2):
    """Compression 0 is none, 1 only runs, 2 runs mixed with literal pixels."""
    pixels = np.asarray(image)
    packets = [(0xE0, pixels[..., :3])]
    if image.mode == "RGBA":
        packets.append((0x10, pixels[..., 3:]))
    data = struct.pack(">If80x4sHHfH2x", 0x5380F634, 3.71, b"PICT", *image.size, 1.0, 3)
    for index, (mask, _) in enumerate(packets, 1):
        data += bytes([index < len(packets), 8, compression, mask])
    lines = (_pic_line(part[y], compression) for y in range(image.height) for _, part in packets)
    return data + b"".join(lines)


def _pic_line(row, compression):
    if compression == 0:
        return row.tobytes()
    line = b""
    runs = [(pixel, len(list(same))) for pixel, same in itertools.groupby(map(bytes, row))]
    for is_literal, group in itertools.groupby(runs, lambda run: compression == 2 and run[1] == 1):
        group = list(group)
        if is_literal:
            for start in range(0, len(group), 128):
                literal = [pixel for pixel, _ in group[start : start + 128]]
                line += bytes([len(literal) - 1]) + b"".join(literal)
            continue
        for pixel, count in group:
            if compression == 1:
                line += b"".join(bytes([min(n, 255)]) + pixel for n in range(count, 0, -255))
            elif count <= 128:
                line += bytes([count + 127]) + pixel
            else:
                line += struct.pack(">BH", 128, count) + pixel
    return line
