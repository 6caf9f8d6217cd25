"""The summary of a sync, as a flow run shows it."""

from collections.abc import Iterable

from stagein.audit.markup import markdown_code
from stagein.errors import SHOWN_IN_A_MESSAGE, ItemsFailed, StageinError
from stagein.staging.job import Job
from stagein.staging.sync import SyncResult
from stagein.units import format_duration, format_size


def text(words: object) -> str:
    """A code span, in which no name can become a link, an image or a tag."""
    return markdown_code(str(words))


def sync_summary(job: Job, result: SyncResult) -> str:
    receipt = None if result.error else result.receipt
    facts = {
        "Node": text(job.options.node),
        "Source": text(job.shown_source),
        "Destination": text(job.destination.root),
        "Items": f"{result.staged:,} staged, {result.cached:,} cached, {result.failed:,} failed",
        "Fetched": f"{format_size(result.bytes_fetched)} in {format_duration(result.seconds)}",
    }
    if receipt:
        facts["Version"] = text(receipt.version)
        facts["Files"] = f"{receipt.files:,}, {format_size(receipt.size)}"
        if receipt.shards:
            facts["Samples"] = f"{receipt.samples:,}"
    if result.pruned:
        facts["Files pruned"] = f"{result.pruned:,}"
    lines = ["# Ready" if receipt else "# Nothing was published", ""]
    lines += [f"- **{name}:** {value}" for name, value in facts.items()]
    lines += _section("Problems", _causes(result.error))
    lines += _section("Moved out of the way", result.displaced)
    return "\n".join(lines) + "\n"


def _causes(error: StageinError | None) -> Iterable[str]:
    if isinstance(error, ItemsFailed):
        return dict.fromkeys(map(str, error.failures.values()))
    return [line.strip() for line in str(error).splitlines()] if error else []


def _section(heading: str, entries: Iterable[str]) -> list[str]:
    listed = list(entries)
    lines = [f"- {text(entry)}" for entry in listed[:SHOWN_IN_A_MESSAGE]]
    if len(listed) > len(lines):
        lines.append(f"- and {len(listed) - len(lines):,} more")
    return ["", f"## {heading}", "", *lines] if lines else []
