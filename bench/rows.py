"""Datasets for worker processes. This module imports little, so that every loader's workers start quickly."""

import numpy as np


class Slow:
    """About half a millisecond of Python for each row."""

    def __init__(self, n):
        self.n = n

    def __len__(self):
        return self.n

    def __getitem__(self, row):
        total = 0
        for value in range(16_000):
            total += value * row
        return np.full(64, total % 1000, np.float32), row


class Quick(Slow):
    def __getitem__(self, row):
        return np.full((224, 224, 3), row % 256, np.uint8), row


class Lookup(Slow):
    def __init__(self, array):
        self.n, self.array = len(array), array

    def __getitem__(self, row):
        return self.array[row]
