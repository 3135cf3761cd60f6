"""JPEG files, decoded only as finely and as far down as a crop needs."""

import re
from typing import Any

import numpy as np

from jaxload._checks import on_first_use

simplejpeg, pillow = on_first_use("simplejpeg", "images"), on_first_use("PIL.Image", "images")

ORIENTATION = 0x0112
_FRAMES = {0xC0, 0xC1, 0xC2}  # baseline, extended and progressive
_CONTEXT = 4  # rows of the result below a pixel that can bear on it, through the upsampling of colour


class Jpeg:
    """What a JPEG's header says.

    Attributes:
        usual: Whether `decode` can take it: whole, of 8 bits, and grey or in three colours.
        turn: Its EXIF orientation.
    """

    def __init__(self, data: bytes) -> None:
        self.data, self.turn, self.usual = data, 1, False
        self._metadata: list[tuple[int, int]] = []
        at, turn = 2, None
        while at + 9 < len(data) and data[at] == 0xFF and (marker := data[at + 1]) != 0xDA:
            end = at + 1 if marker == 0xFF else at + 2 + (data[at + 2] << 8 | data[at + 3])
            if marker in _FRAMES:
                self._height_at = at + 5
                self.height, self.width = data[at + 5] << 8 | data[at + 6], data[at + 7] << 8 | data[at + 8]
                self.usual = data[at + 4] == 8 and data[at + 9] in (1, 3) and self.height > 0 < self.width
            elif 0xE1 <= marker <= 0xED:
                self._metadata.append((at, end))
                turn = turn or (_orientation(data[at + 4 : end]) if marker == 0xE1 else None)
            at = end
        self.turn = turn or 1
        # The decoder would paint the rest of a cut file grey. Within the pixels, these two bytes can only be the end.
        self.usual = self.usual and data[at : at + 2] == b"\xff\xda" and data.rfind(b"\xff\xd9", at) > 0

    def decode(self, shrink: int, rows: int | None) -> np.ndarray:
        """RGB, `shrink` times smaller. Only the first `rows` rows of the result are sure to be there."""
        data, height = self.data, self.height
        if rows is not None and (rows + _CONTEXT) * shrink < height:  # told of a shorter image, the decoder stops early
            height, view = (rows + _CONTEXT) * shrink, memoryview(data)
            data = b"".join([view[: self._height_at], height.to_bytes(2, "big"), view[self._height_at + 2 :]])
        wanted = -(-height // shrink), -(-self.width // shrink)
        smaller = {"min_height": wanted[0], "min_width": wanted[1], "min_factor": shrink} if shrink > 1 else {}
        return simplejpeg.decode_jpeg(data, strict=False, **smaller)

    def without_metadata(self) -> bytes:
        """For a decoder that would refuse good pixels for a mistyped tag."""
        edges = [0, *(edge for span in self._metadata for edge in span), len(self.data)]
        return b"".join(self.data[start:stop] for start, stop in zip(edges[::2], edges[1::2]))


def _orientation(segment: bytes) -> int | None:
    if not segment.startswith(b"Exif\0"):
        found = re.search(rb'tiff:Orientation(?:="|>)([1-8])', segment)
        return found and int(found[1])  # type: ignore[return-value]
    exif = pillow.Exif()
    return orientation_in(lambda: exif.load(segment) or exif)


def orientation_in(exif: Any) -> int | None:
    """The orientation among the tags that `exif()` gives. Damaged tags say nothing of the pixels."""
    try:
        turn = exif().get(ORIENTATION)
    except Exception:
        return None
    return int(turn) if turn in range(1, 9) else None
