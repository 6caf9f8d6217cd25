"""The one-pass data path: the stream of an item, its hashes and its sinks."""
