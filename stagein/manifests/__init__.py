"""One reader for each kind of manifest: bytes in, items out."""
