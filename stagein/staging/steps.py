"""Steps: the units of a sync that run in parallel, and are retried and cached as Prefect tasks."""

import hashlib
import json
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from typing import Self

from stagein.model import PIECE_BYTES, SMALL_BYTES, Decompress, Item, Untar
from stagein.paths import shortened
from stagein.spool import Keys, Mapped, Subset, sorted_spool
from stagein.staging.job import Job
from stagein.staging.plan import Pending, Plan

# A step costs a Prefect task and a flush, so with many items the small ones go in batches.
MOST_SINGLE_STEPS = 200
BATCH_ITEMS, MOST_BATCH_ITEMS = 250, 2000
ENOUGH_BATCHES = 100  # to keep the most child processes busy to the end; then batches grow
BATCH_BYTES = 32 << 20
_Member = tuple[Item, Pending | None, int]  # the last is its position, if it is pending


class Step:
    """One item, or a batch of small ones. No dataclass, since Prefect would walk its fields."""

    def __init__(self, items: Sequence[Item], cache_key: str, pending: Sequence[Pending]) -> None:
        items = [todo.item for todo in pending] or items  # it is named for what it fetches
        self.verb, self.cache_key = items[0].verb, cache_key
        more = f" and {len(items) - 1} more" if len(items) > 1 else ""
        self.title = f"{self.verb} {shortened(items[0].path)}{more}"
        self.pending = pending  # those of its items that are not here yet
        self.size = sum(todo.item.size or 0 for todo in pending)

    def with_pending(self, pending: Sequence[Pending]) -> Self:
        """For the same items in another kind of list."""
        step = copy(self)
        step.pending = pending
        return step

    @property
    def is_intact(self) -> bool:
        return not self.pending

    def __repr__(self) -> str:
        return f"Step({self.title!r})"


def steps_of(job: Job, plan: Plan) -> Sequence[Step]:
    """Largest first: one file's hash cannot be hurried, so it should start early.

    Of many items, only the pending ones get steps. A step keeps just their positions in the plan.
    """
    scope = [plan.origin.host, plan.origin.created, job.options.node, str(job.destination.root)]

    def stored(batch: list[_Member]) -> tuple[Step, Sequence[int]]:
        items = [item for item, _, _ in batch]
        facts = json.dumps([*scope, *(item.identity for item in items)])
        missing = [todo for _, todo, _ in batch if todo]
        step = Step(items, hashlib.sha256(facts.encode()).hexdigest(), missing)
        return step.with_pending(()), array("I", (at for _, todo, at in batch if todo))

    are_many = len(plan.manifest.items) > MOST_SINGLE_STEPS
    items = ((todo.item, todo) for todo in plan.pending) if are_many else plan.with_pending()
    batch_items = min(MOST_BATCH_ITEMS, max(BATCH_ITEMS, len(plan.pending) // ENOUGH_BATCHES))
    batches = _batches(_groups(plan, items), are_many, batch_items)
    steps = sorted_spool(map(stored, batches), lambda pair: -pair[0].size)
    return Mapped(lambda pair: pair[0].with_pending(Subset(plan.pending, pair[1])), steps)


def _groups(plan: Plan, items: Iterable[tuple[Item, Pending | None]]) -> Iterator[list[_Member]]:
    """Each item, followed by those that are copied from it."""
    pending = plan.pending if plan.has_repeats else ()
    repeats = Keys(todo.same_as.identity if todo.same_as else None for todo in pending)
    position = -1
    for item, todo in items:
        position += todo is not None
        if not (todo and todo.same_as):
            group = [(item, todo, position)]
            for at in repeats.positions(item.identity) if todo else ():
                group.append(((repeat := plan.pending[at]).item, repeat, at))
            yield group


def is_fetched_in_turn(item: Item) -> bool:
    """Whether its batch takes one item at a time, so that peers get each as early as possible."""
    return isinstance(item.sink, Decompress) and SMALL_BYTES < item.sink.size <= PIECE_BYTES


def _batches(
    groups: Iterable[list[_Member]], are_many: bool, batch_items: int
) -> Iterator[list[_Member]]:
    """Plain files over a megabyte stay alone, since a peer gets a batch's only at its end."""
    batches: dict[bool, list[_Member]] = defaultdict(list)
    sizes = Counter[bool]()
    for group in groups:
        item = group[0][0]
        disk_size, in_turn = item.disk_size or 0, is_fetched_in_turn(item)
        is_small = disk_size <= SMALL_BYTES and not isinstance(item.sink, Untar)
        if not (are_many and (is_small or in_turn)):
            yield group
            continue
        batches[in_turn] += group
        sizes[in_turn] += disk_size
        if len(batches[in_turn]) >= batch_items or sizes[in_turn] >= BATCH_BYTES:
            yield batches.pop(in_turn)
            del sizes[in_turn]
    yield from batches.values()
