"""Compressed streams and the one tar reader."""
