"""The other end of a transfer: writes a folder as a source that `sync` stages."""

from stagein.packing.packing import PackResult, pack

__all__ = ["PackResult", "pack"]
