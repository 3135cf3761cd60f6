"""PNG files. Most are plain, and OpenCV decodes those with none of the Python that Pillow runs for each."""

import contextlib
import io
import zlib

import numpy as np

from jaxload._checks import on_first_use

cv2, pillow = on_first_use("cv2", "images"), on_first_use("PIL.Image", "images")

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND", b"eXIf"}  # the chunks that bear on them
_TEXT = {b"tEXt", b"zTXt", b"iTXt"}
_TURNING_TEXT = b"Raw profile type exif\0", b"XML:com.adobe.xmp\0"
_GREY, _RGB = b"\x08\x00", b"\x08\x02"  # bits and colour type
_PALETTE = b"\x03"


class Png:
    """What a PNG's chunks say.

    Attributes:
        usual: Whether `decode` can take it: whole, upright, opaque, of 8 bits, and grey or RGB.
        may_be_turned: Whether it has tags, among which may be an orientation.
        damaged: Whether its pixels fail their checksums or lack their palette. Pillow may then return wrong ones.
    """

    def __init__(self, data: bytes) -> None:
        view, at, kinds = memoryview(data), len(SIGNATURE), set[bytes]()
        self._kept, self.may_be_turned, self.damaged = [view[:at]], False, False
        while at < len(data) and b"IEND" not in kinds:
            kind, end = data[at + 4 : at + 8], at + 12 + int.from_bytes(data[at : at + 4])
            if kind in _PIXELS:
                self._kept.append(view[at:end])
                kinds.add(kind)
                if kind not in (b"IEND", b"eXIf") and end <= len(data):
                    self.damaged |= zlib.crc32(view[at + 4 : end - 4]) != int.from_bytes(view[end - 4 : end])
            self.may_be_turned |= kind == b"eXIf" or (kind in _TEXT and data.startswith(_TURNING_TEXT, at + 8))
            at = end
        self.damaged |= data[25:26] == _PALETTE and b"PLTE" not in kinds
        self.width, self.height = int.from_bytes(data[16:20]), int.from_bytes(data[20:24])
        plain = kinds == {b"IHDR", b"IDAT", b"IEND"} and data[12:16] == b"IHDR" and data[24:26] in (_GREY, _RGB)
        self.usual = plain and not self.may_be_turned and self.height > 0 < self.width

    def decode(self) -> np.ndarray:
        """RGB. Where OpenCV gives up, as on a side of over a million pixels, Pillow reads the file or says why not."""
        data, pixels = self.without_metadata(), None
        with contextlib.suppress(cv2.error):
            pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        return np.array(pillow.open(io.BytesIO(data), formats=["PNG"]).convert("RGB")) if pixels is None else pixels

    def without_metadata(self) -> bytes:
        """For a decoder that would complain of a colour profile or a damaged comment."""
        return b"".join(self._kept)
