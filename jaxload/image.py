"""Images from the bytes of any source. These functions let go of the GIL, so they run on every core."""

from jaxload._image.crops import decode, random_resized_crop

__all__ = ["decode", "random_resized_crop"]
