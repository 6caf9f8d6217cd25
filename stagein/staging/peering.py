"""A run's dealings with peers: what it offers them, whom it follows, and what came from whom."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from operator import attrgetter

from stagein.destination.receipt import Origin
from stagein.model import Manifest
from stagein.peers.offer import Announcement, Relay, announcing
from stagein.peers.parents import Parents
from stagein.peers.staged import StagedManifest
from stagein.peers.tracker import Swarm, Wanted, current_tracker
from stagein.sources import ReadPolicy
from stagein.spool import Mapped
from stagein.staging.job import Job
from stagein.staging.plan import Plan


@dataclass(frozen=True)
class NamedFolders:
    """The staged folders that SOURCE and --from name. It is small, for another process."""

    urls: Sequence[str] = ()
    has_origin: bool = True

    @classmethod
    def of(cls, manifest: Manifest) -> "NamedFolders":
        if isinstance(manifest, StagedManifest):
            return cls(tuple(manifest.folders), manifest.receipt is None)
        return cls()

    def parents(self, policy: ReadPolicy, swarm: Swarm | None = None, version: str = "") -> Parents:
        return Parents(self.urls, policy, self.has_origin, swarm, version)


class Peering:
    """Made where the run is, since the tracker travels in the context."""

    def __init__(self) -> None:
        self._tracker = current_tracker()
        self._counts: list[Counter[str]] = []
        self.is_complete = False  # set before the block of `following` ends, for the tracker

    @property
    def received(self) -> dict[str, int]:
        """The bytes from each peer."""
        return dict(sum(self._counts, Counter()))

    def count(self, received: Counter[str]) -> None:
        """Adds bytes by peer to `received`, with any that this counter gains later."""
        self._counts.append(received)

    @contextmanager
    def following(
        self, manifest: Manifest, origin: Origin, size: int, policy: ReadPolicy, is_repair: bool
    ) -> Iterator[Parents | None]:
        """Yields None if there is nobody but the origin."""
        wanted, named = Wanted.of(origin), NamedFolders.of(manifest)
        with ExitStack() as stack:
            swarm = self._tracker.join(wanted, size, is_repair) if self._tracker else None
            if swarm:
                stack.callback(lambda: swarm.leave(self.is_complete))
            if not (swarm or named.urls):
                yield None
                return
            yield stack.enter_context(self._counted(named.parents(policy, swarm, wanted.version)))

    def reading(self, manifest: Manifest, policy: ReadPolicy) -> "closing[Parents]":
        """The named folders alone."""
        return self._counted(NamedFolders.of(manifest).parents(policy))

    @contextmanager
    def fetching(
        self, job: Job, plan: Plan, policy: ReadPolicy
    ) -> Iterator[tuple[Parents | None, Relay | None]]:
        """Announces the plan's items before it joins, so that a child's first request waits."""
        identities = Mapped[str](attrgetter("item.identity"), plan.pending)
        with announcing(job.destination, Announcement(Wanted.of(plan.origin).version, identities)):
            if job.options.dask is not None:  # its workers know no tracker
                yield None, None
                return
            spared = job.options.min_free + plan.disk_needed
            relay = Relay(job.destination, spared) if self._tracker else None
            size = plan.bytes_to_fetch
            with self.following(plan.manifest, plan.origin, size, policy, False) as parents:
                yield parents, relay

    def _counted(self, parents: Parents) -> "closing[Parents]":
        self.count(parents.received)
        return closing(parents)
