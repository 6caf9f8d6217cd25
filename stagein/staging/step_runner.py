"""Carries out steps. Its results are records on the disk."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from stagein.destination.collisions import in_the_way
from stagein.destination.durable import disk_errors
from stagein.destination.layout import Destination
from stagein.destination.work import Attempt
from stagein.errors import ItemsFailed, StageinError
from stagein.model import Item
from stagein.progress import Bar, Progress
from stagein.staging.concurrency import AdaptiveConcurrency
from stagein.staging.plan import Pending
from stagein.staging.steps import Step
from stagein.transfer.adopt import adopt
from stagein.transfer.fetch import Fetch
from stagein.transfer.stream import TransferContext

# With this many of a batch out of reach in a row, the rest do not each wait to find that out.
MOST_OUT_OF_REACH = 8

# Has the first try at a batch, and returns the identities that it has committed.
BatchFetcher = Callable[[Sequence[Pending]], set[str]]


class StepRunner:
    def __init__(
        self,
        destination: Destination,
        context: TransferContext,
        progress: Progress,
        resumes: Callable[[Item], bool],
        children: BatchFetcher = lambda pending: set(),
    ) -> None:
        self._destination, self._context, self._progress = destination, context, progress
        self._resumes, self._children, self._concurrency = resumes, children, AdaptiveConcurrency()
        self.committed: set[str] = set()

    def run(self, step: Step) -> None:
        """Raises ItemsFailed or Cancelled. Run again, it does only what is left."""
        left = self._uncommitted(step.pending)
        if not left:
            return
        failures: dict[str, StageinError] = {}
        self._context.checkpoint()
        with self._progress.bar(step.title, step.size) as bar:
            if adoptable := [todo for todo in left if todo.adoptable]:
                self._attempt(adoptable, partial(self._adopt, bar), failures)
            left = [todo for todo in self._uncommitted(left) if todo.item.path not in failures]
            if len(left) > 1:
                left = self._left_by_children(left, bar)
            if left:
                resumable = len(left) == 1 and self._resumes(left[0].item)
                resumes = left[0].item.identity if resumable else None
                self._attempt(left, partial(self._fetch, bar), failures, resumes)
        self._context.checkpoint()
        if failures:
            raise ItemsFailed(failures)

    def _uncommitted(self, pending: Sequence[Pending]) -> list[Pending]:
        return [todo for todo in pending if todo.item.identity not in self.committed]

    def _left_by_children(self, batch: list[Pending], bar: Bar) -> list[Pending]:
        with disk_errors(batch[0].item.path):
            fetched = self._children([todo for todo in batch if not todo.refusal])
        self.committed.update(fetched)
        size = sum(todo.item.size or 0 for todo in batch if todo.item.identity in fetched)
        self._progress.advance(size, bar)
        return self._uncommitted(batch)

    def _attempt(
        self,
        pending: Sequence[Pending],
        fetch: Callable[[Attempt, Pending], None],
        failures: dict[str, StageinError],
        resumes: str | None = None,
    ) -> None:
        out_of_reach: list[StageinError] = []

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
                if error.is_transient:
                    out_of_reach.append(error)
            else:
                out_of_reach.clear()

        try:
            with disk_errors(pending[0].item.path), self._committing(resumes) as attempt:
                if len(pending) == 1:
                    fetch_one(attempt, pending[0])
                else:
                    self._concurrency.each(partial(fetch_one, attempt), pending)
        except StageinError as error:
            for todo in pending:
                failures.setdefault(todo.item.path, error)

    @contextmanager
    def _committing(self, resumes: str | None) -> Iterator[Attempt]:
        attempt = Attempt(self._destination.work, resumes)
        try:
            yield attempt
            if attempt.recorded:
                attempt.commit()
                self.committed.update(attempt.recorded)
        finally:
            attempt.close()

    def _adopt(self, bar: Bar, attempt: Attempt, todo: Pending) -> None:
        def on_bytes(count: int) -> None:
            self._context.checkpoint()
            self._progress.advance(count, bar)

        root = self._destination.root
        if adopt(todo.item, root, attempt, on_bytes) is False and todo.foreign:
            raise in_the_way(root, [todo.item.path])

    def _fetch(self, bar: Bar, attempt: Attempt, todo: Pending) -> None:
        if todo.refusal:
            raise todo.refusal
        Fetch(todo.item, attempt, self._context, partial(self._progress.advance, bar=bar)).run()
