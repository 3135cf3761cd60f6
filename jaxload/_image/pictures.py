"""An encoded image of any format, as upright pixels."""

import io
import struct
from typing import Any, Literal

import numpy as np

from jaxload._checks import on_first_use
from jaxload._faults import DamagedFile
from jaxload._image.jpeg import Jpeg, orientation_in
from jaxload._image.png import SIGNATURE, Png

cv2, pillow = on_first_use("cv2", "images"), on_first_use("PIL.Image", "images")

type Mode = Literal["RGB", "L", "raw"]
type Encoded = bytes | bytearray | memoryview | np.ndarray

MOST_PIXELS = 2**27
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF")
_BITS_PER_SAMPLE = 258


class Picture:
    """An image whose header has been read. `height` and `width` are those of the upright picture."""

    def __init__(self, encoded: Encoded, mode: Mode) -> None:
        if mode not in ("RGB", "L", "raw"):
            raise ValueError(f'mode must be "RGB", "L" or "raw", not {mode!r}.')
        self._data, self._mode = _as_bytes(encoded), mode
        jpeg = Jpeg(self._data) if self._data.startswith(b"\xff\xd8") else None
        png = Png(self._data) if self._data.startswith(SIGNATURE) else None
        if png and png.damaged:
            raise _damaged(ValueError("it fails its checksums or lacks its palette"))
        self._usual = known if (known := jpeg or png) and known.usual and mode != "raw" else None
        if self._usual:
            self.height, self.width = self._usual.height, self._usual.width
        else:
            self._image = _opened(jpeg.without_metadata() if jpeg else self._data)
            self.width, self.height = self._image.size
        if self.height * self.width > MOST_PIXELS:
            raise ValueError(f"The image claims {self.width} × {self.height} pixels, over the limit of {MOST_PIXELS}.")
        if jpeg:
            self._turn = jpeg.turn
        elif (png and not png.may_be_turned) or self._image.format == "TIFF":
            self._turn = 1  # Pillow turns a TIFF itself
        else:
            self._turn = orientation_in(self._image.getexif) or 1
        if self._turn > 4:
            self.height, self.width = self.width, self.height
        self.shrinks = jpeg is not None and mode != "raw"  # whether a smaller picture costs less

    def pixels(self, shrink: int = 1, rows: int | None = None) -> np.ndarray:
        """The picture, `shrink` times smaller if it `shrinks`. Only the first `rows` rows are sure to be there."""
        try:
            if isinstance(self._usual, Jpeg):
                pixels = self._usual.decode(shrink, rows if self._turn < 3 else None)
            else:
                pixels = self._usual.decode() if self._usual else self._through_pillow(shrink)
        except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
            raise error if isinstance(error, _Unscalable) else _damaged(error) from None
        if self._mode == "L" and pixels.ndim == 3:
            pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
        if self._turn == 1:
            return pixels
        pixels = pixels.swapaxes(0, 1) if self._turn > 4 else pixels
        return pixels[:: -1 if self._turn in (3, 4, 7, 8) else 1, :: -1 if self._turn in (2, 3, 6, 7) else 1]

    def _through_pillow(self, shrink: int) -> np.ndarray:
        image = self._image
        if shrink > 1:
            image.draft(None, (max(1, image.width // shrink), max(1, image.height // shrink)))
        bits = self._data[24] if image.format == "PNG" else 16 if image.mode.startswith("I") else 8
        bits = int(np.max(image.tag_v2.get(_BITS_PER_SAMPLE, 1))) if image.format == "TIFF" else bits
        if bits > 8:
            deep = self._deep_pixels()
            if self._mode == "raw":
                return deep
            image = pillow.fromarray(_eight_bits(deep, bits, image.info.get("transparency")))
        if self._mode == "raw":
            return np.array(image)
        if image.has_transparency_data:  # the colours under clear pixels are arbitrary
            image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.array(image if image.mode == "RGB" else image.convert("RGB"))

    def _deep_pixels(self) -> np.ndarray:
        """Values of more than 8 bits. Pillow keeps them only for grey."""
        pixels = np.array(self._image)
        if pixels.ndim == 2:
            return pixels.astype(np.uint16 if self._image.format in ("PNG", "PPM") else pixels.dtype.newbyteorder("="))
        deep = cv2.imdecode(np.frombuffer(self._data, np.uint8), cv2.IMREAD_UNCHANGED)
        if deep is None or deep.shape[:2] != pixels.shape[:2]:
            raise ValueError("its colours have more than 8 bits, in a layout that OpenCV does not read")
        return deep[..., [2, 1, 0, 3][: deep.shape[2]]]


class _Unscalable(ValueError):
    """The stored values are good, but say nothing of how bright they are."""


def _eight_bits(pixels: np.ndarray, bits: int, clear: Any) -> np.ndarray:
    if pixels.dtype != np.uint16:
        raise _Unscalable(f'The pixels are {pixels.dtype} of {bits} bits, with no fixed range. Decode with mode="raw".')
    if 0 < (brightest := pixels[..., :3].max() if pixels.ndim == 3 else pixels.max()) < 2 ** (bits - 8):
        raise _Unscalable(
            f"The pixels have {bits} bits and reach only {brightest}, so the picture would be black. "
            'For the stored values, use jaxload.image.decode with mode="raw".'
        )
    scaled = (pixels >> (bits - 8)).astype(np.uint8)
    if clear is not None:
        scaled[(pixels == clear).reshape(*pixels.shape[:2], -1).all(axis=2)] = 255
    return scaled


def _as_bytes(encoded: Any) -> bytes:
    if isinstance(encoded, bytes | bytearray | memoryview) or (isinstance(encoded, np.ndarray) and encoded.ndim == 1):
        return bytes(encoded)
    hint = ' For a Hugging Face image column, pass its ["bytes"].' * isinstance(encoded, dict)
    raise TypeError(f"An encoded image is the bytes of its file, not {encoded!r:.60}.{hint}")


def _damaged(error: Exception) -> DamagedFile:
    return DamagedFile(f"The image cannot be decoded: {str(error).rstrip('.')}. Remove it, or pass max_bad_rows.")


def _opened(data: bytes, stripped: bool = False) -> Any:
    try:
        image = pillow.open(io.BytesIO(data), formats=_FORMATS if data[4:8] == b"ftyp" else _FORMATS[:-1])
        if image.format == "PNG" and image.width * image.height <= MOST_PIXELS:
            image.load()  # text may follow the pixels
        return image
    except pillow.DecompressionBombError as error:
        raise ValueError(str(error)) from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:
        if data.startswith(SIGNATURE) and not stripped:  # a large colour profile or a damaged comment is no matter
            return _opened(Png(data).without_metadata(), stripped=True)
        unknown = isinstance(error, pillow.UnidentifiedImageError)
        raise _damaged(
            ValueError(f"it is in none of the formats {', '.join(_FORMATS)}") if unknown else error
        ) from None
