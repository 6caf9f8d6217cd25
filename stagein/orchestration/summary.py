"""The summary of a sync, as a flow run shows it."""

from collections.abc import Iterable

from stagein.errors import SHOWN_IN_A_MESSAGE, ItemsFailed, StageinError
from stagein.reports.markup import markdown_report
from stagein.reports.model import Cell, Report, code, listing
from stagein.staging.job import Job
from stagein.staging.sync import SyncResult
from stagein.units import format_duration, format_size


def sync_summary(job: Job, result: SyncResult) -> str:
    receipt = None if result.error else result.receipt
    facts: dict[str, Cell] = {
        "Node": code(job.options.node),
        "Source": code(job.shown_source),
        "Destination": code(job.destination.root),
        "Items": f"{result.staged:,} staged, {result.cached:,} cached, {result.failed:,} failed",
        "Fetched": f"{format_size(result.bytes_fetched)} in {format_duration(result.seconds)}",
    }
    if receipt:
        facts["Version"] = code(receipt.version)
        facts["Files"] = f"{receipt.files:,}, {format_size(receipt.size)}"
        if receipt.shards:
            facts["Samples"] = f"{receipt.samples:,}"
    if result.pruned:
        facts["Files pruned"] = f"{result.pruned:,}"
    tables = [
        listing("Problems", list(_causes(result.error)), SHOWN_IN_A_MESSAGE),
        listing("Moved out of the way", result.displaced, SHOWN_IN_A_MESSAGE),
    ]
    headline = "Ready" if receipt else "Nothing was published"
    return markdown_report(Report(headline, facts=facts, tables=tables))


def _causes(error: StageinError | None) -> Iterable[str]:
    if isinstance(error, ItemsFailed):
        return dict.fromkeys(map(str, error.failures.values()))
    return [line.strip() for line in str(error).splitlines()] if error else []
