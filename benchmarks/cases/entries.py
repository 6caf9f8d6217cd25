"""How time and memory follow the number of a manifest's entries."""

from benchmarks.cases.growth import counted, tenfold
from benchmarks.lab import Lab
from benchmarks.race import Race


def grow_files(lab: Lab) -> Race:
    """time and memory at 10,000 and at 100,000 files in a manifest"""
    small, large = (counted(lab, lab.inputs.objects, n, "files") for n in (10_000, 100_000))
    return tenfold("Ten times the files in a manifest", small, large)
