"""A folder of images for each class."""

import io
import math
import struct
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxload._arrays import Tree
from jaxload._buffers import empty
from jaxload._checks import optional, whole
from jaxload._pace import QUICK_TURN
from jaxload._read.files import Storage, blaming, is_url, normal, shown
from jaxload._read.source import Source, objects
from jaxload._threads import CORES, parallel

_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".png",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".avif",
)
_UNREADABLE = (".heic", ".heif", ".jxl", ".jp2")  # listed, so that they give an error and are not passed over
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
MOST_PIXELS = 2**27
_ORIENTATION = 0x0112


class Images(Source):
    bulk = lends = False

    def __init__(self, storage: Storage, root: str, size: tuple[int, int] | None, classes: Sequence[str] | None):
        self._storage, self._root, self._size = storage, root.rstrip("/"), size
        self._names = storage.below(root, _SUFFIXES + _UNREADABLE)
        if not self._names:
            raise FileNotFoundError(f"{shown(root)} holds no images. Pass a folder with a subfolder for each class.")
        if loose := [name for name in self._names if "/" not in name]:
            raise ValueError(f"{shown(root)}/{loose[0]} is in no class's folder. Move it into a subfolder.")
        folders = [name.partition("/")[0] for name in self._names]
        self.classes: list[str] = sorted(set(folders)) if classes is None else list(classes)
        label = {name: index for index, name in enumerate(self.classes)}
        if len(label) < len(self.classes):
            raise ValueError(f"classes must name each class once, not {self.classes}.")
        if unknown := sorted(set(folders) - label.keys()):
            raise ValueError(f"{shown(root)} has the class {unknown[0]!r}, which is not in classes. Add or remove it.")
        self._labels = np.array([label[folder] for folder in folders], np.int32)

    def __len__(self) -> int:
        return len(self._names)

    def take(self, rows: np.ndarray) -> Tree:
        ids = rows.tolist()
        images = empty((len(ids), *self._size, 3), np.dtype(np.uint8)) if self._size else objects(ids)

        def fill(indices: range) -> None:
            for index in indices:
                path = f"{self._root}/{self._names[ids[index]]}"
                data = self._storage.at(path).read(path)
                with blaming(shown(path)):
                    image = decode(data, self._size)
                    images[index] = cover(image, self._size) if self._size else image

        if is_url(self._root):
            rest, threads = range(len(ids)), max(CORES, 32)
        else:  # a small image is mostly Python, which threads would slow down
            start = time.thread_time()
            fill(range(len(ids))[:1])
            rest, threads = range(1, len(ids)), CORES if time.thread_time() - start > QUICK_TURN else 1
        parallel(fill, [rest[lane::threads] for lane in range(min(threads, len(rest)))], threads)
        return {"image": images, "label": self._labels[rows]}


def decode(data: bytes, size: tuple[int, int] | None) -> np.ndarray:
    """Upright RGB. A JPEG may come at a half, quarter or eighth of its size, if that still covers `size`."""
    cv2, pillow = optional("cv2", "images"), optional("PIL.Image", "images")
    try:
        image = pillow.open(io.BytesIO(data), formats=_FORMATS if data[4:8] == b"ftyp" else _FORMATS[:-1])
    except pillow.UnidentifiedImageError:
        raise ValueError(f"it is not an image in one of the formats {', '.join(_FORMATS)}") from None
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it claims {image.width} × {image.height} pixels, over the limit of {MOST_PIXELS}")
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        raise ValueError("its pixels have 32 bits, with no fixed range to scale to bytes")
    try:
        turn = image.getexif().get(_ORIENTATION, 1)
    except (SyntaxError, struct.error):  # damaged EXIF says nothing of the pixels
        turn = 1
    if image.format in ("JPEG", "MPO"):
        height, width = (size or (image.height, image.width))[:: -1 if size and turn in (5, 6, 7, 8) else 1]
        # OpenCV is faster and lets go of the GIL, but it would paint a cut-off JPEG grey. Pillow takes the odd cases.
        whole_size = min(image.height // height, image.width // width) < 2
        if whole_size and turn == 1 and image.mode in ("RGB", "L") and data.endswith(b"\xff\xd9"):
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_IGNORE_ORIENTATION)
            if pixels is not None:
                return pixels
        image.draft(None, (width, height))
    if turn != 1:
        optional("PIL.ImageOps", "images").exif_transpose(image, in_place=True)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = pillow.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # the colours under clear pixels are arbitrary
        image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def cover(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Scale to cover `size`, with antialiasing, and keep the centre."""
    cv2 = optional("cv2", "images")
    scale = min(image.shape[0] / size[0], image.shape[1] / size[1])
    height, width = (max(1, round(side * scale)) for side in size)
    top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
    image = image[top : top + height, left : left + width]
    if scale > 2:
        return cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA)
    if scale > 1:
        # Blur until, with the interpolation, the filter is as wide as a triangle over one output pixel each way.
        side = (scale**2 - 1) / 12
        image = cv2.GaussianBlur(image, (3, 3), math.sqrt(0.5 / math.log((1 - 2 * side) / side)))
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)


def from_images(
    root: Any,
    size: tuple[int, int] | None = None,
    classes: Sequence[str] | None = None,
    *,
    storage_options: dict[str, Any] | None = None,
) -> Images:
    """Read `{"image", "label"}` from a folder with a subfolder for each class. `.classes` names the labels.

    Images are upright RGB uint8. `size=(height, width)` scales each to cover that and keeps the centre; without it
    they are ragged.

    Examples:
        >>> from PIL import Image
        >>> pathlib.Path("pets/cat").mkdir(parents=True)
        >>> Image.new("L", (40, 30)).save("pets/cat/tom.png")
        >>> pets = jaxload.from_images("pets", size=(8, 8))
        >>> pets.classes, pets[0]["image"].shape
        (['cat'], (8, 8, 3))
    """
    optional("cv2", "images"), optional("PIL.Image", "images")
    if size is not None:
        if not isinstance(size, tuple | list) or len(size) != 2:
            raise TypeError(f"size must be (height, width), not {size!r}.")
        size = whole("size's height", size[0], 1), whole("size's width", size[1], 1)
    return Images(Storage(storage_options), normal(root), size, classes)
