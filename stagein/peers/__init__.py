"""Staged folders as sources: on a disk, behind `stagein share`, or at the nodes of a fleet."""
