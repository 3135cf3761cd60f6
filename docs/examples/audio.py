"""Take a random second from each FLAC file with soundfile, and compute its spectrum on the device."""

import io
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import soundfile

import jaxload

RATE = 16_000


def random_second(rng, example):
    """Only that second is decoded. A shorter clip is padded with silence."""
    with soundfile.SoundFile(io.BytesIO(example["audio"])) as clip:
        clip.seek(rng.integers(max(0, clip.frames - RATE) + 1))
        return {**example, "audio": clip.read(RATE, dtype="int16", fill_value=0)}


def spectrum(key, example):
    noisy = example["audio"] / 2**15 + 0.01 * jax.random.normal(key, (RATE,))
    return jnp.abs(jnp.fft.rfft(noisy)), example["pitch"]


with tempfile.TemporaryDirectory() as folder:
    pitches = 200 + 10 * np.arange(32)
    for index, pitch in enumerate(pitches):  # tones of half a second to four seconds
        seconds = np.arange(RATE // 2 + index * 1800) / RATE
        soundfile.write(f"{folder}/{index:03}.flac", 0.5 * np.sin(2 * np.pi * pitch * seconds), RATE)

    data = {"audio": jaxload.from_files(f"{folder}/*.flac"), "pitch": pitches}
    batches = jaxload.epoch_iter(jax.random.key(0), data, 8, epoch=0, host_transform=random_second, transform=spectrum)
    found = sum(int((spectra.argmax(-1) == pitch).sum()) for spectra, pitch in batches)
    print(f"The loudest frequency is the pitch in {found}/{len(pitches)} clips")
