"""The other end of a transfer: writes a folder as a source that `sync` stages."""

from stagein.packing.options import DEFAULT_PART_BYTES
from stagein.packing.packing import PackResult, pack

__all__ = ["DEFAULT_PART_BYTES", "PackResult", "pack"]
