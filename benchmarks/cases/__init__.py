"""Each case sets up a race. Its docstring is its line in `--help`."""

from benchmarks.cases import entries, fleet, growth, scaling, shards, staging, tarballs, upkeep

CASES = {
    case.__name__.replace("_", "-"): case
    for case in (
        staging.minio,
        staging.nginx,
        staging.slow_link,
        tarballs.tarball,
        staging.objects,
        staging.prefix,
        staging.embedded,
        shards.index,
        shards.mds,
        shards.documents,
        upkeep.audit,
        upkeep.idle,
        growth.grow_bytes,
        entries.grow_files,
        tarballs.grow_members,
        upkeep.grow_pack,
        scaling.cores,
        scaling.lock,
        fleet.peers,
        fleet.peers_mds,
        fleet.tracker,
    )
}
