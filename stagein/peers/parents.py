"""The peers that one run reads from: whom it asks, when it waits, and whom it gives up."""

import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from stagein.errors import Cancelled, HashMismatch, SourceError, SourceUnavailable, StageinError
from stagein.paths import printable
from stagein.peers.peer import SILENT_SECONDS, SLOWEST_RATE, Peer, open_peer, open_tracked_peer
from stagein.peers.protocol import Full, Lacking, Listing, NotYet, Rotted, Slow, Span
from stagein.peers.tracker import Fault, Swarm
from stagein.runtime.cancellation import POLL_SECONDS, raise_if_cancelled, sleep
from stagein.runtime.retry import retry
from stagein.sources import ReadPolicy, redact
from stagein.sources.failures import TransientError, waiting
from stagein.units import format_size

T = TypeVar("T")
MOST_ROTTED = 4  # pieces, before a peer is given up
_ASK_AGAIN_SECONDS = 3.0  # the tracker, while a parent keeps the run waiting; and a full peer
_REST_SECONDS = 30.0  # of a folder that was named, and has failed
_log = logging.getLogger(__name__)


@dataclass
class NoPeer(Exception):
    """No peer has it. `error` says why, for a run that has no origin to turn to."""

    error: StageinError


class Parents:
    """The staged folders that the user named, and after them those that a tracker gives."""

    def __init__(
        self,
        named: Sequence[str],
        policy: ReadPolicy,
        has_origin: bool = True,
        swarm: Swarm | None = None,
        version: str = "",
    ) -> None:
        self.has_origin = has_origin
        self.received = Counter[str]()  # bytes, by the peer's URL
        self._policy, self._swarm, self._version = policy, swarm, version
        self._mutex, self._asking = threading.Lock(), threading.Lock()
        self._named = [open_peer(url, self._policy_for(url)) for url in named]
        self._tracked: dict[str, Peer] = {}  # all that the tracker has ever given
        self._given: list[Peer] = []
        self._asked_at = -math.inf
        self._is_at_origin = swarm is None
        self._given_up_until: dict[Peer, float] = {}
        self._full_until: dict[Peer, float] = {}
        self._last_bytes_at: dict[str, float] = {}  # by the peer's URL
        self._rotted = Counter[Peer]()
        self._warned: set[tuple[Peer, Fault]] = set()
        self._is_closed = False

    def has_peers(self) -> bool:
        return bool(self._in_order())

    def ask(
        self, subject: str, action: Callable[[Peer], T], skipping: Collection[Peer] = ()
    ) -> tuple[Peer, T]:
        """The first peer that `action` works for, after waiting for one that is getting there."""
        failures: dict[Peer, StageinError] = {}
        asked_at: dict[Peer, float] = {}
        while True:
            raise_if_cancelled()
            if self._is_closed:
                raise Cancelled
            peers = (p for p in self._in_order() if p not in failures and p not in skipping)
            if not (peer := next(peers, None)):
                raise NoPeer(next(iter(failures.values()), None) or self._damaged(subject))
            if (pause := self._full_until.get(peer, 0) - time.monotonic()) > 0:  # so all are
                self._ask_tracker(older_than=1)
                sleep(min(pause, 1))
            asked_at.setdefault(peer, time.monotonic())
            try:
                return peer, self._try(peer, action)
            except NotYet:
                if self._has_stalled(peer, asked_at[peer]):
                    self._warn(peer, "slow", "is still fetching, and has sent nothing for a while.")
                    self._give_up(peer, "slow")
                self._ask_tracker(older_than=_ASK_AGAIN_SECONDS)
            except Full:
                self._full_until[peer] = time.monotonic() + _ASK_AGAIN_SECONDS
            except (Lacking, Rotted, Slow, SourceError) as error:
                failures[peer] = self._note_failure(peer, subject, error)

    def listing(
        self, identity: str, subject: str, scratch: Path, skipping: Collection[Peer] = ()
    ) -> tuple[Peer, Listing]:
        def read(peer: Peer) -> Listing:
            listing = Listing(peer.lines(f"listing/{identity}", scratch))
            if gone := next((one for one in listing.members() if one.mode is None), None):
                listing.close()
                raise Lacking(gone.entry.path, (self._version,))
            return listing

        return self.ask(subject, read, skipping)

    def spans(self, spans: Sequence[Span]) -> list[memoryview | NoPeer]:
        """Reads them in one request, and then one by one any that this did not bring."""
        contents: Sequence[memoryview | None] = [None] * len(spans)
        rotted: list[Peer] = []
        with suppress(NoPeer):
            if len(spans) > 1:
                peer, contents = self.ask(spans[0].path, lambda peer: peer.spans(spans))
                rotted = [peer] if self.has_origin else []  # else it gets a second try
                for span, content in zip(spans, contents, strict=True):
                    if content is None:
                        self.blame(peer, span.path)

        def alone(span: Span, peer: Peer) -> memoryview:
            if (content := peer.spans([span])[0]) is None:
                raise Rotted
            return content

        results: list[memoryview | NoPeer] = []
        for span, content in zip(spans, contents, strict=True):
            try:
                results.append(content or self.ask(span.path, partial(alone, span), rotted)[1])
            except NoPeer as nobody:
                results.append(nobody)
                if not self.has_origin:
                    return results + [nobody] * (len(spans) - len(results))
        return results

    def blame(self, peer: Peer, subject: str) -> None:
        """Notes wrong bytes. The peer goes last from now on, and in the end is given up."""
        with self._mutex:
            self._rotted[peer] += 1
        advice = "Run `stagein audit --repair` there."
        self._warn(peer, "rotted", f"sent wrong bytes of {printable(subject)}. {advice}")
        if self._rotted[peer] >= MOST_ROTTED:
            self._give_up(peer, "rotted")

    def close(self) -> None:
        self._is_closed = True
        for peer in (*self._named, *self._tracked.values()):
            peer.close()

    def _try(self, peer: Peer, action: Callable[[Peer], T]) -> T:
        """Tries twice if the first failure was quick, or if there is nowhere else to go."""
        began = time.monotonic()

        def may_pass(error: Exception) -> bool:
            if isinstance(error, Rotted):
                return not self.has_origin
            return isinstance(error, TransientError) and time.monotonic() - began < SILENT_SECONDS

        return retry(lambda: action(peer), [POLL_SECONDS], may_pass)

    def _has_stalled(self, peer: Peer, asked_at: float) -> bool:
        """Whether to leave a named folder for the origin. Its run may be waiting for this one."""
        since = max(asked_at, self._last_bytes_at.get(peer.url, asked_at))
        is_silent = time.monotonic() - since > self._policy.stall_timeout
        return is_silent and self.has_origin and peer in self._named

    def _note_failure(self, peer: Peer, subject: str, error: Exception) -> StageinError:
        if isinstance(error, Lacking):
            if peer not in self._named and self._version not in error.versions:
                self._warn(peer, "stale", "neither has this version nor is fetching it.")
                self._give_up(peer, "stale")
            return SourceError(
                f"{peer.url} no longer has {printable(error.what or subject)} as it was staged. "
                "If it was updated there, run the command again. If a job changed it or it is "
                "damaged, give the manifest as SOURCE, and that folder with --from."
            )
        if isinstance(error, Rotted):
            self.blame(peer, subject)
            return self._damaged(subject)
        if isinstance(error, Slow):
            self._warn(peer, "slow", f"sends under {format_size(SLOWEST_RATE)} a second.")
            self._give_up(peer, "slow")
            return self._damaged(subject)
        assert isinstance(error, SourceError)
        self._warn(peer, "dead", f"failed: {str(error).rstrip('.')}.")
        self._give_up(peer, "dead")
        if not isinstance(error, TransientError):
            return error
        advice = "Check the network and the share, then run the command again to resume."
        unavailable = SourceUnavailable(f"{peer.url} is out of reach: {error}. {advice}")
        return waiting(error.max_wait, unavailable)

    def _damaged(self, subject: str) -> HashMismatch:
        return HashMismatch(
            f"{printable(subject)} is damaged at {', '.join(peer.url for peer in self._named)}. "
            "Run `stagein audit --repair` there, or name another copy with --from."
        )

    def _warn(self, peer: Peer, fault: Fault, what: str) -> None:
        with self._mutex:
            is_news = (peer, fault) not in self._warned
            self._warned.add((peer, fault))
        if is_news and (self.has_origin or self._named[1:]):  # or else the error says it
            _log.warning("The peer %s %s Others are used in its place.", peer.url, what)

    def _give_up(self, peer: Peer, fault: Fault) -> None:
        if peer in self._named:
            self._given_up_until[peer] = time.monotonic() + _REST_SECONDS * self.has_origin
            return
        with self._asking:
            if self._swarm and not self._is_closed and peer not in self._given_up_until:
                self._swarm.report(next(u for u, p in self._tracked.items() if p is peer), fault)
            self._given_up_until[peer] = math.inf

    def _in_order(self) -> list[Peer]:
        """Those that are not given up. With none of the tracker's left, it is asked for more."""
        while not (self._is_at_origin or any(map(self._is_usable, self._given))):
            raise_if_cancelled()
            if not self._ask_tracker(older_than=1):
                sleep(POLL_SECONDS)
        now = time.monotonic()
        usable = filter(self._is_usable, (*self._named, *self._given))
        return sorted(usable, key=lambda p: (self._full_until.get(p, 0) > now, self._rotted[p]))

    def _is_usable(self, peer: Peer) -> bool:
        return self._given_up_until.get(peer, 0) <= time.monotonic()

    def _ask_tracker(self, older_than: float) -> bool:
        """Returns whether it was asked, which it is not while another thread does."""
        if not (self._swarm and self._asking.acquire(blocking=False)):
            return False
        try:
            if self._is_closed:
                raise Cancelled
            if self._is_at_origin or time.monotonic() - self._asked_at < older_than:
                return False
            urls = self._swarm.parents()
            for url in (url for url in urls if url not in self._tracked):
                self._tracked[url] = open_tracked_peer(url, self._policy_for(url))
            self._given = [self._tracked[url] for url in urls]
            self._is_at_origin, self._asked_at = not urls, time.monotonic()
            return True
        finally:
            self._asking.release()

    def _policy_for(self, url: str) -> ReadPolicy:
        shown = redact(url)

        def on_bytes(count: int) -> None:
            with self._mutex:
                self.received[shown] += count
                self._last_bytes_at[shown] = time.monotonic()
            self._policy.on_bytes(count)

        return replace(self._policy, on_bytes=on_bytes)
