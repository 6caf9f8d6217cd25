"""Shard formats: how each one is recognised, checked, counted and indexed.

Each format is a subclass of `interface.Format`, and one line of `registry.py`. The code in
`stagein.shards` knows no format, and does this with all of them:

    for each format, in the registry's order:
        shards += format.find(the files that no earlier format has taken)
    for each shard:
        scan = format.scan(shard)            # its count, or DataError
        catalog += format.rows(shard, scan)
    for each format:
        write format.indexes(its shards)     # what its loader needs

An idle sync imports every format, so each imports pyarrow and numpy only where it calls them.
"""
