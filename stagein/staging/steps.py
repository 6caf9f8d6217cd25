"""Steps: the units of a sync that run in parallel, and are retried and cached as Prefect tasks."""

import hashlib
import json
from collections.abc import Iterator, Sequence

from stagein.model import SMALL_BYTES, Item, Untar
from stagein.paths import shortened
from stagein.staging.job import Job
from stagein.staging.plan import Pending, Plan

# A step costs a Prefect task and a flush, so with many items the small ones go in batches.
MOST_SINGLE_STEPS = 200
BATCH_ITEMS = 250
BATCH_BYTES = 32 << 20


class Step:
    """One item, or a batch of small ones. No dataclass, since Prefect would walk its fields."""

    def __init__(self, items: Sequence[Item], cache_key: str, pending: Sequence[Pending]) -> None:
        items = [todo.item for todo in pending] or items  # it is named for what it fetches
        self.verb, self.cache_key = items[0].verb, cache_key
        more = f" and {len(items) - 1} more" if len(items) > 1 else ""
        self.title = f"{self.verb} {shortened(items[0].path)}{more}"
        self.pending = pending  # those of its items that are not here yet

    @property
    def is_intact(self) -> bool:
        return not self.pending

    @property
    def size(self) -> int:
        return sum(todo.item.size or 0 for todo in self.pending)

    def __repr__(self) -> str:
        return f"Step({self.title!r})"


def steps_of(job: Job, plan: Plan) -> list[Step]:
    """Largest first: one file's hash cannot be hurried, so it should start early."""
    pending = {todo.item.path: todo for todo in plan.pending}
    scope = [plan.origin.host, plan.origin.created, job.options.node, str(job.destination.root)]
    repeats: dict[str, list[Item]] = {}  # they share the step of the item that they are copied from
    for todo in plan.pending:
        if todo.same_as:
            repeats.setdefault(todo.same_as.identity, []).append(todo.item)
    copied = {item.path for items in repeats.values() for item in items}
    steps = []
    for batch in _batches([item for item in plan.manifest.items if item.path not in copied]):
        items = batch + [repeat for item in batch for repeat in repeats.get(item.identity, ())]
        facts = json.dumps([*scope, *(item.identity for item in items)])
        missing = [pending[item.path] for item in items if item.path in pending]
        steps.append(Step(items, hashlib.sha256(facts.encode()).hexdigest(), missing))
    return sorted(steps, key=lambda step: -step.size)


def _batches(items: Sequence[Item]) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        small = (item.disk_size or 0) <= SMALL_BYTES and not isinstance(item.sink, Untar)
        if not small or len(items) <= MOST_SINGLE_STEPS:
            yield [item]
            continue
        batch.append(item)
        size += item.disk_size or 0
        if len(batch) == BATCH_ITEMS or size >= BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
