"""A Hugging Face Hub on loopback, with a second host that stands for its CDN.

    with MockHub() as hub:                              # run with os.environ | hub.env
        commit = hub.commit("datasets/owner/repo", {"a.tar": b"..."}, branch="main")
        hub.restrict("datasets/owner/repo", token="hf_secret", gated=True)   # or private
        hub.expire_links()                              # redirects given so far stop working
        hub.script.add(faults.status(429, retry_after=1), methods=("API",))
        hub.cdn.script.add(faults.reset(), "a.tar")

Files of LFS_BYTES or more are in LFS: they are listed with a sha256 and served by the CDN.
"""

import hashlib
import json
import re
from urllib.parse import parse_qs, quote, unquote, urlsplit

import huggingface_hub.constants  # noqa: F401 (or it could keep a mock as its default endpoint)

from tests.support.faults import Reply
from tests.support.faulty import ScriptedServer, ranged_reply

LFS_BYTES = 4096
PAGE_ENTRIES = 50
_API = re.compile(r"/api/(\w+)s/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+)/?(.*))?")
_RESOLVE = re.compile(r"/(?:(dataset|space|kernel)s/)?([^/]+/[^/]+)/(resolve)/([^/]+)/(.*)")
_BUCKET = re.compile(r"(?:/api)?/(buckets/[^/]+/[^/]+)(?:/(tree|paths-info|resolve)/?(.*))?")


def _content_reply(request, content):
    def read(offset, length):
        return content[offset : offset + length]

    etag = hashlib.md5(content, usedforsecurity=False).hexdigest()
    return ranged_reply(request, len(content), read, {"etag": f'"{etag}"'})


def _error(status, code):
    return Reply(status, {"x-error-code": code}, json.dumps({"error": code}).encode())


def _json(value, **headers):
    return Reply(200, {"content-type": "application/json", **headers}, json.dumps(value).encode())


def _entry(path, content, is_masked):
    blob = hashlib.sha1(b"blob %d\0%s" % (len(content), content), usedforsecurity=False)
    entry = {"type": "file", "path": path, "size": len(content), "oid": blob.hexdigest()}
    if len(content) >= LFS_BYTES:
        sha256 = "*" * 64 if is_masked else hashlib.sha256(content).hexdigest()
        entry |= {"oid": "0" * 40, "lfs": {"oid": sha256, "size": len(content), "pointerSize": 130}}
    return entry


class _Cdn(ScriptedServer):
    def __init__(self):
        super().__init__()
        self.links = {}

    def reply_to(self, request, handler):
        content = self.links.get(request.query)
        return Reply(403) if content is None else _content_reply(request, content)


class MockHub(ScriptedServer):
    def __init__(self):
        super().__init__()
        self.cdn = _Cdn()
        self.env = {"HF_ENDPOINT": self.url}
        self._revisions = {}  # by repository: from a branch or commit to (commit, files)
        self._restrictions = {}

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        self.cdn.__exit__(*error)
        super().__exit__(*error)

    def commit(self, repo, files, branch="main"):
        """`files` is the whole tree. Returns the commit's id."""
        revisions = self._revisions.setdefault(repo, {})
        commit = hashlib.sha256(f"{repo} {len(revisions)}".encode()).hexdigest()[:40]
        revisions[branch] = revisions[commit] = (commit, dict(files))
        return commit

    def restrict(self, repo, token, gated=False):
        self._restrictions[repo] = (token, gated)

    def expire_links(self):
        self.cdn.links.clear()

    def method_of(self, command, target):
        return "API" if target.path.startswith("/api/") else command

    def reply_to(self, request, handler):
        target = urlsplit(handler.path)
        if bucket := _BUCKET.fullmatch(target.path):
            return self._bucket(
                request, handler, *(unquote(part or "") for part in bucket.groups())
            )
        if not (match := _API.fullmatch(target.path) or _RESOLVE.fullmatch(target.path)):
            return Reply(404)
        kind, name, action, revision, path = (unquote(part or "") for part in match.groups())
        repo = name if kind in ("", "model") else f"{kind}s/{name}"
        token, gated = self._restrictions.get(repo, (None, False))
        proof = request.headers.get("authorization")
        is_outsider = token is not None and proof != f"Bearer {token}"
        if repo not in self._revisions or (is_outsider and not gated):
            return _error(404 if proof else 401, "RepoNotFound")
        if (revision or "main") not in self._revisions[repo]:
            return _error(404, "RevisionNotFound")
        commit, files = self._revisions[repo][revision or "main"]
        if action == "tree":
            return self._tree(target, files, path, is_outsider)
        if action != "resolve":
            return _json({"id": name, "sha": commit})
        if is_outsider:
            return _error(403 if proof else 401, "GatedRepo")
        return self._file(request, files, path)

    def _bucket(self, request, handler, name, action, path):
        """A bucket is the latest commit to "buckets/owner/name"."""
        body = handler.rfile.read(int(request.headers.get("content-length", 0)))
        if name not in self._revisions:
            return _error(404, "RepoNotFound")
        _, files = self._revisions[name]["main"]
        if action == "resolve":
            return self._file(request, files, path)
        if not action:
            facts = {"private": False, "createdAt": "2026-01-01T00:00:00.000Z", "size": 0}
            return _json({"id": name.partition("/")[2], "totalFiles": len(files), **facts})
        wanted = json.loads(body)["paths"] if action == "paths-info" else files
        return _json(
            [
                {
                    "type": "file",
                    "path": file,
                    "size": len(content),
                    "xetHash": hashlib.sha256(content).hexdigest(),
                }
                for file, content in files.items()
                if file in wanted and file.startswith(path)
            ]
        )

    def _tree(self, target, files, folder, is_masked):
        paths = [path for path in files if not folder or path.startswith(f"{folder}/")]
        if folder and not paths:
            return _error(404, "EntryNotFound")
        start = int(parse_qs(target.query).get("cursor", ["0"])[0])
        end = start + PAGE_ENTRIES
        page = [_entry(path, files[path], is_masked) for path in paths[start:end]]
        if end >= len(paths):
            return _json(page)
        return _json(page, link=f'<{self.url}{target.path}?cursor={end}>; rel="next"')

    def _file(self, request, files, path):
        if path not in files:
            return _error(404, "EntryNotFound")
        if len(files[path]) < LFS_BYTES:
            return _content_reply(request, files[path])
        signature = f"Signature=cdn-secret-{request.at}"
        self.cdn.links[signature] = files[path]
        return Reply(302, {"location": f"{self.cdn.url}/{quote(path)}?{signature}"})
