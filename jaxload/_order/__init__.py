"""Stage 1, order: a key, an epoch and positions give row ids. Integers only."""
