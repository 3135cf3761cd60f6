"""Give each photo and its mask the same random crop and flip. The mask's class ids are never blended."""

import copy
import tempfile

import jax
import numpy as np
from PIL import Image, ImageDraw

import jaxload


def crop_both(rng, example):
    twin = copy.deepcopy(rng)  # two generators in one state choose the same part
    return {
        "photo": jaxload.image.random_resized_crop(rng, example["photo"], (64, 64), scale=(0.5, 1)),
        "mask": jaxload.image.random_resized_crop(twin, example["mask"], (64, 64), scale=(0.5, 1), mode="raw"),
    }


with tempfile.TemporaryDirectory() as folder:
    for index in range(32):  # a white disc of class 7 on black
        mask = Image.new("P", (200, 150))
        mask.putpalette([0, 0, 0] * 7 + [255, 255, 255])
        ImageDraw.Draw(mask).circle((40 + 4 * index, 60), 40, fill=7)
        mask.save(f"{folder}/{index:03}.png")
        mask.convert("RGB").save(f"{folder}/{index:03}.jpg")

    data = {"photo": jaxload.from_files(f"{folder}/*.jpg"), "mask": jaxload.from_files(f"{folder}/*.png")}
    batch = next(jaxload.epoch_iter(jax.random.key(0), data, 32, epoch=0, host_transform=crop_both))
    agreeing = ((batch["photo"][..., 0] > 127) == (batch["mask"] == 7)).mean()
    print(f"Classes {np.unique(batch['mask'])}; photo and mask agree on {agreeing:.1%} of the pixels")
