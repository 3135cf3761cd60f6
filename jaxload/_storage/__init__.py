"""Paths, listings and bytes, local or remote. Nothing here knows what a source is."""
