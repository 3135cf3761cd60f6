"""One small file for each format, over two helpers: `records` (ranges of bytes) and `tables` (chunks of Arrow)."""
