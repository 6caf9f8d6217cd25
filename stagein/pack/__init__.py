"""The other end of a transfer: writes a folder as a source that `sync` stages."""

from stagein.pack.packing import DEFAULT_PART_BYTES, PackResult, pack

__all__ = ["DEFAULT_PART_BYTES", "PackResult", "pack"]
