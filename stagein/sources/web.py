"""A folder on an HTTP server. The sources for S3 and the Hub extend it."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from urllib.parse import SplitResult, urlsplit

from stagein.errors import SourceError
from stagein.model import SourceObject
from stagein.runtime.threads import parallel_map
from stagein.sources.base import STAT_THREADS, ObjectReader, Source
from stagein.sources.client import Client, parse_url, without_userinfo
from stagein.sources.connections import HttpOrigin, Response
from stagein.sources.failures import Denied, Missing, TransientError, missing
from stagein.sources.logins import basic_credentials, netrc_logins
from stagein.sources.meter import Meter
from stagein.sources.ranged import RangedReader, content_range, tag_of
from stagein.sources.redaction import redact
from stagein.sources.retry import Throttled, retrying
from stagein.sources.tags import own_tag, tied_tag
from stagein.sources.urls import WEB, protocol_of, quote_name

# With this many names denied and none allowed, the rest are not asked for.
MOST_DENIALS = 32
LARGEST_PAGE_BYTES = 64 << 20  # of a listing
ANSWERS = (200, 206, 416)


class WebSource(Source):
    is_immutable = False
    uses_netrc = True

    def __init__(self, url: str, meter: Meter, ca_bundle: str | None = None) -> None:
        self.url = redact(url)
        self._given_url = url
        self._meter = meter
        self._client = Client(meter.policy, ca_bundle, netrc_logins() if self.uses_netrc else {})
        self._head_works = True
        self._has_access = False

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        found: dict[str, SourceObject] = {}
        denials: list[Denied] = []
        with closing(parallel_map(self._stat_one, dict.fromkeys(names), STAT_THREADS)) as outcomes:
            for outcome in outcomes:
                if isinstance(outcome, SourceObject):
                    found[outcome.name] = outcome
                    self._has_access = True
                elif outcome:
                    denials.append(outcome)
                    if len(denials) >= MOST_DENIALS and not self._has_access:
                        raise denials[0]
        if denials:
            denials[0].found = found
            raise denials[0]
        return found

    def is_served(self, name: str) -> bool:
        return protocol_of(self.url) in WEB

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject] | None:
        return None

    def open(self, stored: SourceObject) -> ObjectReader:
        redirected_to: str | None = None

        def get(headers: Mapping[str, str]) -> Response:
            nonlocal redirected_to
            if target := redirected_to:
                try:
                    response = self._request("GET", target, headers)
                except TransientError:
                    redirected_to = None  # the next redirect may lead to a better host
                    raise
                if response.status in ANSWERS:
                    return response
                response.close()  # the target has expired
            response = self._get(stored.name, headers)
            redirected_to = response.url if response.url != self._address(stored.name) else None
            return response

        subject = self.subject(stored.name)
        return RangedReader(get, stored, subject, self._meter, self.is_immutable)

    def close(self) -> None:
        self._client.close()

    @cached_property
    def _base(self) -> SplitResult:
        """The folder as an HTTP URL."""
        return parse_url(self._given_url)

    @cached_property
    def _folder_address(self) -> str:
        return without_userinfo(self._base)._replace(query="").geturl().rstrip("/")

    def _credentials(self, method: str, url: SplitResult) -> Mapping[str, str]:
        credentials = basic_credentials(self._base)
        return {"Authorization": credentials} if credentials else {}

    def _refusal(self, subject: str, response: Response) -> SourceError:
        if response.status in (404, 410):
            return missing(subject)
        if response.headers.get("www-authenticate") == 'Bearer realm="stagein share"':
            return Denied(
                f"{self.url} is a `stagein share`. `sync`, `plan` and `audit` read it, with "
                "its token in STAGEIN_SHARE_TOKEN and the URL just as it printed it."
            )
        if response.status in (401, 403):
            return Denied(
                f"{subject}: access is denied (HTTP {response.status}). "
                "Check the user:password@ or the signature in the URL, or the login in ~/.netrc."
            )
        if response.status == 407:
            return SourceError(
                f"{subject}: the proxy wants a login (HTTP 407). Put user:password@ in http_proxy."
            )
        return SourceError(f"{subject}: the server answered HTTP {response.status}. Check the URL.")

    def _address(self, name: str) -> str:
        query = f"?{self._base.query}" if self._base.query else ""
        return f"{self._folder_address}/{quote_name(name)}{query}"

    def _request(self, method: str, url: str, headers: Mapping[str, str]) -> Response:
        return self._client.request(
            method, url, headers, HttpOrigin.of(self._base), self._credentials
        )

    def _get(self, name: str, headers: Mapping[str, str]) -> Response:
        address = self._address(name)
        response = self._request("GET", address, headers)
        if response.status in (400, 401, 403, 410) and response.url != address:
            # A signed target can expire on the way, so it is resolved once more.
            response.close()
            response = self._request("GET", address, headers)
        if _is_folder(address, response):
            response.close()
            raise missing(self.subject(name))
        if response.status in ANSWERS:
            return response
        with closing(response):
            raise self._refusal(self.subject(name), response)

    def _stat_one(self, name: str) -> SourceObject | Denied | None:
        try:
            return retrying(lambda: self._probe(name), self.subject(name))
        except Missing:
            return None
        except Denied as denial:
            return denial

    def _probe(self, name: str) -> SourceObject:
        """Finds the size and tag by HEAD, else by a GET of one byte, else by a full GET."""
        if self._head_works and (stored := self._head(name)):
            return stored
        with closing(self._get(name, {"Range": "bytes=0-0"})) as first:
            _, _, size = content_range(first)
            # A 200 of one byte may be only the slice, and one of none may be a transient fault.
            if size is None and first.status == 200 and (first.length or 0) > 1:
                size = first.length
            if size:
                return SourceObject(name, size, tag=tag_of(first))
        with closing(self._get(name, {})) as whole:
            if whole.status != 200:
                raise TransientError(f"the server answered HTTP {whole.status} without the data")
            size = self._count(whole) if whole.length is None else whole.length
            return SourceObject(name, size, tag=tag_of(whole))

    def _head(self, name: str) -> SourceObject | None:
        address = self._address(name)
        try:
            with closing(self._request("HEAD", address, {})) as head:
                is_found = head.status == 200 and head.length and not _is_folder(address, head)
        except TransientError as error:
            # Some servers fail at HEAD alone, so the next attempts use GET.
            self._head_works &= isinstance(error, Throttled)
            raise
        return SourceObject(name, head.length, tag=tag_of(head)) if is_found else None

    def _count(self, response: Response) -> int:
        discarded = memoryview(bytearray(1 << 20))
        return sum(iter(lambda: self._meter.fill(discarded, response.read_into), 0))


class WebFolder(WebSource):
    """A folder on a server of any make, whose tags mean nothing at another URL."""

    def open(self, stored: SourceObject) -> ObjectReader:
        return super().open(replace(stored, tag=own_tag(stored.tag)))

    def _probe(self, name: str) -> SourceObject:
        stored = super()._probe(name)
        return replace(stored, tag=tied_tag(stored.tag, self._address(name)))


class WebHost(WebSource):
    """A whole server, whose names are paths with their queries, exactly as a URL list has them."""

    def subject(self, name: str) -> str:
        return super().subject(name.partition("?")[0])

    def _address(self, name: str) -> str:
        return parse_url(f"{self._folder_address}/{name}").geturl()


def _is_folder(address: str, response: Response) -> bool:
    """Whether it was redirected to its name with a slash, as servers do for a folder."""
    return response.url != address and urlsplit(response.url).path == urlsplit(address).path + "/"
