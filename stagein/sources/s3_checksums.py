"""The checksum of a whole object that an S3 answer states."""

import base64
import re
from collections.abc import Mapping
from contextlib import suppress

from stagein.model import Digests
from stagein.sources.ranged import bare_etag

CHECKSUM_MODE = {"x-amz-checksum-mode": "ENABLED"}
_STRONGEST_FIRST = ("sha256", "sha1", "crc64nvme", "crc32c", "crc32")
# The stores that document a plain ETag as the MD5. Others may use any 32 hex digits.
_MD5_SERVERS = re.compile("AmazonS3|MinIO|cloudflare|Ceph", re.IGNORECASE)
_MD5 = re.compile("[0-9a-f]{32}")


def from_base64(algorithm: str, text: str) -> Digests:
    """Empty for a checksum of the parts' checksums, which ends in `-N`."""
    with suppress(ValueError):
        if digest := base64.b64decode(text, validate=True).hex():
            return ((algorithm, digest),)
    return ()


def digests_in(headers: Mapping[str, str]) -> Digests:
    if headers.get("x-amz-checksum-type") != "COMPOSITE":
        for algorithm in _STRONGEST_FIRST:
            stated = headers.get(f"x-amz-checksum-{algorithm}")
            if stated and (digests := from_base64(algorithm, stated)):
                return digests
    # A multipart upload's ETag ends in `-N`, and that of an object under a key of its owner's
    # only looks like an MD5.
    etag = bare_etag(headers.get("etag", "")).lower()
    has_own_key = headers.get("x-amz-server-side-encryption", "AES256") != "AES256"
    if _MD5.fullmatch(etag) and not has_own_key and _MD5_SERVERS.search(headers.get("server", "")):
        return (("md5", etag),)
    return ()
