"""What a plan and a finished sync say, for the terminal and for a flow run alike."""

from collections.abc import Sequence
from pathlib import Path

from stagein.errors import SHOWN_IN_A_MESSAGE
from stagein.reports.model import Cell, Report, Table, Tone, code, listing, size
from stagein.spool import Subset
from stagein.staging.changes import Change
from stagein.staging.preview import Preview
from stagein.staging.sync import SyncResult
from stagein.units import counted, format_duration, format_size

_MOST_PLANNED = 100  # of each action; the JSON has them all


def plan_report(seen: Preview) -> Report:
    def shown(count: int | None) -> str:
        unknown = "not in the manifest; give DEST to ask the source"
        return unknown if count is None else format_size(count)

    free = "" if seen.free_bytes is None else f" ({format_size(seen.free_bytes)} free)"
    changes = {
        action: Subset(
            seen.changes, (n for n, one in enumerate(seen.changes) if one.action == action)
        )
        for action in ("add", "replace", "delete")
    }
    staged, deleted = len(changes["add"]) + len(changes["replace"]), len(changes["delete"])
    steps = f"{counted(staged, 'item')} to stage" + f", {seen.cached:,} cached" * bool(seen.cached)
    steps += f", {counted(deleted, 'file')} to delete" * bool(deleted)
    figures = {
        "Manifest": f"{seen.kind}, from {seen.host}, created {seen.created}",
        **({"Version": seen.version} if seen.version else {}),
        **({"Steps": steps} if seen.changes or seen.cached else {}),
        "To fetch": shown(seen.bytes_to_fetch),
        "Peak disk": shown(seen.peak_disk_bytes) + free,
        **({} if seen.samples is None else {"Samples": f"{seen.samples:,}"}),
    }
    tables = [changes_table(action.capitalize(), listed) for action, listed in changes.items()]
    tables.append(listing("A sync would fail", seen.warnings, SHOWN_IN_A_MESSAGE))
    tone: Tone = "bad" if seen.warnings else "neutral"
    return Report("Dry run: nothing was changed", tone, "", seen.notes, figures, tables=tables)


def sync_report(root: Path, result: SyncResult) -> Report:
    failed = f", {result.failed:,} failed" if result.failed else ""
    items = f"{counted(result.staged, 'item')} staged, {result.cached:,} cached{failed}"
    fetched = f"{format_size(result.bytes_fetched)} in {format_duration(result.seconds)}"
    said: list[Cell] = [f"{items}. Fetched {fetched}."]
    if result.peers:
        places = [f"{format_size(count)} from {url}" for url, count in result.peers.items()]
        rest = format_size(result.bytes_fetched - result.bytes_from_peers)
        said.append(f"Of that, {', '.join(places)}, and {rest} from the origin.")
    if result.pruned:
        said.append(f"Pruned {counted(result.pruned, 'file')}.")
    if result.left_over:
        left = counted(result.left_over, "file")
        said.append(f"Set aside {left} that this version lacks; --prune deletes those.")
    more = max(0, result.staged + result.failed - len(result.changes))
    tables = [
        changes_table("To fetch" if result.error else "Fetched", result.changes, more),
        listing("Moved to .stagein/displaced/", result.displaced, SHOWN_IN_A_MESSAGE),
    ]
    if result.error or not (receipt := result.receipt):
        kept = " Finished work is kept for the next run." if root.is_dir() else ""
        has_first = result.receipt and result.receipt.origin.is_first
        headline = "Only the first part is published" if has_first else "Nothing was published"
        said.append(f"{headline}.{kept}")
        return Report(headline, "bad", paragraphs=said, tables=tables)
    holding = [counted(receipt.files, "file"), format_size(receipt.size)]
    holding += [counted(receipt.samples, "sample")] if receipt.shards else []
    if result.unproven:
        said.append(f"The source has no hash for {counted(result.unproven, 'file')}.")
    said.append([code(root), f"is ready: version {receipt.version}, {', '.join(holding)}."])
    return Report("Ready", "good", paragraphs=said, tables=tables)


def changes_table(title: str, changes: Sequence[Change], more: int = 0) -> Table:
    rows: list[list[Cell]] = [
        [code(one.path), "" if one.size is None else size(one.size), one.reason]
        for one in changes[:_MOST_PLANNED]
    ]
    return Table(("Name", "Size", "Why"), rows, title, left_out=len(changes) - len(rows) + more)
