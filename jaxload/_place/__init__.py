"""Stage 4, place: arrays become `jax.Array`s on their devices, transformed."""
