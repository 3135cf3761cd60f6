"""What rows are read from: the interface, and the sources that are not file formats."""
