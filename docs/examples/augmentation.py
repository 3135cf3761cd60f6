"""Random resized crops and flips. Give it a folder with a subfolder for each class, or it makes one."""

import sys
import tempfile
import time
from pathlib import Path

import cv2
import jax
import numpy as np
from PIL import Image
from sklearn.datasets import load_sample_images

import jaxload

SIDE = 224


def crop_and_flip(rng, example):
    """OpenCV lets go of the GIL, so this runs on every core."""
    image = example["image"]
    area = image.shape[0] * image.shape[1] * rng.uniform(0.08, 1)
    aspect = np.exp(rng.uniform(np.log(3 / 4), np.log(4 / 3)))
    height, width = np.sqrt([area / aspect, area * aspect]).clip(1, image.shape[:2]).astype(int)
    top, left = rng.integers(image.shape[0] - height + 1), rng.integers(image.shape[1] - width + 1)
    crop = image[top : top + height, left : left + width]
    crop = cv2.resize(
        crop, (SIDE, SIDE), interpolation=cv2.INTER_AREA if min(height, width) > 2 * SIDE else cv2.INTER_LINEAR
    )
    return {"image": cv2.flip(crop, 1) if rng.random() < 0.5 else crop, "label": example["label"]}


with tempfile.TemporaryDirectory() as scratch:
    if len(sys.argv) == 1:
        for name, photo in zip(["temple", "flower"], load_sample_images().images):
            Path(scratch, name).mkdir()
            for index in range(128):
                Image.fromarray(photo[:375, index : index + 500]).save(f"{scratch}/{name}/{index}.jpg", quality=90)
    images = jaxload.from_images(sys.argv[1] if len(sys.argv) > 1 else scratch)
    for epoch in range(3):
        start = time.perf_counter()
        for batch in jaxload.epoch_iter(jax.random.key(0), images, 32, epoch=epoch, host_transform=crop_and_flip):
            shape = batch["image"].shape
        print(f"Epoch {epoch}: {len(images) / (time.perf_counter() - start):.0f} images a second, last batch {shape}")
