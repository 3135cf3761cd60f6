"""A folder of images for each class."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxload._arrays import Tree
from jaxload._checks import optional
from jaxload._formats.files import FileBytes
from jaxload._hints import Hints
from jaxload._image import crops
from jaxload._source.arrays import Array
from jaxload._source.computed import MapRows
from jaxload._source.data import Data
from jaxload._source.reader import Reader
from jaxload._source.spec import LeafSpec
from jaxload._storage.listing import Listing, Storage
from jaxload._storage.paths import PathLike, normal, shown

_SUFFIXES = ".jpg .jpeg .jpe .jfif .png .bmp .gif .webp .tif .tiff .ppm .pgm .avif".split()  # noqa: SIM905
_UNREADABLE = [".heic", ".heif", ".jxl", ".jp2"]  # listed, so that they give an error and are not passed over


class Images(Data):
    """What `from_images` returns: a source of `{"image", "label"}`.

    Attributes:
        classes: The name of each label.
    """

    def __init__(self, images: Reader, labels: np.ndarray, classes: list[str]) -> None:
        super().__init__(jax.tree.structure({"image": 0, "label": 0}), [images, Array(labels)])
        self.classes = classes


class _Decoded(MapRows):
    """Decodes each file. An error names the file, since an image's bytes do not know it."""

    def __init__(self, files: Reader, size: tuple[int, int] | None) -> None:
        super().__init__(files, functools.partial(crops.decode, size=size), not size, "from_images")
        self._size = size

    @functools.cached_property
    def spec(self) -> Tree:
        if self._size:
            return LeafSpec((*self._size, 3), np.dtype(np.uint8))
        return dataclasses.replace(super().spec, shape=(None, None, 3))  # `pad` needs the first image's width

    def blame(self, error: Exception, row: int) -> Exception:
        return type(error)(f"{self.origin(row)}: {error}") if isinstance(error, ValueError) else error

    def examples(self, rows: np.ndarray, hints: Hints) -> Tree:
        return self.results(rows, hints)  # they are fresh, and fit the spec

    def facts(self, start: int, stop: int) -> Any:
        return [self.spec]


def from_images(
    root: PathLike,
    size: tuple[int, int] | None = None,
    classes: Sequence[str] | None = None,
    *,
    decode: bool = True,
    storage_options: dict[str, Any] | None = None,
) -> Images:
    """Read `{"image", "label"}` from a folder with a subfolder for each class. `.classes` names the labels.

    Images are upright RGB uint8. `size=(height, width)` scales each to cover that and keeps the centre; without it
    they are ragged. With `decode=False` an image is its file's bytes, for the functions of `jaxload.image`.

    Examples:
        >>> from PIL import Image
        >>> pathlib.Path("pets/cat").mkdir(parents=True)
        >>> Image.new("L", (40, 30)).save("pets/cat/tom.png")
        >>> pets = jaxload.from_images("pets", size=(8, 8))
        >>> pets.classes, pets[0]["image"].shape
        (['cat'], (8, 8, 3))
    """
    if decode:
        optional("cv2", "images"), optional("PIL.Image", "images"), optional("simplejpeg", "images")
    elif size is not None:
        raise ValueError("size is for decoded images. With decode=False, pass it to jaxload.image.decode instead.")
    storage, folder = Storage(storage_options), normal(root).rstrip("/")
    names = storage.below(folder, _SUFFIXES + _UNREADABLE)
    if not names:
        raise FileNotFoundError(f"{shown(folder)} holds no images. Pass a folder with a subfolder for each class.")
    if loose := [name for name in names if "/" not in name]:
        raise ValueError(
            f"{shown(folder)}/{loose[0]} is in no class's folder. Move it into a subfolder; or for a flat folder, use "
            "map_rows(from_files(...), jaxload.image.decode)."
        )
    folders = [name.partition("/")[0] for name in names]
    known = sorted(set(folders)) if classes is None else list(classes)
    if len(label := {name: index for index, name in enumerate(known)}) < len(known):
        raise ValueError(f"classes must name each class once, not {known}.")
    if unknown := sorted(set(folders) - label.keys()):
        raise ValueError(f"{shown(folder)} has the class {unknown[0]!r}, which is not in classes. Add or remove it.")
    files = FileBytes(storage, Listing([f"{folder}/{name}" for name in names], f"{folder}/"))
    images = _Decoded(files, None if size is None else crops.checked_size(size)) if decode else files
    return Images(images, np.array([label[name] for name in folders], np.int32), known)
