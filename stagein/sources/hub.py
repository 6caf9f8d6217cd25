"""A folder of a Hugging Face Hub repository, at one commit."""

import json
import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any, TypeVar
from urllib.parse import SplitResult, quote, urljoin

from huggingface_hub import constants
from huggingface_hub.utils import get_token_to_send  # type: ignore[attr-defined]

from stagein.errors import Cancelled, SourceError, UsageError
from stagein.hashing import GIT_BLOB
from stagein.model import SourceObject
from stagein.paths import printable
from stagein.runtime.threads import interruptibly
from stagein.sources.client import parse_url
from stagein.sources.connections import Response
from stagein.sources.failures import (
    ERROR_ANSWER,
    Denied,
    Missing,
    TransientError,
    describe,
    missing,
    waiting,
)
from stagein.sources.meter import Meter
from stagein.sources.redaction import scrub
from stagein.sources.retry import retrying
from stagein.sources.urls import as_prefix, parse_hub_url, quote_name
from stagein.sources.web import LARGEST_PAGE_BYTES, WebSource

_NEXT_PAGE = re.compile(r'<([^>]+)>;\s*rel="?next')
_ACCEPT_TERMS = "Accept its terms on its Hub page, and set HF_TOKEN to a token of that account."
_LONGEST_REASON = 300

T = TypeVar("T")


class HubSource(WebSource):
    is_immutable = True
    uses_netrc = False

    def __init__(self, url: str, meter: Meter) -> None:
        super().__init__(url, meter)
        self._kind, self._repo, self._wanted, self._folder = parse_hub_url(url)
        self._repo_path = self._repo if self._kind == "model" else f"{self._kind}s/{self._repo}"
        # huggingface_hub reads HF_ENDPOINT only when it is imported.
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._lock = threading.RLock()
        self._commit = self._wanted if re.fullmatch("[0-9a-f]{40}", self._wanted or "") else None
        self._files: dict[str, SourceObject] | None = None

    @property
    def revision(self) -> str:
        with self._lock:
            if not self._commit:
                url = f"{self._api}/revision/{quote(self._wanted or 'main', safe='')}"
                self._commit, _ = self._ask_api(url, lambda info: quote(info["sha"]))
            return self._commit

    @property
    def pinned_url(self) -> str:
        return f"hf://{self._repo_path}@{self.revision}/{self._folder}".rstrip("/")

    def stat(self, names: Sequence[str]) -> dict[str, SourceObject]:
        files = self._listing()
        return {name: files[name] for name in names if name in files}

    def list(self, folder: str = "", recursive: bool = False) -> Sequence[SourceObject]:
        prefix = as_prefix(folder)
        return [
            stored
            for name, stored in self._listing().items()
            if name.startswith(prefix) and (recursive or "/" not in name[len(prefix) :])
        ]

    def _listing(self) -> dict[str, SourceObject]:
        with self._lock:
            if self._files is None:
                self._files = dict(sorted(self._walk().items()))
            return self._files

    def _walk(self) -> dict[str, SourceObject]:
        folder = f"/{quote(self._folder.rstrip('/'), safe='')}" if self._folder else ""
        first = f"{self._api}/tree/{self.revision}{folder}?recursive=true"
        try:
            files, page = self._ask_api(first, self._files_among)
        except Missing:
            return {}
        try:
            while page:
                more, page = self._ask_api(page, self._files_among)
                files |= more
        except (Missing, Denied) as error:  # which callers take to mean that a name is absent
            raise SourceError(f"The Hub's listing broke off before its end: {error}") from None
        return files

    def _files_among(self, entries: Any) -> dict[str, SourceObject]:
        if not isinstance(entries, list):
            raise TypeError
        files = {}
        for entry in entries:
            if entry["type"] != "file":
                continue
            lfs = entry.get("lfs")
            algorithm, digest = ("sha256", lfs["oid"]) if lfs else (GIT_BLOB, entry["oid"])
            if digest.startswith("*"):  # a gated repository lists its files but masks their hashes
                raise Denied(f"{self.url}: the repository is gated. {_ACCEPT_TERMS}")
            name = entry["path"].removeprefix(self._folder)
            files[name] = SourceObject(name, int(entry["size"]), ((algorithm, digest),), digest)
        return files

    def _ask_api(self, url: str, parse: Callable[[Any], T]) -> tuple[T, str | None]:
        """Also gives the next page. Not through HfApi, whose retries cannot be set or stopped."""

        def attempt() -> tuple[T, str | None]:
            with closing(self._request("GET", url, {})) as response:
                if response.status != 200:
                    raise self._refusal(self.url, response)
                body = response.read(LARGEST_PAGE_BYTES)
            link = _NEXT_PAGE.search(response.headers.get("link", ""))
            try:
                return parse(json.loads(body)), urljoin(url, link[1]) if link else None
            except (ValueError, LookupError, TypeError, AttributeError):
                cause = "the answer is not the Hub's, so HF_ENDPOINT may be wrong"
                raise waiting(ERROR_ANSWER, TransientError(cause)) from None

        return retrying(attempt, self.url)

    @property
    def _api(self) -> str:
        return f"{self._folder_address}/api/{self._kind}s/{self._repo}"

    @cached_property
    def _base(self) -> SplitResult:
        return parse_url(self._endpoint)

    def _address(self, name: str) -> str:
        path = quote_name(self._folder + name)
        return f"{self._folder_address}/{self._repo_path}/resolve/{self.revision}/{path}"

    def _credentials(self, method: str, url: SplitResult) -> Mapping[str, str]:
        if token := _token():
            return {"Authorization": f"Bearer {token}"}
        return super()._credentials(method, url)

    def _request(self, method: str, url: str, headers: Mapping[str, str]) -> Response:
        if constants.is_offline_mode():
            raise SourceError(
                f"{self.url} is on the Hub, and HF_HUB_OFFLINE or TRANSFORMERS_OFFLINE forbids "
                "reaching it. Unset that for this command, or name a copy with --from."
            )
        response = super()._request(method, url, headers)
        sent = response.request_headers.get("Authorization", "")
        if response.status == 401 and sent.startswith("Bearer ") and sent != f"Bearer {_token()}":
            response.close()
            raise TransientError("the Hub token was renewed during the request")
        return response

    def _refusal(self, subject: str, response: Response) -> SourceError:
        status, code = response.status, response.headers.get("x-error-code")
        reason = _reason(response)
        answer = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
        if code == "GatedRepo":
            return Denied(f"{subject}: the repository is gated ({answer}). {_ACCEPT_TERMS}")
        if code == "RevisionNotFound":
            return SourceError(
                f"{subject}: {self._repo} has no revision {self._wanted or 'main'}. "
                "Check the branch, tag or commit after the @."
            )
        if code == "EntryNotFound":
            return missing(subject)
        if status == 402 or (status == 403 and reason and code != "RepoNotFound"):
            return Denied(
                f"{subject}: the Hub refuses it ({answer}). Check the account's plan and the "
                "token's permissions, or name a copy with --from."
            )
        if status in (401, 403, 404):
            token = "HF_TOKEN may not read it" if _token() else "HF_TOKEN is not set"
            return Denied(
                f"{subject}: the {self._kind} {self._repo} does not exist, or it is private and "
                f"{token} ({answer}). Check the token and the name; "
                "a data set is hf://datasets/OWNER/REPO."
            )
        return SourceError(f"{subject}: the Hub answered {answer}. Check the URL.")


def _token() -> str | None:
    """Asks huggingface_hub each time, since it renews a token that is about to expire."""
    try:
        token: str | None = interruptibly(lambda: get_token_to_send(None))
    except Cancelled:
        raise
    except Exception as error:
        raise UsageError(
            f"Cannot get the Hub token from {constants.HF_TOKEN_PATH} or the environment: "
            f"{describe(error)}. Set HF_TOKEN, or run `hf auth login`."
        ) from None
    if token and not re.fullmatch(r"[!-~]+", token):
        raise UsageError("The Hub token holds characters that no token has. Correct HF_TOKEN.")
    return token


def _reason(response: Response) -> str:
    """The Hub's own words for a refusal, from its header or else its JSON body."""
    try:
        said = response.headers.get("x-error-message") or json.loads(response.error_text)["error"]
    except (ValueError, LookupError, TypeError):
        return ""
    return printable(scrub(" ".join(str(said).split())))[:_LONGEST_REASON].rstrip(".")
