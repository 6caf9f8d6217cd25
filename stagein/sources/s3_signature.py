"""AWS Signature Version 4, for requests with no body.

botocore's signer costs a sixth of all the time that a tiny object takes. A test holds this to it.
"""

import hashlib
import hmac
import time
from functools import lru_cache
from urllib.parse import SplitResult

_EMPTY_SHA256 = hashlib.sha256().hexdigest()
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def signed_headers(
    method: str, url: SplitResult, region: str, key_id: str, secret: str, token: str | None
) -> dict[str, str]:
    """The URL's path and query are escaped already."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    scope = f"{now[:8]}/{region}/s3/aws4_request"
    headers = {"x-amz-content-sha256": _EMPTY_SHA256, "x-amz-date": now}
    if token:
        headers["x-amz-security-token"] = token
    host = url.netloc.rpartition("@")[2].lower().removesuffix(_DEFAULT_PORTS[url.scheme])
    covered = {"host": host} | headers  # in the order of their names
    names = ";".join(covered)
    pairs = sorted(pair.partition("=")[::2] for pair in url.query.split("&") if pair)
    query = "&".join(map("=".join, pairs))
    lines = "".join(f"{name}:{value}\n" for name, value in covered.items())
    request = "\n".join([method, url.path or "/", query, lines, names, _EMPTY_SHA256])
    claim = f"AWS4-HMAC-SHA256\n{now}\n{scope}\n{hashlib.sha256(request.encode()).hexdigest()}"
    signature = hmac.digest(_key_for(secret, scope), claim.encode(), "sha256").hex()
    proof = f"Credential={key_id}/{scope}, SignedHeaders={names}, Signature={signature}"
    return headers | {"Authorization": f"AWS4-HMAC-SHA256 {proof}"}


@lru_cache(maxsize=4)
def _key_for(secret: str, scope: str) -> bytes:
    key = f"AWS4{secret}".encode()
    for part in scope.split("/"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key
