"""Shards, beside the loaders that read them. The loaders' imports are not timed; stagein's are."""

from dataclasses import replace

from benchmarks.checks import check_catalog, check_json
from benchmarks.lab import Lab, hashing_alone, loader_start_up, loaders, warm
from benchmarks.race import Race, Runner, memory_of, speed_over
from benchmarks.report import has_sha_instructions

WEBDATASET_MEGABYTES = 1500
MDS_MEGABYTES = 2000


def index_tars(lab: Lab) -> Runner:
    data = lab.inputs.shards("webdataset", WEBDATASET_MEGABYTES)
    return lab.index(data, len(data.samples))


def stage_mds(lab: Lab) -> Runner:
    data = lab.inputs.shards("mds", MDS_MEGABYTES)
    runner, samples = lab.sync(data, warm(data), besides=["index.json"]), len(data.samples)

    def check(output: str) -> None:
        runner.check(output)
        check_catalog(lab.dest, samples)

    return replace(runner, check=check)


def index(lab: Lab) -> Race:
    """index 1.5 GB of WebDataset tars, beside counting them with webdataset"""
    data = lab.inputs.shards("webdataset", WEBDATASET_MEGABYTES)
    ours, samples = index_tars(lab), len(data.samples)
    peer = Runner(
        "counting with webdataset",
        loaders("count", data.source),
        check=lambda output: check_json(output, samples=samples),
        writes=False,
        uncounted=loader_start_up,
    )
    title = f"Indexing {lab.gigabytes(WEBDATASET_MEGABYTES)} of WebDataset tars"
    return Race(title, [ours, peer], [speed_over(peer, ours, at_least=5)])


def mds(lab: Lab) -> Race:
    """stage 2 GB of MDS from a folder, beside StreamingDataset.prepare_shard"""
    data = lab.inputs.shards("mds", MDS_MEGABYTES)
    ours, command = stage_mds(lab), loaders("prepare", data.source, lab.dest)
    peer = lab.writer("prepare_shard", command, data.expected, besides=["index.json"])
    peer = replace(peer, uncounted=loader_start_up)
    title = f"Staging {lab.gigabytes(MDS_MEGABYTES)} of MDS"
    floor = hashing_alone(data.source / "index.json")
    figures = [
        speed_over(peer, ours, at_least=1.5 if has_sha_instructions() else 1.2),
        speed_over(peer, floor),
    ]
    return Race(title, [ours, peer, floor], figures)


def documents(lab: Lab) -> Race:
    """the memory it takes to catalog 36 million documents"""
    count = 36_239_772
    ours = lab.index(lab.inputs.documents(count), lab.inputs.scaled(count))
    title = f"Cataloguing {lab.inputs.scaled(count):,} documents"
    return Race(title, [ours], [memory_of(ours, at_most=1000)], runs=1, charted=False)
