"""Computing data once, into plain `.npy` files. docs/cache.md gives the layouts."""
