import io
import struct
import zlib

import numpy as np
import pytest
from helpers import flat
from PIL import Image, ImageOps

import jaxload


def picture(width=96, height=64):
    y, x = np.mgrid[0 : 1 : height * 1j, 0 : 1 : width * 1j]
    return Image.fromarray(np.uint8(np.stack([x, y, 1 - x * y], -1) * 255))


def saved(root, image, name="cat/a.jpg", **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    image.save(root / name, **options)
    return root


def assert_looks_like(pixels, image, within=4):
    assert pixels.dtype == np.uint8 and pixels.shape == (image.height, image.width, 3)
    assert np.abs(pixels - np.asarray(image.convert("RGB"), float)).mean() < within


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        ("RGB", "JPEG"),
        ("L", "JPEG"),
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("LA", "PNG"),
        ("P", "PNG"),
        ("1", "PNG"),
        ("P", "GIF"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("RGB", "AVIF"),
        ("RGB", "PPM"),
        ("RGB", "TIFF"),
    ],
)
def test_every_mode_under_a_jpeg_name(tmp_path, mode, kind):
    image = picture().convert(mode)
    assert_looks_like(jaxload.from_images(saved(tmp_path, image, "cat/a.JPEG", format=kind))[0]["image"], image)


def test_sixteen_bits_and_transparency(tmp_path):
    grey = picture().convert("L")
    saved(tmp_path, Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), "a/deep.png")
    saved(tmp_path, Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "b/clear.png")
    deep, clear = jaxload.from_images(tmp_path)[:]["image"]
    assert_looks_like(deep, grey, 1)
    assert (clear == 255).all()


@pytest.mark.parametrize("turn", range(1, 9))
@pytest.mark.parametrize("name", ["cat/a.jpg", "cat/a.png"])
def test_exif_rotation(tmp_path, turn, name):
    exif = Image.Exif()
    exif[0x0112] = turn
    upright = ImageOps.exif_transpose(Image.open(saved(tmp_path, picture(), name, exif=exif) / name))
    assert_looks_like(jaxload.from_images(tmp_path)[0]["image"], upright)
    assert_looks_like(jaxload.from_images(tmp_path, (30, 12))[0]["image"], ImageOps.fit(upright, (12, 30)), 5)


@pytest.mark.parametrize("side", [20, 64, 80, 107, 127, 130, 300, 1000])
def test_resizing_covers_crops_and_antialiases(tmp_path, side):
    saved(tmp_path, picture(side * 2, side), "a/smooth.png")
    saved(tmp_path, Image.fromarray(np.random.default_rng(0).integers(0, 256, (side, side), np.uint8)), "b/noise.png")
    smooth, noise = jaxload.from_images(tmp_path, (64, 64))[:]["image"]
    assert_looks_like(smooth, ImageOps.fit(picture(side * 2, side), (64, 64)), 1.5)
    # Without antialiasing, noise keeps its strength however far it is shrunk.
    original = Image.open(tmp_path / "b/noise.png")
    soft, hard = (np.std(original.resize((64, 64), kind)) for kind in (Image.BILINEAR, Image.BOX))
    assert 0.9 * soft < noise.std() < 1.1 * (soft if side < 128 else hard)


def test_classes(tmp_path):
    for name in (
        "train/b/1.png",
        "train/a/deep/2.png",
        "train/c/1.png",
        "train/.ipynb_checkpoints/1.png",
        "train/a/._2.png",
        "test/c/1.png",
    ):
        saved(tmp_path, picture(4, 4), name)
    (tmp_path / "train/a/Thumbs.db").touch()
    train = jaxload.from_images(tmp_path / "train", (2, 2))
    assert train.classes == ["a", "b", "c"]
    assert flat(jaxload.epoch_iter(None, train, 2, shuffle=False))["label"].tolist() == [0, 1, 2]
    assert jaxload.from_images(tmp_path / "test", classes=train.classes)[0]["label"] == 2
    with pytest.raises(ValueError, match="class 'c'"):
        jaxload.from_images(tmp_path / "test", classes=["a", "b"])
    with pytest.raises(ValueError, match="no class's folder"):
        jaxload.from_images(tmp_path / "test/c")
    with pytest.raises(FileNotFoundError, match="absent"):
        jaxload.from_images(tmp_path / "absent")


def encoded(kind):
    stream = io.BytesIO()
    picture(300, 200).save(stream, kind)
    return stream.getvalue()


def claiming(side):
    png, fields = encoded("PNG"), b"IHDR" + struct.pack(">II5B", side, side, 8, 2, 0, 0, 0)
    return png[:12] + fields + struct.pack(">I", zlib.crc32(fields)) + png[33:]


@pytest.mark.parametrize(
    "data",
    [encoded("JPEG")[:2000], encoded("PNG")[:500], b"", b"<html>", claiming(12_000), claiming(10**6)],
    ids=["cut jpeg", "cut png", "empty", "html", "large", "huge"],
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_bad_image_is_named(tmp_path, data):
    (saved(tmp_path, picture()) / "cat/bad.jpg").write_bytes(data)
    with pytest.raises(ValueError, match=r"bad\.jpg"):
        list(jaxload.epoch_iter(None, jaxload.from_images(tmp_path, (150, 150)), 2, shuffle=False))


@pytest.mark.parametrize("name", ["cat/a.jpg", "cat/a.png"])
def test_damaged_exif_does_not_lose_the_picture(tmp_path, name):
    saved(tmp_path, picture(), name, dpi=(72, 72), exif=b"Exif\0\0garbagegarbage")
    assert_looks_like(jaxload.from_images(tmp_path)[0]["image"], picture())


@pytest.mark.parametrize("mode", "IF")
def test_pixels_of_32_bits_are_refused(tmp_path, mode):
    with pytest.raises(ValueError, match=r"a\.tif.*32 bits"):
        jaxload.from_images(saved(tmp_path, picture().convert(mode), "cat/a.tif"))[0]


def test_images_of_one_width_can_be_padded(tmp_path):
    saved(saved(tmp_path, picture(height=5), "cat/a.png"), picture(height=7), "cat/b.png")
    padded = jaxload.pad(jaxload.from_images(tmp_path), {"image": 8})[:]["image"]
    assert padded.shape == (2, 8, 96, 3) and padded.any(axis=(2, 3)).sum(axis=1).tolist() == [5, 7]
