"""A prefix in an S3 bucket, at AWS or any other endpoint."""

import os
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import closing
from urllib.parse import SplitResult, quote, urlencode

from stagein.errors import SourceError
from stagein.model import SMALL_BYTES, Digests, SourceObject
from stagein.sources.base import ObjectReader
from stagein.sources.client import parse_url
from stagein.sources.connections import HttpOrigin, Response
from stagein.sources.failures import Denied, TransientError, changed, waiting
from stagein.sources.meter import Meter
from stagein.sources.ranged import RangedReader, tag_of
from stagein.sources.redaction import redact
from stagein.sources.retry import retrying
from stagein.sources.s3_access import SKEWED, BucketAccess, is_retryable
from stagein.sources.s3_checksums import CHECKSUM_MODE, digests_in
from stagein.sources.s3_listing import Page, PageQuery, list_folder, parse_page
from stagein.sources.urls import as_prefix, quote_name
from stagein.sources.web import LARGEST_PAGE_BYTES, WebSource

PAGE_KEYS = 1000  # the most that S3 gives
# A page of a listing costs about as much as asking for this many objects one by one.
PAGE_COST = 16
EXPIRED = ("ExpiredToken", "RequestExpired", "TokenRefreshRequired")
ELSEWHERE = ("PermanentRedirect", "IllegalLocationConstraintException")
WRONG_REGION = (301, 302, 307, 400)


class S3Source(WebSource):
    uses_netrc = False

    def __init__(self, url: str, meter: Meter) -> None:
        bucket, _, folder = url.partition("://")[2].partition("/")
        self._bucket = bucket
        self._prefix = as_prefix(folder)
        self._access = BucketAccess(bucket, redact(url), meter.policy.requester_pays)
        self._may_list = True
        self._stated: dict[SourceObject, Digests] = {}  # by the answer that brought its bytes
        super().__init__(url, meter, self._access.ca_bundle)

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        found, rest = self._stat_by_listing(sorted(set(names)))
        try:
            return found | super().stat(rest)
        except Denied as denial:
            if denial.found is None:
                raise
            denial.found |= found
            # To someone who may read but not list, S3 says "denied" of a missing object.
            if self._has_access and not self._page_if_allowed({"prefix": self._prefix}):
                return denial.found
            raise

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject] | None:
        def read(asked: PageQuery) -> Page | None:
            query = {"prefix": self._prefix + asked.folder}
            query |= {} if asked.recursive else {"delimiter": "/"}
            query |= {"continuation-token": asked.token} if asked.token else {}
            return self._page_if_allowed(query)

        return list_folder(read, as_prefix(folder), recursive)

    def open(self, stored: SourceObject) -> ObjectReader:
        if not stored.is_listed or (stored.size or 0) > SMALL_BYTES:
            return super().open(stored)
        whole = {"Range": f"bytes=0-{(stored.size or 0) - 1}"}

        def get(headers: Mapping[str, str]) -> Response:
            if headers != whole:
                return self._get(stored.name, headers)
            # Only the answer to a request with no range has the checksum. That saves a HEAD.
            response = self._get(stored.name, CHECKSUM_MODE)
            self._stated[stored] = digests_in(response.headers)
            return response

        return RangedReader(get, stored, self.subject(stored.name), self._meter, False)

    def stated_digests(self, stored: SourceObject) -> Digests:
        subject = self.subject(stored.name)

        def ask() -> Digests:
            with closing(self._request("HEAD", self._address(stored.name), CHECKSUM_MODE)) as head:
                if head.status == 403:  # reading the checksum under a KMS key is a right of its own
                    return ()
                if head.status != 200:
                    raise self._refusal(subject, head)
                if tag_of(head) != stored.tag:
                    raise changed(subject)
                return digests_in(head.headers)

        stated = self._stated.pop(stored, None)
        return retrying(ask, subject) if stated is None else stated

    def _stat_by_listing(
        self, names: Sequence[str]
    ) -> tuple[dict[str, SourceObject], Sequence[str]]:
        """Finds names by listing, while that is cheaper than HEADs. Also returns those left."""
        found: dict[str, SourceObject] = {}
        wanted = set(names)
        common = os.path.commonprefix(names)  # noqa: RUF071 (S3 prefixes are not paths)
        while self._may_list and len(names) >= PAGE_COST:
            query = {"prefix": self._prefix + common}
            if len(just_before := names[0][:-1]) > len(common):
                query["start-after"] = self._prefix + just_before
            if not (page := self._page_if_allowed(query)):
                break
            found |= {stored.name: stored for stored in page.objects if stored.name in wanted}
            last = max((stored.name for stored in page.objects), default="")
            settled = bisect_right(names, last) if page.next_token else len(names)
            names = names[settled:]
            if settled < PAGE_COST:
                break
        return found, names

    def _page_if_allowed(self, query: Mapping[str, str]) -> Page | None:
        page = retrying(lambda: self._page(query), self.url)
        self._may_list = page is not None
        return page

    def _page(self, query: Mapping[str, str]) -> Page | None:
        query = {"list-type": "2", "encoding-type": "url", "max-keys": str(PAGE_KEYS), **query}
        url = f"{self._access.location.url}/?{urlencode(query, quote_via=quote)}"
        with closing(self._request("GET", url, {})) as response:
            if response.status == 200:
                return parse_page(response.read(LARGEST_PAGE_BYTES), self._prefix)
            is_denied = response.status == 403 and _field(response, "Code") in ("", "AccessDenied")
            if is_denied or response.status in (405, 501):
                return None
            raise self._refusal(self.url, response)

    def _address(self, name: str) -> str:
        return f"{self._access.location.url}/{quote_name(self._prefix + name)}"

    def _request(self, method: str, url: str, headers: Mapping[str, str]) -> Response:
        location = self._access.location

        def other_region(response: Response) -> str | None:
            if response.status not in WRONG_REGION:
                return None
            region = response.headers.get("x-amz-bucket-region") or _field(response, "Region")
            is_stale = region != location.region or not url.startswith(location.url)
            return region if is_stale else None

        origin = HttpOrigin.of(parse_url(location.url))
        signed = [pair for pair in headers.items() if pair[0].startswith("x-amz-")]

        def sign(method: str, url: SplitResult) -> Mapping[str, str]:
            return self._access.sign(method, url, *signed)

        response = self._client.request(method, url, headers, origin, sign, stop_at=other_region)
        if response.status < 300:
            self._has_access = True
            return response
        with closing(response):  # it keeps its `error_text`
            code = _field(response, "Code")
        if region := other_region(response):
            self._access.move_to(region)
            raise TransientError(f"the bucket is in the region {region}")
        if code in ELSEWHERE:
            self._request("HEAD", location.url, {}).close()  # this answer names the region
        elif self._has_access and _has_expired(response):
            self._access.reload_credentials()
            raise TransientError("the AWS credentials have expired and were not renewed")
        elif code == SKEWED:
            # A request that sat in a queue gets it once. A wrong clock is not worth waiting for.
            raise waiting(0, TransientError(f"this machine's clock is too far off for S3 ({code})"))
        elif is_retryable(code):
            raise TransientError(f"S3 answered {code}")
        return response

    def _refusal(self, subject: str, response: Response) -> SourceError:
        code = _field(response, "Code") or f"HTTP {response.status}"
        if code == "NoSuchBucket":
            return SourceError(
                f"{subject}: there is no bucket {self._bucket} at "
                f"{redact(self._access.location.url)}. Check its name and AWS_ENDPOINT_URL."
            )
        if code == "InvalidObjectState":
            return SourceError(f"{subject} is in an archive storage class. Restore it first.")
        if _has_expired(response):
            return Denied(f"{subject}: the AWS credentials have expired. Log in to AWS again.")
        if response.status in (401, 403) or code == "InvalidToken":
            advice = (
                "No AWS credentials were found: set AWS_PROFILE or the AWS key variables"
                if self._access.is_anonymous
                else "Check the name, the AWS credentials and the bucket's policy. "
                "A requester-pays bucket needs --requester-pays"
            )
            return Denied(f"{subject}: access is denied ({code}). {advice}.")
        if response.status == 404:
            return super()._refusal(subject, response)
        return SourceError(f"{subject}: S3 answered {code}. Check the URL and AWS_ENDPOINT_URL.")


def _field(response: Response, name: str) -> str:
    """A one-word field of an S3 error. Its free text is never shown: it can quote the request."""
    match = re.search(rf"<{name}>([\w.-]{{1,64}})</", response.error_text)
    return match[1] if match else ""


def _has_expired(response: Response) -> bool:
    return _field(response, "Code") in EXPIRED or "has expired" in response.error_text
