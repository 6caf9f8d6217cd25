"""What the nodes offer to each other, as Prefect variables: one for each node and data set.

The server stamps each with its time of creation, which gives all nodes the same order. Offers are
signed with the share token, so that no edit on the server sends a node to another address.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from typing import Any

from stagein.fleet.client import OFFER_TAG, PAGE, FleetClient, ServerError, offer_tag
from stagein.peers.protocol import read_token, signer
from stagein.peers.tracker import Wanted

FORMAT = 1
_COMPLETE_TAG = "stagein-complete"


@dataclass(frozen=True)
class PostedOffer:
    name: str
    id: str
    created: float  # by the server's clock
    node: str
    dataset: str
    url: str | None  # None if it is not signed with this token, or is of another format
    is_complete: bool


class Offers:
    """One node's view of the offers. Every method raises ServerError."""

    def __init__(self, client: FleetClient, node: str, url: str) -> None:
        self.client, self._node, self._url = client, node, url
        self._token = read_token()

    def name_of(self, wanted: Wanted, dataset: str) -> str:
        return self._prefix(wanted) + self._signature(self._node, dataset)[:16]

    def url_of(self, dataset: str) -> str:
        return f"{self._url}/{dataset}"

    def post(self, wanted: Wanted, dataset: str, is_complete: bool) -> PostedOffer:
        """Puts this node last among those that offer `wanted`, even if it had a place."""
        name, url = self.name_of(wanted, dataset), self.url_of(dataset)
        value = {"format": FORMAT, "node": self._node, "dataset": dataset, "url": url}
        value["signature"] = self._signature(name, url)
        body = {"name": name, "value": value, "tags": self._tags(is_complete)}
        while not (made := self.client.variables("POST", "", body, unless=409)):
            self.client.variables("DELETE", f"name/{name}", unless=404)
        return self._offer(made)

    def complete(self, offer: PostedOffer) -> None:
        self.client.variables("PATCH", offer.id, {"tags": self._tags(True)}, unless=404)

    def withdraw(self, offer: PostedOffer) -> None:
        self.client.variables("DELETE", offer.id, unless=404)

    def withdraw_all(self) -> None:
        with suppress(ServerError):
            self.client.withdraw_offers(self._node)

    def own(self) -> list[PostedOffer]:
        return list(self._read_on({"tags": {"all_": [offer_tag(self._node)]}}, 0))

    def count(self, wanted: Wanted) -> int:
        return int(self.client.variables("POST", "count", {"variables": self._filter(wanted)}))

    def page(self, wanted: Wanted, offset: int, limit: int) -> list[PostedOffer]:
        return self._read(self._filter(wanted), offset, limit)

    def newest_first(
        self, wanted: Wanted, offset: int = 0, only_complete: bool = False
    ) -> Iterator[PostedOffer]:
        """Reads a page at a time, as far as the caller goes."""
        tags = {"tags": {"all_": [_COMPLETE_TAG]}} if only_complete else {}
        return self._read_on(self._filter(wanted) | tags, offset)

    def _read_on(self, where: dict[str, Any], start: int) -> Iterator[PostedOffer]:
        for offset in count(start, PAGE):
            yield from (page := self._read(where, offset, PAGE))
            if len(page) < PAGE:
                return

    def _read(self, where: dict[str, Any], offset: int, limit: int) -> list[PostedOffer]:
        query = {"variables": where, "sort": "CREATED_DESC", "offset": offset, "limit": limit}
        return list(map(self._offer, self.client.variables("POST", "filter", query)))

    def _offer(self, stored: dict[str, Any]) -> PostedOffer:
        value = stored["value"] if isinstance(stored["value"], dict) else {}
        url = str(value.get("url"))
        is_signed = value.get("signature") == self._signature(stored["name"], url)
        return PostedOffer(
            stored["name"],
            stored["id"],
            datetime.fromisoformat(stored["created"]).timestamp(),
            str(value.get("node")),
            str(value.get("dataset")),
            url if is_signed and value.get("format") == FORMAT else None,
            _COMPLETE_TAG in stored["tags"],
        )

    def _tags(self, is_complete: bool) -> list[str]:
        return [OFFER_TAG, offer_tag(self._node), *[_COMPLETE_TAG] * is_complete]

    def _filter(self, wanted: Wanted) -> dict[str, Any]:
        return {"name": {"like_": self._prefix(wanted)}}

    def _prefix(self, wanted: Wanted) -> str:
        """Fleets with different tokens cannot serve each other, and so do not meet."""
        return f"{OFFER_TAG}-{self._signature(wanted.version, wanted.part)[:16]}-"

    def _signature(self, *facts: str) -> str:
        return signer(self._token, "offer", *facts).hexdigest()
