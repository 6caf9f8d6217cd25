"""Prefect as the tracker: a run posts its offer, and follows the nodes whose offers came before.

The earliest node that lives finds nobody before it, and so it is the one at the origin. No lease
is taken: Prefect's shortest lasts a minute, while a child notices a dead parent in seconds.
"""

import logging
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from stagein.fleet.client import PAGE, ServerError
from stagein.fleet.offers import Offers, PostedOffer
from stagein.fleet.parents import parent_rank
from stagein.peers.tracker import Fault, Wanted
from stagein.runtime.cancellation import sleep

log = logging.getLogger(__name__)

PARENTS = 4  # the one to follow, and those to fall back on
_SETTLE_SECONDS = 0.5  # an offer that was stamped earlier may be committed later
_ANSWER_LASTS_SECONDS = 15.0  # unless a parent fails; a run that waits asks more often
_SILENT_AFTER_SECONDS = 120.0  # a server under load is late to note that a node lives
_STALE_AFTER_SECONDS = 600.0


@dataclass(frozen=True)
class PrefectTracker:
    """The tracker of one data set on one node."""

    offers: Offers
    dataset: str

    def join(self, wanted: Wanted, size: int, is_repair: bool) -> "PrefectSwarm":
        own = None
        if not is_repair:
            with suppress(ServerError):  # `parents` says so
                own = self.offers.post(wanted, self.dataset, is_complete=False)
                sleep(_SETTLE_SECONDS)
        return PrefectSwarm(self.offers, wanted, size, own, self.offers.url_of(self.dataset))


class PrefectSwarm:
    """One run's place in the order. A run without an offer follows only nodes that are complete."""

    def __init__(
        self, offers: Offers, wanted: Wanted, size: int, own: PostedOffer | None, own_url: str
    ) -> None:
        self._offers, self._wanted, self._size, self._own = offers, wanted, size, own
        self._avoided = {own_url}
        self._parents: list[str] = []
        self._ask_at = 0.0

    def parents(self) -> list[str]:
        if time.monotonic() < self._ask_at:
            return self._parents
        try:
            self._parents = self._choose()
        except ServerError as error:
            self._parents = [url for url in self._parents if url not in self._avoided]
            if not self._parents:
                log.warning("%s No peers can be found, so the data comes from the origin.", error)
        self._ask_at = time.monotonic() + _ANSWER_LASTS_SECONDS
        return self._parents

    def report(self, url: str, fault: Fault) -> None:
        self._avoided.add(url)
        self._ask_at = 0.0

    def leave(self, is_complete: bool) -> None:
        with suppress(ServerError):  # the node puts its offers right later
            if self._own:
                (self._offers.complete if is_complete else self._offers.withdraw)(self._own)

    def _choose(self) -> list[str]:
        usable = (
            offer for offer in self._candidates() if offer.url and offer.url not in self._avoided
        )
        while some := list(islice(usable, PARENTS)):
            if urls := [offer.url for offer in self._alive(some) if offer.url]:
                return list(dict.fromkeys(urls))
        return []

    def _candidates(self) -> Iterator[PostedOffer]:
        """Best first. Nodes with the whole manifest follow none with a part, so they come last."""
        offers, wanted = self._offers, self._wanted
        if own := self._own:
            yield from self._before(own)
        else:
            yield from offers.newest_first(wanted, only_complete=True)
        if wanted.part:
            yield from offers.newest_first(replace(wanted, part=""), only_complete=not own)

    def _before(self, own: PostedOffer) -> Iterator[PostedOffer]:
        """The parent that the rank gives, those before it, and then those between it and `own`."""
        offers, wanted = self._offers, self._wanted

        def earlier(found: Iterable[PostedOffer]) -> Iterator[PostedOffer]:
            return (offer for offer in found if (offer.created, offer.id) < (own.created, own.id))

        def is_past_own(offset: int) -> bool:
            return all(offer.created <= own.created for offer in offers.page(wanted, offset, 1))

        # Newer offers come first. Bisecting past them keeps the cost from growing with the fleet.
        newest = offers.page(wanted, 0, PAGE)
        total = len(newest) if len(newest) < PAGE else offers.count(wanted)
        start = PAGE * bisect_left(range(PAGE, total, PAGE), True, key=is_past_own)
        found = enumerate(
            newest if total == len(newest) else offers.newest_first(wanted, start), start
        )
        offset, nearest = next(((at, one) for at, one in found if any(earlier([one]))), (0, None))
        if nearest is None:
            return
        rank = max(1, total - offset)
        if between := rank - 1 - (parent_rank(rank, self._size) or 0):
            yield from earlier(offers.newest_first(wanted, offset + between))
            yield from reversed([nearest, *earlier(one for _, one in islice(found, between - 1))])
        else:
            yield nearest
            yield from earlier(one for _, one in found)

    def _alive(self, some: list[PostedOffer]) -> Iterator[PostedOffer]:
        """Leaves out the offers of nodes that are offline, and removes those of long gone ones."""
        client = self._offers.client
        old = {one.node for one in some if client.clock - one.created > _SILENT_AFTER_SECONDS}
        known = client.nodes(sorted(old)) if old else {}
        for offer in some:
            silent_for = client.clock - offer.created
            if node := known.get(offer.node):
                silent_for = min(silent_for, node.silent_for)
            if offer.node not in old or silent_for <= _SILENT_AFTER_SECONDS:
                yield offer
            elif silent_for > _STALE_AFTER_SECONDS:
                self._offers.withdraw(offer)
