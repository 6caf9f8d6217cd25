"""What the manifests that are lists of lines share."""

import hashlib
import json
from collections.abc import Iterable, Iterator

from stagein.errors import ManifestError
from stagein.impostors import name_impostor
from stagein.model import Item


def numbered(content: bytes) -> Iterator[tuple[str, str]]:
    """Each line that is neither blank nor a comment, after its place, such as "line 7"."""
    if impostor := name_impostor(content):
        raise ManifestError(f"it is {impostor}, not a list")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding, "surrogateescape")  # a file's name may be any bytes
    except UnicodeDecodeError as error:
        raise ManifestError(f"it is not {encoding.upper()} text at byte {error.start}") from None
    for number, line in enumerate(text.split("\n" if "\n" in text else "\r"), 1):
        if line.strip()[:1] not in ("", "#"):
            yield f"line {number}", line.removesuffix("\r")


def created_of(items: Iterable[Item], places: Iterable[object] = ()) -> str:
    """Stands in for `created`: a digest of what a list says, whatever its spelling."""
    facts = [[(item.path, item.objects[0].digests) for item in items], list(places)]
    return f"sha256:{hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:16]}"
