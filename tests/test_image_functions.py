"""`jaxload.image`, and images from any source."""

import io
import struct
import tracemalloc

import cv2
import numpy as np
import pyarrow as pa
import pytest
from helpers import flat
from PIL import Image, ImageOps, PngImagePlugin
from scipy import stats
from sklearn.datasets import load_sample_images

import jaxload
from jaxload._image.jpeg import Jpeg
from jaxload.image import decode, random_resized_crop

PHOTO = load_sample_images().images[0]


def encoded(image, kind="JPEG", **options):
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def apart(pixels, other):
    return np.abs(pixels - np.asarray(other, float)).mean()


@pytest.mark.parametrize("options", [{}, {"subsampling": 0}, {"progressive": True}, {"restart_marker_rows": 1}])
@pytest.mark.parametrize("size", [(30, 20), (64, 64), (101, 150), (224, 224)])
def test_stopping_below_the_crop_changes_no_pixel(monkeypatch, options, size):
    data = encoded(PHOTO[:419, :611], **options)
    assert apart(decode(data), opened(data)) < 0.1

    def crops():
        return [
            decode(data, size, fraction=0.5),
            *(random_resized_crop(np.random.default_rng(i), data, size) for i in range(9)),
        ]

    quick = crops()
    monkeypatch.setattr("jaxload._image.jpeg._CONTEXT", 10**6)
    np.testing.assert_array_equal(quick, crops())


@pytest.mark.parametrize("sampling", ["411", "420", "422", "440", "444"])
def test_stopping_at_any_row_changes_none_above_it(sampling):
    noise = np.random.default_rng(0).integers(0, 256, (151, 45, 3), np.uint8)
    options = [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")]
    jpeg = Jpeg(cv2.imencode(".jpg", noise, options)[1].tobytes())
    for shrink in 1, 2, 4, 8:
        whole = jpeg.decode(shrink, None)
        assert len(jpeg.decode(shrink, 1)) < len(whole)
        for rows in range(1, len(whole)):
            np.testing.assert_array_equal(jpeg.decode(shrink, rows)[:rows], whole[:rows])


def test_the_usual_crop_for_evaluation():
    expected = ImageOps.fit(opened(data := encoded(PHOTO, quality=95)), (256, 256), Image.BILINEAR).crop(
        (16, 16, 240, 240)
    )
    assert apart(decode(data, (224, 224), fraction=0.875), expected) < 4
    assert apart(decode(data, (224, 224), fraction=0.875, mode="L"), expected.convert("L")) < 4


def torchvision_box(rng, height, width):
    """As the manual of RandomResizedCrop describes it."""
    for _ in range(10):
        area, aspect = height * width * rng.uniform(0.08, 1), np.exp(rng.uniform(*np.log([3 / 4, 4 / 3])))
        h, w = round(np.sqrt(area / aspect)), round(np.sqrt(area * aspect))
        if 0 < h <= height and 0 < w <= width:
            return rng.integers(height - h + 1), rng.integers(width - w + 1), h, w
    w = round(height * 4 / 3)
    return 0, (width - w) // 2, height, w


@pytest.mark.parametrize("width", [40, 200])
def test_crops_have_torchvisions_distribution(width):
    data, rng = (
        encoded(np.uint8(np.dstack([*np.mgrid[:30, :width], np.zeros((30, width))])), "PNG"),
        np.random.default_rng(0),
    )
    crops = np.array([random_resized_crop(rng, data, (64, 64), mode="raw")[::63, ::63, :2] for _ in range(1500)], int)
    low, high = crops.min(axis=(1, 2)), crops.max(axis=(1, 2))
    expected = np.array([torchvision_box(rng, 30, width) for _ in range(1500)])
    assert stats.ks_2samp(np.hstack([low, high - low + 1]), expected).pvalue.min() > 1e-3
    assert 0.45 < (crops[:, 0, 0, 1] > crops[:, 0, 1, 1]).mean() < 0.55


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("size", [(24, 24), (60, 40), (100, 100), (160, 160)])
def test_crops_are_antialiased(kind, size):
    noise = encoded(np.random.default_rng(0).integers(0, 256, (240, 240), np.uint8), kind, quality=100)
    crop = random_resized_crop(np.random.default_rng(0), noise, size, scale=(1, 1), ratio=(1, 1))
    soft, hard = (np.std(opened(noise).resize(size[::-1], how)) for how in (Image.BILINEAR, Image.BOX))
    assert 0.85 * soft < crop.std() < 1.1 * hard


def test_a_mask_keeps_its_indices_and_follows_its_image():
    labels = np.uint8(np.kron(np.arange(12).reshape(3, 4), np.ones((100, 100))) * 20)
    (mask := Image.fromarray(labels)).putpalette([7] * 768)
    np.testing.assert_array_equal(decode(encoded(mask, "PNG"), mode="raw"), labels)
    for seed in range(5):
        grey = random_resized_crop(np.random.default_rng(seed), encoded(labels, quality=99), (64, 64), mode="L")
        raw = random_resized_crop(np.random.default_rng(seed), encoded(mask, "PNG"), (64, 64), mode="raw")
        assert set(raw.flat) <= set(labels.flat) and apart(grey, raw) < 2


def tiff_of_12_bits():
    tags = {256: 2, 257: 1, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 1, 279: 3}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    return b"II*\0\x0c\0\0\0" + b"\xff\xf8\x00\0" + struct.pack("<H", len(tags)) + entries + bytes(4)


def test_deep_pixels():
    assert decode(tiff_of_12_bits(), mode="L").tolist() == [[255, 128]]
    assert decode(tiff_of_12_bits(), mode="raw").tolist() == [[4095, 2048]]
    clear = encoded(np.uint16([[0, 2**15]]), "PNG", transparency=0)
    assert decode(clear, mode="L").tolist() == [[255, 128]]
    for dim in np.uint16([[0, 250]]), np.uint16([[[1, 2, 250]]]):
        data = cv2.imencode(".png", dim[..., ::-1] if dim.ndim == 3 else dim)[1].tobytes()
        np.testing.assert_array_equal(decode(data, mode="raw"), dim, strict=True)
        with pytest.raises(ValueError, match='mode="raw"'):
            decode(data)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_rotated_jpeg_whose_resolution_is_text(mode):
    tags = [(0x0112, 3, 1, b"\6\0\0\0"), (0x011A, 2, 3, b"72\0\0"), (0x0128, 3, 1, b"\2\0\0\0")]
    exif = b"Exif\0\0II*\0\x08\0\0\0\3\0" + b"".join(struct.pack("<HHI4s", *tag) for tag in tags) + bytes(4)
    assert apart(decode(encoded(Image.fromarray(PHOTO).convert(mode), exif=exif, quality=95)), np.rot90(PHOTO, -1)) < 4


@pytest.mark.parametrize("turn", [1, 3, 6])
@pytest.mark.parametrize("kind", ["TIFF", "WEBP"])
def test_other_formats_are_turned_once(kind, turn):
    (exif := Image.Exif())[0x0112] = turn
    data, upright = (
        encoded(PHOTO[:40, :60], kind, exif=exif, lossless=True),
        np.rot90(PHOTO[:40, :60], {1: 0, 3: 2, 6: -1}[turn]),
    )
    np.testing.assert_array_equal(decode(data), upright)
    np.testing.assert_array_equal(decode(data, upright.shape[:2]), upright)


def test_a_png_with_a_large_profile_or_comment():
    (info := PngImagePlugin.PngInfo()).add_text("Comment", "x" * 2**21, zip=True)
    for options in {"icc_profile": bytes(1_300_000)}, {"pnginfo": info}:
        np.testing.assert_array_equal(decode(encoded(PHOTO[:9], "PNG", **options)), PHOTO[:9])


@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_a_png_is_what_pillow_reads_whatever_its_other_chunks(mode, capfd):
    image, info = Image.fromarray(PHOTO[:200, :300]).convert(mode), PngImagePlugin.PngInfo()
    info.add(b"gAMA", struct.pack(">I", 100_000))
    animated = {"save_all": True, "append_images": [ImageOps.invert(image)]}
    for options in {}, {"pnginfo": info}, {"icc_profile": b"no profile"}, animated:
        data = encoded(image, "PNG", **options) + b"after the end"
        np.testing.assert_array_equal(decode(data), image.convert("RGB"))
        np.testing.assert_array_equal(decode(data, mode="L"), cv2.cvtColor(decode(data), cv2.COLOR_RGB2GRAY))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
def test_a_png_with_a_flipped_bit_is_refused_or_right(mode):
    image = Image.fromarray(PHOTO[:6, :6]).convert(mode)
    data, refused = encoded(image, "PNG"), 0
    for place in range(len(data)):
        try:
            pixels = decode(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        except ValueError:
            refused += 1
        else:
            np.testing.assert_array_equal(pixels, image.convert("RGB"), f"byte {place}")
    assert refused > len(data) // 2


def test_a_png_that_is_too_wide_for_opencv():
    pixels = np.resize(PHOTO, (1, 2**20 + 1, 3))
    np.testing.assert_array_equal(decode(encoded(pixels, "PNG", compress_level=0)), pixels)


@pytest.mark.parametrize("compressed", [False, True])
def test_a_png_is_turned_by_its_xmp(compressed):
    (info := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", '<x tiff:Orientation="6"/>', zip=compressed)
    np.testing.assert_array_equal(decode(encoded(PHOTO[:4, :6], "PNG", pnginfo=info)), np.rot90(PHOTO[:4, :6], -1))


def test_bad_arguments():
    with pytest.raises(TypeError, match=r'\["bytes"\]'):
        decode({"bytes": b"", "path": None})
    with pytest.raises(TypeError, match="if there is a key"):
        random_resized_crop(None, b"", (8, 8))
    for options in {"mode": "rgb"}, {"fraction": 0.5}, {"size": (8, 8), "fraction": 2}:
        with pytest.raises(ValueError, match="mode|fraction"):
            decode(encoded(PHOTO), **options)


def test_images_from_any_source(tmp_path):
    (tmp_path / "a").mkdir()
    files = [encoded(PHOTO[:, index:]) for index in range(3)]
    for index, data in enumerate(files):
        (tmp_path / f"a/{index}.jpg").write_bytes(data)
    expected = jaxload.from_images(tmp_path, (32, 32))[:]["image"]
    table = jaxload.from_arrow(pa.table({"image": [{"bytes": data, "path": None} for data in files]}))
    for source in (
        table["image"]["bytes"],
        jaxload.from_files(tmp_path / "a"),
        jaxload.from_images(tmp_path, decode=False)["image"],
    ):
        np.testing.assert_array_equal(jaxload.map_rows(source, lambda data: decode(data, (32, 32)))[:], expected)


def test_only_the_rows_being_worked_on_are_held_at_full_size(key, tmp_path):
    (tmp_path / "a").mkdir()
    data = encoded(np.zeros((1000, 1000, 3), np.uint8))
    for index in range(32):
        (tmp_path / f"a/{index}.jpg").write_bytes(data)
    images = jaxload.from_images(tmp_path)["image"]
    for source in (
        images,
        jaxload.split_rows(key, jaxload.concat([images] * 2), [0.5, 0.5])[0],
        jaxload.from_rows(images, ragged=True),
    ):
        tracemalloc.start()
        flat(jaxload.epoch_iter(key, source, 32, epoch=0, threads=2, host_transform=lambda _, image: image[:8, :8]))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 8 * 3e6
