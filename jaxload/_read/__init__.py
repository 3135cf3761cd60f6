"""Stage 3, read: a source and row ids give NumPy arrays. Nothing here knows of keys or shardings."""
