"""A node's part in feeding the others: its server, and its offers of what it holds."""

import socket
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from stagein.destination.receipt import read_receipt
from stagein.errors import StageinError
from stagein.fleet.config import Config
from stagein.fleet.offers import Offers
from stagein.fleet.status import STAGING, DatasetStatus
from stagein.node.connection import ServerConnection
from stagein.peers.tracker import Wanted

_RENEW_SECONDS = 300.0  # other nodes remove the offers of one that was silent for long
_RETRY_SECONDS = 10.0


@contextmanager
def serving_peers(config: Config) -> Iterator[str | None]:
    """Serves the node's data sets if its config says so. Yields the URL that peers are given."""
    if not (share := config.share):
        yield None
        return
    from stagein.peers.server import ShareOptions, serving

    destinations = {name: dataset.job.destination for name, dataset in config.datasets.items()}
    options = ShareOptions(
        listen=share.listen, limit_rate=share.rate, certificate=share.certificate, key=share.key
    )
    with serving(destinations, options) as url:
        bound = urlsplit(url)
        by_name = f"{bound.scheme}://{socket.gethostname()}:{bound.port}"
        yield share.url or (by_name if bound.hostname in ("0.0.0.0", "::") else url)


class OfferKeeper:
    """Keeps the node's offers true to its disk. A run posts the offer of what it fetches."""

    def __init__(
        self,
        config: Config,
        offers: Offers,
        server: ServerConnection,
        statuses: Callable[[], Mapping[str, DatasetStatus]],
    ) -> None:
        self._config, self._offers, self._server = config, offers, server
        self._statuses = statuses
        self._kept_for: object = None
        self._due_at = 0.0

    def keep(self) -> None:
        """Asks the server only after a change, and otherwise every few minutes."""
        state = self._server.registrations, self._statuses()
        if self._server.is_up and (state != self._kept_for or time.monotonic() > self._due_at):
            self._kept_for, self._due_at = state, time.monotonic() + _RETRY_SECONDS
            with suppress(StageinError, OSError):
                self._put_right()
                self._due_at = time.monotonic() + _RENEW_SECONDS

    def _put_right(self) -> None:
        offers, posted = self._offers, self._offers.own()
        statuses = self._statuses()  # read second: a run says that it works before it posts
        held: dict[str, tuple[Wanted, str]] = {}
        for name, status in statuses.items():
            destination = self._config.datasets[name].job.destination
            if status.ready and (receipt := read_receipt(destination)):
                wanted = Wanted.of(receipt.origin)
                held[offers.name_of(wanted, name)] = wanted, name
        busy = {name for name, status in statuses.items() if status.activity}
        for offer in posted:
            is_reachable = offer.url == offers.url_of(offer.dataset)
            is_held = is_reachable and held.pop(offer.name, None) is not None
            if is_reachable and offer.dataset in busy:
                continue
            if not is_held:
                offers.withdraw(offer)
            elif not offer.is_complete:
                offers.complete(offer)
        for wanted, name in held.values():
            if statuses[name].activity != STAGING:  # or it could replace the offer of that run
                offers.post(wanted, name, is_complete=True)
