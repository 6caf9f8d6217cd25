"""A folder of a Hugging Face Hub repository, at one commit."""

import os
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import TypeVar
from urllib.parse import SplitResult, quote

from huggingface_hub import HfApi, constants, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.hf_api import RepoFile

from stagein.errors import SourceError, UsageError
from stagein.hashing import GIT_BLOB
from stagein.model import SourceObject
from stagein.sources.client import hiccup_for, parse_url, wait_for_turn
from stagein.sources.connections import Origin, Response
from stagein.sources.failures import Denied, Missing, describe, missing, source_errors
from stagein.sources.meter import Meter
from stagein.sources.retry import retrying
from stagein.sources.urls import as_prefix, parse_hub_url, quote_name
from stagein.sources.waiting import interruptibly
from stagein.sources.web import WebSource

ENTRIES_AT_ONCE = 1000

T = TypeVar("T")


class HubSource(WebSource):
    is_immutable = True

    def __init__(self, url: str, meter: Meter) -> None:
        super().__init__(url, meter)
        self._kind, self._repo, self._wanted, self._folder = parse_hub_url(url)
        self._repo_path = self._repo if self._kind == "model" else f"{self._kind}s/{self._repo}"
        # huggingface_hub reads HF_ENDPOINT only when it is imported.
        self._endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        self._token = get_token()
        if self._token and not re.fullmatch(r"[!-~]+", self._token):
            raise UsageError("The Hub token holds characters that no token has. Correct HF_TOKEN.")
        self._api = HfApi(self._endpoint, token=self._token or False, library_name="stagein")
        self._lock = threading.RLock()
        self._commit = self._wanted if re.fullmatch("[0-9a-f]{40}", self._wanted or "") else None
        self._files: dict[str, SourceObject] | None = None

    @property
    def revision(self) -> str:
        with self._lock:
            self._commit = self._commit or retrying(self._resolve, self.url, self._stop)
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
                commit = self.revision
                try:
                    files = retrying(lambda: self._walk(commit), self.url, self._stop)
                except Missing:
                    files = []
                self._files = {file.name: file for file in sorted(files, key=lambda f: f.name)}
            return self._files

    def _resolve(self) -> str:
        repo, wanted, kind = self._repo, self._wanted, self._kind
        return str(
            self._call(lambda: self._api.repo_info(repo, revision=wanted, repo_type=kind)).sha
        )

    def _walk(self, commit: str) -> Sequence[SourceObject]:
        folder = self._folder.rstrip("/") or None
        tree = self._call(
            lambda: self._api.list_repo_tree(
                self._repo, folder, recursive=True, revision=commit, repo_type=self._kind
            )
        )
        files = []
        while entries := self._call(lambda: [*islice(tree, ENTRIES_AT_ONCE)]):
            files += [self._described(entry) for entry in entries if isinstance(entry, RepoFile)]
        return files

    def _described(self, file: RepoFile) -> SourceObject:
        algorithm, digest = ("sha256", file.lfs.sha256) if file.lfs else (GIT_BLOB, file.blob_id)
        if digest.startswith("*"):  # a gated repository lists its files but masks their hashes
            raise self._gated(self.url)
        name = file.path.removeprefix(self._folder)
        return SourceObject(name, file.size, ((algorithm, digest),), digest)

    def _call(self, call: Callable[[], T]) -> T:
        origin = Origin.of(self._base)
        wait_for_turn(origin, self._stop)
        with source_errors(self.url):
            try:
                return interruptibly(call, self._stop, self._meter.policy.stall_timeout)
            except HFValidationError as error:
                raise UsageError(f"{self.url}: {describe(error)}. Correct the URL.") from None
            except HfHubHTTPError as error:
                status, headers = error.response.status_code, error.response.headers
                hiccup = hiccup_for(origin, status, headers)
                raise hiccup or self._hub_error(self.url, status, headers) from None

    @cached_property
    def _base(self) -> SplitResult:
        return parse_url(self._endpoint)

    def _address(self, name: str) -> str:
        path = quote_name(self._folder + name)
        return f"{self._folder_address}/{quote(self._repo_path)}/resolve/{self.revision}/{path}"

    def _credentials(self, method: str, url: SplitResult) -> Mapping[str, str]:
        if self._token:
            return {"Authorization": f"Bearer {self._token}"}
        return super()._credentials(method, url)

    def _refusal(self, subject: str, response: Response) -> SourceError:
        return self._hub_error(subject, response.status, response.headers)

    def _hub_error(self, subject: str, status: int, headers: Mapping[str, str]) -> SourceError:
        code = headers.get("x-error-code")
        if code == "GatedRepo":
            return self._gated(subject)
        if code == "RevisionNotFound":
            return SourceError(
                f"{subject}: {self._repo} has no revision {self._wanted or 'main'}. "
                "Check the branch, tag or commit after the @."
            )
        if code == "EntryNotFound":
            return missing(subject)
        if status in (401, 403, 404):
            token = "HF_TOKEN may not read it" if self._token else "HF_TOKEN is not set"
            return Denied(
                f"{subject}: the {self._kind} {self._repo} does not exist, or it is private and "
                f"{token} (HTTP {status}). Check the token and the name; "
                "a data set is hf://datasets/OWNER/REPO."
            )
        return SourceError(f"{subject}: the Hub answered HTTP {status}. Check the URL.")

    def _gated(self, subject: str) -> SourceError:
        return Denied(
            f"{subject}: the repository is gated. Accept its terms on its Hub page, "
            "and set HF_TOKEN to a token of that account."
        )
