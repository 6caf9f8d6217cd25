"""A manifest's piece list: a file beside it, with a BLAKE3 digest of each piece of its large items.

The manifest has only the file's name, size and sha256. The file is JSON lines: the format, and
then an item to a line. A line names the hashes that the manifest gave the item, so it is not used
once any of those has been edited.
"""

import base64
import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from typing import Any

from stagein.errors import ManifestError, SourceError
from stagein.manifests import fields
from stagein.manifests.context import ReadContext
from stagein.model import PIECE_BYTES, Item, PieceListFile, SourceObject
from stagein.sources import ReadPolicy, open_source, read_object
from stagein.transfer.proof import owner_of

KEY = "piece_list"
MAX_LIST_BYTES = 1 << 30  # enough for 200 TB
_HEAD = {"format": 1, "algorithm": "blake3", "piece_bytes": PIECE_BYTES}
_SUFFIX = re.compile(r"\.[0-9a-f]{12}\.pieces")
_log = logging.getLogger(__name__)


def stated_piece_list(document: Mapping[str, Any], context: ReadContext) -> PieceListFile | None:
    """None also for a form that this release does not know, since the other hashes suffice."""
    with suppress(ManifestError):
        stated = fields.mapping(document.get(KEY), KEY)
        name, size = fields.path(stated.get("name"), KEY), fields.count(stated.get("bytes"), KEY)
        stored = SourceObject(name, size, (("sha256", fields.digest(stated.get("sha256"), KEY)),))
        return PieceListFile(stored, tuple(dict.fromkeys([context.base_url, *context.mirrors])))
    return None


def encode(digests: Iterable[tuple[Item, str]]) -> bytes:
    """The list of these items' digests, which are in hex. It is empty if there are none."""
    lines = [
        {
            "sha256": sha256,
            "parts": parts,
            "pieces": base64.b64encode(bytes.fromhex(pieces)).decode(),
        }
        for (sha256, parts), pieces in sorted({owner_of(i): d for i, d in digests if d}.items())
    ]
    return "".join(f"{json.dumps(line)}\n" for line in [_HEAD, *lines] if lines).encode()


def decode(content: bytes | bytearray) -> dict[tuple[str, str], bytes]:
    """By `owner_of`. Raises ValueError for a list that this release cannot read."""
    head, *lines = content.splitlines()
    if json.loads(head) != _HEAD:
        raise ValueError("it is in a format that this release does not know")
    try:
        return {
            (line["sha256"], line["parts"]): base64.b64decode(line["pieces"])
            for line in map(json.loads, lines)
        }
    except (KeyError, TypeError):
        raise ValueError("it has a malformed line") from None


def manifest_entry(manifest_name: str, content: bytes) -> dict[str, Any]:
    """The value of KEY. The name follows the content, so no list is ever written over."""
    sha256 = hashlib.sha256(content).hexdigest()
    name = f"{manifest_name}.{sha256[:12]}.pieces"
    return {"name": name, "bytes": len(content), "sha256": sha256}


def is_list_of(manifest_path: str, path: str) -> bool:
    """Whether `manifest_entry` could have named it."""
    return path.startswith(manifest_path) and bool(_SUFFIX.fullmatch(path, len(manifest_path)))


def read(file: PieceListFile, policy: ReadPolicy) -> dict[tuple[str, str], bytes]:
    """As `decode`. A list that cannot be used costs only speed, so that is a warning."""
    causes = []
    for url in file.urls:
        try:
            return decode(_content(file.stored, url, policy))
        except (SourceError, ValueError) as error:
            causes.append(str(error).partition(". ")[0].rstrip("."))
    _log.warning(
        "Cannot use the piece list %s: %s. The manifest's own hashes are checked instead, "
        "which is slower. Copy that file beside the manifest.",
        file.stored.name,
        causes[0],
    )
    return {}


def _content(stored: SourceObject, url: str, policy: ReadPolicy) -> bytearray:
    if (stored.size or 0) > MAX_LIST_BYTES:
        raise ValueError(f"it is over {MAX_LIST_BYTES >> 30} GiB")
    with closing(open_source([url], policy)) as source:
        content = read_object(source, stored)
    if hashlib.sha256(content).hexdigest() != stored.sha256:
        raise ValueError("its sha256 is not the one that the manifest gives")
    return content
