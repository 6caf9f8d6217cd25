"""Carries out steps. Its results are records on the disk."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from stagein.destination.durable import ChildDied, disk_errors
from stagein.destination.hidden import location
from stagein.destination.layout import Destination
from stagein.destination.work import Attempt, missing_work
from stagein.errors import ItemsFailed, StageinError
from stagein.model import Item
from stagein.peers.feed import Feed, read_small_files
from stagein.progress import Bar, Progress
from stagein.staging.concurrency import AdaptiveConcurrency
from stagein.staging.plan import Pending
from stagein.staging.steps import Step, is_fetched_in_turn
from stagein.transfer.context import TransferContext
from stagein.transfer.fetch import Fetch, adopt
from stagein.transfer.reuse import LocalParts, copies_in
from stagein.tree import is_folder

# With this many of a batch out of reach in a row, the rest do not each wait to find that out.
MOST_OUT_OF_REACH = 8
MOST_DEATHS = 3

# Has the first try at a batch, and returns what it has committed, as `StepRunner.committed` does.
BatchFetcher = Callable[[Sequence[Pending]], dict[str, Path]]


@dataclass
class StepRunner:
    _destination: Destination
    _context: TransferContext
    _progress: Progress
    _resumes: Callable[[Item], bool]
    _concurrency: AdaptiveConcurrency
    _children: BatchFetcher = lambda pending: {}
    _deaths: int = 0
    committed: dict[str, Path] = field(default_factory=dict)  # each identity's work tree

    def run(self, step: Step) -> None:
        """Stages what is left of the step. Raises ItemsFailed or Cancelled."""
        left = self._uncommitted(step.pending)
        if not left:
            return
        failures: dict[str, StageinError] = {}
        self._context.checkpoint()
        with self._progress.bar(step.title, step.size) as bar:
            if adoptable := [todo for todo in left if todo.adoptable]:
                self._attempt(adoptable, partial(self._adopt, bar), failures)
            left = [todo for todo in self._uncommitted(left) if todo.item.path not in failures]
            self._stage([todo for todo in left if not todo.same_as], bar, failures)
            self._stage([self._from_original(todo) for todo in left if todo.same_as], bar, failures)
        self._context.checkpoint()
        if failures:
            raise ItemsFailed(failures)

    def complete(self, step: Step) -> None:
        """Like `run`. What it committed is then forgotten, since only a retry needs that."""
        self.run(step)
        for todo in step.pending:
            self.committed.pop(todo.item.identity, None)

    def _stage(self, left: list[Pending], bar: Bar, failures: dict[str, StageinError]) -> None:
        parents, small = self._context.parents, {}
        has_peers = bool(left and parents and parents.has_peers())
        if left and self._context.relay and not has_peers:
            self._context.window.feed_peers()
        is_relayed = bool(left and self._context.relay and is_fetched_in_turn(left[0].item))
        if len(left) > 1 and parents and has_peers:
            small = read_small_files(parents, (t.item for t in left if not (t.refusal or t.local)))
        elif len(left) > 1 and not is_relayed:
            with disk_errors(left[0].item.path):
                self.committed.update(self._children([t for t in left if not t.refusal]))
            done = (todo.item for todo in left if todo.item.identity in self.committed)
            self._progress.advance(sum(item.size or 0 for item in done), bar)
            left = self._uncommitted(left)
        if left:
            resumable = len(left) == 1 and self._resumes(left[0].item)
            resumes = left[0].item.identity if resumable else None
            self._attempt(left, partial(self._fetch, bar, small), failures, resumes)

    def _from_original(self, todo: Pending) -> Pending:
        """Points an item at the finished file that has its bytes. If that failed, it is fetched."""
        original = todo.same_as
        tree = self.committed.get(original.identity) if original else None
        local = copies_in(location(tree, original.path), todo.item) if original and tree else {}
        return replace(todo, same_as=None, local=local)

    def _uncommitted(self, pending: Sequence[Pending]) -> list[Pending]:
        return [todo for todo in pending if todo.item.identity not in self.committed]

    def _attempt(
        self,
        pending: Sequence[Pending],
        fetch: Callable[[Attempt, Pending], None],
        failures: dict[str, StageinError],
        resumes: str | None = None,
    ) -> None:
        work, out_of_reach = self._destination.work, list[StageinError]()

        def fetch_one(attempt: Attempt, todo: Pending) -> None:
            if len(latest := out_of_reach.copy()) >= MOST_OUT_OF_REACH:
                failures[todo.item.path] = latest[-1]
                return
            try:
                self._context.checkpoint()
                with disk_errors(todo.item.path):
                    fetch(attempt, todo)
            except StageinError as error:
                failures[todo.item.path] = error
                if isinstance(error, ChildDied):
                    self._count_death()
                elif error.is_transient:
                    out_of_reach.append(error)
            else:
                out_of_reach.clear()

        try:
            with disk_errors(pending[0].item.path), closing(Attempt(work, resumes)) as attempt:
                if len(pending) == 1 or is_fetched_in_turn(pending[0].item):
                    for todo in pending:
                        fetch_one(attempt, todo)
                else:
                    self._concurrency.each(partial(fetch_one, attempt), pending)
                if not attempt.data.exists():  # one cause, whatever each item has made of it
                    failures |= {t.item.path: missing_work(self._destination) for t in pending}
                elif attempt.recorded:
                    self.committed |= dict.fromkeys(attempt.recorded, attempt.commit())
        except StageinError as error:
            for todo in pending:
                failures.setdefault(todo.item.path, error)

    def _count_death(self) -> None:
        """Does without children once they keep dying, or a step could start over for ever."""
        self._deaths += 1
        if self._deaths >= MOST_DEATHS and self._context.processes:
            self._context.processes.is_of_use = False

    def _adopt(self, bar: Bar, attempt: Attempt, todo: Pending) -> None:
        if todo.found and adopt(todo.item, todo.found, self._destination.root, attempt):
            self._progress.advance(todo.found.size, bar)

    def _fetch(
        self, bar: Bar, small: dict[str, memoryview], attempt: Attempt, todo: Pending
    ) -> None:
        def advance(count: int) -> None:
            self._progress.advance(count, bar)
            for folder, error in todo.obstacles if count > 0 else ():
                if is_folder(location(attempt.data, folder)):
                    raise error

        if todo.refusal:
            raise todo.refusal
        context, content = self._context, small.pop(todo.item.identity, None)
        feed = Feed(todo.item, context.parents, context.relay, content)
        Fetch(feed, attempt, context, advance, LocalParts(todo.local)).run()
