"""JPEG files into batches of 224 by 224, with no step."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
import tensorflow as tf
from nvidia import dali
from PIL import Image, ImageOps

import jaxload
from bench.data import photos
from bench.harness import DATA, contest, ours
from bench.peers import with_dali, with_grain, with_spdl, with_torch

SIZE = (224, 224)


def random_box(width, height):
    """Left, top, right and bottom, drawn as torchvision's `RandomResizedCrop` draws them."""
    for _ in range(10):
        area, aspect = width * height * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        across, down = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if across <= width and down <= height:
            left, top = random.randint(0, width - across), random.randint(0, height - down)
            return left, top, left + across, top + down
    return 0, 0, width, height


def crop(rng, example):
    return jaxload.image.random_resized_crop(rng, example["image"], SIZE), example["label"]


def random_crops(width, height, n, size=64):
    folder = photos(width, height, n)
    paths = sorted(map(str, folder.glob("*/a.jpg")))
    cv2.setNumThreads(0)  # as is advised beside a loader's own workers

    def by_pillow(row):
        image = Image.open(paths[row]).convert("RGB")
        image = image.crop(random_box(*image.size)).resize(SIZE, Image.BILINEAR)
        return np.array(ImageOps.mirror(image) if random.random() < 0.5 else image), row

    def by_opencv(row):
        image = cv2.imread(paths[row], cv2.IMREAD_COLOR_RGB)
        left, top, right, bottom = random_box(image.shape[1], image.shape[0])
        image = cv2.resize(image[top:bottom, left:right], SIZE, interpolation=cv2.INTER_LINEAR)
        return cv2.flip(image, 1) if random.random() < 0.5 else image, row

    def with_tf(antialias):
        def read(path, row):
            data = tf.io.read_file(path)
            begin, extent, _ = tf.image.sample_distorted_bounding_box(
                tf.image.extract_jpeg_shape(data),
                tf.zeros([0, 0, 4]),
                area_range=(0.08, 1),
                max_attempts=10,
                use_image_if_no_bounding_boxes=True,
            )
            image = tf.io.decode_and_crop_jpeg(data, tf.concat([begin[:2], extent[:2]], 0), channels=3)
            image = tf.cast(tf.image.resize(image, SIZE, antialias=antialias), tf.uint8)
            return tf.image.random_flip_left_right(image), row

        rows = tf.data.Dataset.from_tensor_slices((paths, np.arange(n))).shuffle(n).map(read, tf.data.AUTOTUNE)
        return lambda _: rows.batch(size).prefetch(2).as_numpy_iterator()

    def only_decoding(**options):
        def decode(rows):
            for row in rows:
                simplejpeg.decode_jpeg(Path(paths[row]).read_bytes(), **options)
            return None, rows

        def epoch(_):
            with ThreadPoolExecutor(2) as pool:
                yield from pool.map(decode, np.arange(n).reshape(-1, size))

        return epoch

    def dali_graph():
        data, label = dali.fn.readers.file(files=paths, shuffle_after_epoch=True)
        image = dali.fn.decoders.image_random_crop(data, device="cpu", num_attempts=10)
        return dali.fn.flip(dali.fn.resize(image, size=SIZE), horizontal=dali.fn.random.coin_flip()), label

    loaders = {
        "jaxload": ours(lambda: jaxload.from_images(folder, decode=False), size, host_transform=crop),
        "PyTorch, usual: Pillow, 2 workers": with_torch(by_pillow, n, size, 2),
        "PyTorch, best: OpenCV, no antialiasing": with_torch(by_opencv, n, size, 2),
        "tf.data, usual: antialiased": with_tf(True),
        "tf.data, best: no antialiasing": with_tf(False),
        "Grain, usual: Pillow": with_grain(by_pillow, n, size, None),
        "Grain, best: OpenCV, no antialiasing": with_grain(by_opencv, n, size, 2),
        "SPDL: OpenCV, no antialiasing": with_spdl(by_opencv, n, size),
        "DALI on the CPU": with_dali(dali_graph, n, size, 2),
        "No loader: only decoding each file": only_decoding(),
        "No loader: only its entropy coding": only_decoding(colorspace="GRAY", min_height=1, min_factor=8),
    }
    kilobytes = sum(path.stat().st_size for path in folder.glob("*/a.jpg")) / n / 1e3
    return contest(f"Random crop and flip, {width}×{height}, {kilobytes:.0f} kB", n, loaders, lambda batch: batch[1])


def small():
    return random_crops(500, 375, 1536)


def large():
    return random_crops(1280, 960, 768)


def centres(n=1536, size=64):
    folder = photos(500, 375, n)
    paths = sorted(map(str, folder.glob("*/a.jpg")))

    def by_pillow(row):
        return np.array(ImageOps.fit(Image.open(paths[row]).convert("RGB"), SIZE, Image.BILINEAR)), row

    def dali_graph():
        data, label = dali.fn.readers.file(files=paths, shuffle_after_epoch=True)
        image = dali.fn.resize(dali.fn.decoders.image(data, device="cpu"), resize_shorter=224)
        return dali.fn.crop(image, crop=SIZE), label

    loaders = {
        "jaxload": ours(lambda: jaxload.from_images(folder, SIZE), size),
        "jaxload, through `cache`": ours(lambda: jaxload.cache(jaxload.from_images(folder, SIZE), DATA / "c"), size),
        "PyTorch, usual: Pillow, 2 workers": with_torch(by_pillow, n, size, 2),
        "DALI on the CPU": with_dali(dali_graph, n, size, 2),
    }
    return contest("Centre crop, 500×375", n, loaders, lambda x: x["label"] if isinstance(x, dict) else x[1])


PARTS = small, large, centres
