"""Finds a bucket and the credentials as the AWS tools do, and signs requests."""

import os
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache, lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple
from urllib.parse import SplitResult

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.auth import S3SigV4Auth
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.retries import standard

from stagein.errors import UsageError
from stagein.runtime.threads import interruptibly
from stagein.sources.connections import HttpOrigin
from stagein.sources.failures import Denied, describe, source_errors

DEFAULT_REGION = "us-east-1"
SKEWED = "RequestTimeTooSkewed"
_loader_for = cache(create_loader)  # reading the service models is most of what a session costs


class Location(NamedTuple):
    url: str  # of the bucket, with no slash at the end
    region: str


class _Resolved(Exception):  # carries a request's URL out of botocore before it is sent
    pass


class _CachingSigner(S3SigV4Auth):  # type: ignore[misc]
    """botocore's signer, which remembers the steps that all the requests of one second share."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        for step in ("_select", "canonical_headers", "signed_headers", "_sign"):
            setattr(self, step, lru_cache(maxsize=16)(getattr(self, step)))

    def headers_to_sign(self, request: Any) -> Any:
        return self._select(*request.headers.items())

    def _select(self, *headers: tuple[str, str]) -> Any:
        return super().headers_to_sign(SimpleNamespace(headers=dict(headers)))


_signer_for = lru_cache(maxsize=4)(_CachingSigner)


def is_retryable(code: str) -> bool:
    """Whether botocore retries an error with this code."""
    context = standard.RetryContext(1, parsed_response={"Error": {"Code": code}})
    checkers = standard.TransientRetryableChecker(), standard.ThrottledRetryableChecker()
    return any(checker.is_retryable(context) for checker in checkers)


def region_variable() -> str | None:
    """AWS_REGION, which the AWS command line prefers and botocore does not read."""
    return os.environ.get("AWS_REGION") or None


class BucketAccess:
    """A bucket's endpoint, region and credentials.

    Requests are signed in their headers, since signed URLs expire and some policies refuse them.
    """

    def __init__(self, bucket: str, subject: str, requester_pays: bool = False) -> None:
        self._bucket = bucket
        self._payer = {"x-amz-request-payer": "requester"} if requester_pays else {}
        self._subject = subject
        self._session = botocore.session.Session()
        with aws_errors(subject):
            loader = _loader_for(self._session.get_config_variable("data_path"))
            self.ca_bundle: str | None = self._session.get_config_variable("ca_bundle")
        self._session.register_component("data_loader", loader)
        self._lock = threading.Lock()
        self._location: Location | None = None
        self._credentials: Any = None

    @property
    def is_anonymous(self) -> bool:
        return self._credentials is None

    @property
    def location(self) -> Location:
        with self._lock:
            if not self._location:
                self.reload_credentials()
                self._location = self._locate(region_variable())
            return self._location

    def move_to(self, region: str) -> None:
        with self._lock:
            if not self._location or self._location.region != region:
                self._location = self._locate(region)

    def reload_credentials(self) -> None:
        """Reads the credentials again, since a login tool may have renewed them."""
        with aws_errors(self._subject):
            find = botocore.session.Session().get_credentials
            self._credentials = interruptibly(find)

    def sign(self, method: str, url: SplitResult, *more: tuple[str, str]) -> Mapping[str, str]:
        """The headers that authorise a request, and `more`, since S3 wants its own signed."""
        region, credentials = self.location.region, self._credentials
        if credentials is None:
            return dict(more)
        if hasattr(credentials, "refresh_needed") and credentials.refresh_needed():
            with aws_errors(self._subject):
                keys = interruptibly(credentials.get_frozen_credentials)
        else:
            keys = credentials.get_frozen_credentials()
        if not re.fullmatch(r"[ -~]*", f"{keys.access_key}{keys.token}"):
            raise UsageError(
                f"{self._subject}: the AWS key or session token holds a line break or another "
                "character that none has. Copy it again."
            )
        # The signer reads only these fields. With an AWSRequest it takes half as long again.
        headers = {"Host": HttpOrigin.of(url).authority, **self._payer, **dict(more)}
        request = SimpleNamespace(
            method=method, url=url.geturl(), headers=headers, params=None, body=None, context={}
        )
        _signer_for(keys, "s3", region).add_auth(request)
        return headers

    def _locate(self, region: str | None) -> Location:
        """Asks botocore for the bucket's URL: it knows the settings and the addressing rules."""

        def intercept(params: Mapping[str, str], **_: object) -> None:
            raise _Resolved(params["url"])

        with aws_errors(self._subject):
            region = region or self._session.get_config_variable("region") or DEFAULT_REGION
            config = Config(signature_version=UNSIGNED)
            with closing(self._session.create_client("s3", region, config=config)) as client:
                client.meta.events.register_first("before-call.s3.HeadBucket", intercept)
                try:
                    client.head_bucket(Bucket=self._bucket)
                except _Resolved as resolved:
                    url = str(resolved)
        return Location(url.rstrip("/"), region)


@contextmanager
def aws_errors(subject: str) -> Iterator[None]:
    with source_errors(subject):
        try:
            yield
        except exceptions.ParamValidationError:
            raise UsageError(
                f"{subject} names no valid bucket. Write s3://BUCKET/FOLDER."
            ) from None
        except (exceptions.ConnectionError, exceptions.HTTPClientError):
            raise
        except (
            ValueError,
            exceptions.ProfileNotFound,
            exceptions.ConfigParseError,
            exceptions.PartialCredentialsError,
        ) as error:
            raise UsageError(
                f"{subject}: {describe(error)}. Correct the AWS_ variables or the files in ~/.aws."
            ) from None
        except (exceptions.BotoCoreError, exceptions.ClientError) as error:
            raise Denied(f"{subject}: {describe(error)}. Log in to AWS again.") from None
