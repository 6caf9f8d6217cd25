"""All that is known of one data set, and what it means for an alert."""

from dataclasses import dataclass

from stagein.fleet.config import Dataset
from stagein.fleet.status import DatasetStatus
from stagein.node.monitoring.totals import Totals


@dataclass(frozen=True)
class Facts:
    dataset: Dataset
    status: DatasetStatus
    totals: Totals
    sync_due_at: float | None = None  # by its schedules, the first since its last success

    @property
    def is_expected(self) -> bool:
        """False if it was evicted or removed, or is on demand and was never asked for."""
        return not self.status.absent

    @property
    def is_failing(self) -> bool:
        """An eviction ends the failures of the version that it removed."""
        status = self.status
        return bool(status.failing_since) and (self.is_expected or not status.failed_on)

    @property
    def damaged_files(self) -> int:
        """None count while the whole folder has a problem, as when an update replaces it."""
        is_whole = any(found["path"] == "." for found in self.status.problems)
        return 0 if is_whole else self.status.problem_count

    @property
    def last_success(self) -> int | None:
        """A sync by hand counts too, if it published something."""
        times = filter(None, (self.totals.last_success, self.status.published_at))
        return max(times, default=None)
