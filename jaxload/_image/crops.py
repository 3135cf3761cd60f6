"""Decoding, cropping and resizing in one go, so that no pixel is made only to be thrown away."""

import math
from typing import Any

import numpy as np

from jaxload._checks import checked_int, on_first_use
from jaxload._image.pictures import Encoded, Mode, Picture

cv2 = on_first_use("cv2", "images")

_TRIES = 10


def checked_size(size: Any) -> tuple[int, int]:
    if not isinstance(size, tuple | list) or len(size) != 2:
        raise TypeError(f"size must be (height, width), not {size!r}.")
    return checked_int("size's height", size[0], 1), checked_int("size's width", size[1], 1)


def decode(
    encoded: Encoded, size: tuple[int, int] | None = None, *, fraction: float = 1.0, mode: Mode = "RGB"
) -> np.ndarray:
    """The upright pixels of an image, from the bytes of its file.

    Args:
        encoded: A JPEG, PNG, WebP, BMP, GIF, TIFF, PPM or AVIF file's bytes.
        size: `(height, width)`. The image is scaled to cover that, with antialiasing, and its centre is kept.
        fraction: How much of each side of that centre to keep. 0.875 is the usual crop for evaluation.
        mode: `"RGB"` gives uint8 of shape `(height, width, 3)`, and `"L"` grey of shape `(height, width)`. `"raw"`
            gives the stored values, such as a mask's palette indices or 16 bits, and never blends them.

    Examples:
        >>> from PIL import Image
        >>> Image.new("RGB", (40, 30), "red").save("red.png")
        >>> jaxload.image.decode(pathlib.Path("red.png").read_bytes(), (8, 8))[0, 0]
        array([255,   0,   0], dtype=uint8)
    """
    if not 0 < fraction <= 1 or (size is None and fraction != 1):
        raise ValueError(f"fraction must be above 0 and at most 1, and needs a size; it is {fraction}.")
    picture = Picture(encoded, mode)
    if size is None:
        return np.ascontiguousarray(picture.pixels())
    size = checked_size(size)
    shrink = _shrink(picture, picture.height * fraction / size[0], picture.width * fraction / size[1])
    whole = -(-picture.height // shrink), -(-picture.width // shrink)
    scale = min(whole[0] / size[0], whole[1] / size[1]) * fraction
    height, width = (max(1, round(side * scale)) for side in size)
    top, left = (whole[0] - height) // 2, (whole[1] - width) // 2
    crop = picture.pixels(shrink, top + height)[top : top + height, left : left + width]
    return _resized(crop, size, scale, scale, mode)


def random_resized_crop(
    rng: np.random.Generator,
    encoded: Encoded,
    size: tuple[int, int],
    *,
    scale: tuple[float, float] = (0.08, 1),
    ratio: tuple[float, float] = (3 / 4, 4 / 3),
    flip: bool = True,
    mode: Mode = "RGB",
) -> np.ndarray:
    """A random part of an image, resized with antialiasing. The parts are drawn as torchvision draws them.

    Args:
        rng: The generator that `host_transform` is given. Two in the same state choose the same part.
        encoded: The bytes of the image's file.
        size: The result's `(height, width)`.
        scale: The least and most of the image's area that the part covers.
        ratio: The least and most that its width is of its height.
        flip: Whether to mirror half of the results.
        mode: As for `decode`.

    Examples:
        >>> from PIL import Image
        >>> Image.new("RGB", (40, 30)).save("a.jpg")
        >>> encoded = pathlib.Path("a.jpg").read_bytes()
        >>> jaxload.image.random_resized_crop(np.random.default_rng(0), encoded, (8, 8)).shape
        (8, 8, 3)
    """
    if not isinstance(rng, np.random.Generator):
        raise TypeError(f"rng must be a NumPy Generator, not {rng!r:.60}. host_transform gets one if there is a key.")
    if not (0 < scale[0] <= scale[1] and 0 < ratio[0] <= ratio[1]):
        raise ValueError(f"scale and ratio must each be a positive (least, most), not {scale} and {ratio}.")
    picture, size = Picture(encoded, mode), checked_size(size)
    *draws, down, across, mirror = rng.random(2 * _TRIES + 3).tolist()
    height, width = _random_shape(draws, picture.height, picture.width, scale, ratio)
    if not height:  # no try fitted, so take the centre, at the nearest ratio allowed
        height = min(picture.height, max(1, round(picture.width / ratio[0])))
        width = min(picture.width, max(1, round(picture.height * ratio[1])))
        top, left = (picture.height - height) // 2, (picture.width - width) // 2
    else:
        top, left = int(down * (picture.height - height + 1)), int(across * (picture.width - width + 1))
    shrink = _shrink(picture, height / size[0], width / size[1])
    top, left, bottom, right = ((edge + shrink // 2) // shrink for edge in (top, left, top + height, left + width))
    crop = picture.pixels(shrink, bottom)[top:bottom, left:right]
    result = _resized(crop, size, crop.shape[0] / size[0], crop.shape[1] / size[1], mode)
    if not (flip and mirror < 0.5):
        return result
    return result[:, ::-1].copy() if mode == "raw" else cv2.flip(result, 1)


def _random_shape(draws: list[float], height: int, width: int, scale: Any, ratio: Any) -> tuple[int, int]:
    """The first of a few random shapes that fits in the image, or `(0, 0)`."""
    for for_area, for_ratio in zip(draws[::2], draws[1::2]):
        area = height * width * (scale[0] + for_area * (scale[1] - scale[0]))
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** for_ratio
        shape = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < shape[0] <= height and 0 < shape[1] <= width:
            return shape
    return 0, 0


def _shrink(picture: Picture, *scales: float) -> int:
    """How much smaller the decoder itself can make the picture, and still leave enough pixels."""
    least = min(scales) if picture.shrinks else 1
    return 8 if least >= 8 else 4 if least >= 4 else 2 if least >= 2 else 1


def _resized(crop: np.ndarray, size: tuple[int, int], down: float, across: float, mode: Mode) -> np.ndarray:
    """`down` and `across` are how many pixels of `crop` make one of the result."""
    if crop.shape[:2] == size and max(down, across) <= 1:
        return np.ascontiguousarray(crop)
    if mode == "raw":  # the nearest pixel, for any dtype
        rows, columns = (((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(size, crop.shape))
        return crop[rows[:, None], columns]
    if min(down, across) > 2:
        return cv2.resize(crop, size[::-1], interpolation=cv2.INTER_AREA)
    if max(down, across) > 1:
        (width, sideways), (height, upright) = _blur(across), _blur(down)
        crop = cv2.GaussianBlur(crop, (width, height), sideways, sigmaY=upright)
    return cv2.resize(crop, size[::-1], interpolation=cv2.INTER_LINEAR)


def _blur(scale: float) -> tuple[int, float]:
    """A Gaussian's taps and sigma. With linear interpolation, it is as wide as a triangle over a pixel each way."""
    if scale <= 1:
        return 1, 1.0
    if scale > 2:
        return 2 * math.ceil(scale - 1) + 1, math.sqrt((scale**2 - 1) / 6)
    side = (scale**2 - 1) / 12
    return 3, math.sqrt(0.5 / math.log((1 - 2 * side) / side))
