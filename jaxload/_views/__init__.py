"""Sources made of other sources. They copy nothing until they are read."""
