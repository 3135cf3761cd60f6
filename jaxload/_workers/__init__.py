"""Running functions in worker processes."""
