"""The entry points, each a composition of the four stages."""
