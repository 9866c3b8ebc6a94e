import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image

from runner.generation.image_decoder import SCALED_PIXELS, SCALED_SIDE, decode
from tutti_proto.ipc import JobError

RED, BLUE, WHITE, GREY = (255, 0, 0), (0, 0, 255), (255, 255, 255), (128, 128, 128)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def decoded(data):
    width, height, pixels = decode(data)
    return np.frombuffer(pixels, np.uint8).reshape(height, width, 3)


def solid(mode, colour):
    return Image.new(mode, (32, 16), colour)


def png(width, height, depth, colour_type, row, rows):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + zlib.crc32(kind + data).to_bytes(4)

    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, depth, colour_type))
    data = chunk(b"IDAT", zlib.compress((b"\0" + row) * rows))
    return b"\x89PNG\r\n\x1a\n" + header + data + chunk(b"IEND", b"")


ANIMATED = {"save_all": True, "append_images": [solid("RGB", BLUE)]}
FILES = {
    **{kind: (saved(solid("RGB", RED), kind), RED) for kind in ("PNG", "JPEG", "WEBP", "GIF")},
    **{
        f"{kind} frames": (saved(solid("RGB", RED), kind, **ANIMATED), RED)
        for kind in ("PNG", "MPO", "WEBP", "GIF")
    },
    "progressive": (saved(solid("RGB", RED), "JPEG", progressive=True), RED),
    "CMYK": (saved(solid("CMYK", (0, 255, 255, 0)), "JPEG"), RED),
    "grey": (saved(solid("L", 128), "JPEG"), GREY),
    "1 bit": (saved(solid("1", 1)), WHITE),
    "16-bit grey": (saved(solid("I;16", 32_896)), GREY),
    "16-bit grey with a clear value": (saved(solid("I;16", 32_896), transparency=0), GREY),
    "16-bit colour": (png(32, 16, 16, 2, b"\xff\xff\0\0\0\0" * 32, 16), RED),
    "16-bit grey and alpha": (png(32, 16, 16, 4, b"\0\0\x80\0" * 32, 16), GREY),
    "clear": (saved(solid("RGBA", (0, 0, 0, 0))), WHITE),
    "half clear": (saved(solid("RGBA", (0, 0, 0, 127)), "WEBP"), GREY),
    "grey and alpha": (saved(solid("LA", (0, 127))), GREY),
    "clear in a palette": (saved(solid("P", 0), "GIF", transparency=0), WHITE),
    "a clear colour": (saved(solid("RGB", RED), transparency=RED), WHITE),
    "broken EXIF": (saved(solid("RGB", RED), "WEBP", exif=b"Exif\0\0nonsense"), RED),
    "bytes after the end": (saved(solid("RGB", RED), "JPEG") + b"a motion photo's video", RED),
}


@pytest.mark.parametrize("name", FILES)
def test_files_as_they_are_saved(name):
    data, colour = FILES[name]
    pixels = decoded(data)
    assert pixels.shape == (16, 32, 3)
    assert np.abs(pixels - np.array(colour)).max() <= 4


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(("orientation", "degrees"), [(1, 0), (3, 180), (6, 90), (8, 270)])
def test_a_photo_is_turned_upright(kind, orientation, degrees):
    upright = solid("RGB", BLUE)
    upright.paste(RED, (0, 0, 16, 8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    pixels = decoded(saved(upright.rotate(degrees, expand=True), kind, exif=exif))
    assert pixels.shape == (16, 32, 3)
    assert (pixels[2, 2].argmax(), pixels[13, 2].argmax(), pixels[2, 29].argmax()) == (0, 2, 2)


@pytest.mark.parametrize(("size", "kind"), [((6000, 4500), "JPEG"), ((1000, 9000), "PNG")])
def test_a_large_image_is_scaled_down_in_proportion(size, kind):
    height, width, _ = decoded(saved(Image.new("L", size), kind)).shape
    assert width * height == pytest.approx(SCALED_PIXELS, rel=0.01)
    assert width / height == pytest.approx(size[0] / size[1], rel=0.01)


def test_low_detail_is_scaled_further():
    assert decode(saved(Image.new("L", (2000, 1000))), low_detail=True)[:2] == (512, 256)


def test_a_strip_keeps_a_row():
    assert decoded(saved(Image.new("L", (100_000, 1)))).shape == (1, SCALED_SIDE, 3)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "not a PNG"),
        (saved(solid("RGB", RED), "TIFF"), "not a PNG"),
        (saved(Image.effect_noise((64, 64), 50), "JPEG")[:900], "damaged"),
        (png(20_000, 20_000, 8, 2, b"", 0), "20000 by 20000 pixels > 250,000,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_cause(data, words):
    with pytest.raises(JobError, match=words):
        decode(data)


@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_gives_pixels_or_a_refusal():
    rng, refused = random.Random(0), 0
    for data, _ in list(FILES.values()) * 10:
        damaged = bytearray(data)
        damaged[rng.randrange(len(data) // 2, len(data))] ^= 0xFF
        try:
            assert decoded(bytes(damaged)).size
        except JobError:
            refused += 1
    assert refused
