"""Ties a server's tag to its URL.

An ETag tells apart only the versions at one URL: nginx gives the same one to all files of one size
and second. A signature is left out, so that a URL which is signed anew keeps its tag, and so that
nothing which is stored depends on a secret.
"""

import hashlib
import os
import re
from urllib.parse import unquote

from stagein.sources.redaction import without_login

# A plain `key` is not among them, since it may name the object.
_CREDENTIAL = re.compile(
    r"(.*[-_.])?(sig|sign|auth|authorization|jwt|hmac|pwd|hdnts|delegation)"
    r"|.*(signature|token|secret|passw(or)?d|credentials?|(api|access|account|auth)[-_]?key)_*"
)
# What a signer adds beside the signature. Alone, such a name may mean anything.
_OF_A_SIGNATURE = re.compile(
    r"x-(amz|goog|oss|obs|tos|cos)-(?!process).*|.*access(key)?id"  # S3 and its like, and GCS
    r"|s[eiprstv]|s[er]t|sk[estv]|s[ip]p|spr|ses|sdd|s(ko|kt|ao|uo|c|duo|kdut)id"  # Azure
    r"|policy|key-pair-id|hash-algorithm"  # CloudFront
    r"|q-(ak|sign-.*|key-time|.*-list)|temp_url_.*"  # Tencent and Swift
    r"|exp|expir(es|y|ation)(_at|_in)?|nonce|oauth_.*"
)


def tied_tag(tag: str | None, url: str) -> str | None:
    return tag and f"{hashlib.sha256(os.fsencode(unsigned(url))).hexdigest()[:12]}:{tag}"


def own_tag(tied: str | None) -> str | None:
    """The server's tag within a tied one."""
    return tied and tied.partition(":")[2]


def unsigned(url: str) -> str:
    """The URL without its login and its signature. What chooses the object stays."""
    place, _, query = without_login(url).partition("?")
    named = [(unquote(p.partition("=")[0]).strip().lower(), p) for p in re.split("[&;]", query)]
    kept = [(name, pair) for name, pair in named if not _CREDENTIAL.fullmatch(name)]
    if len(kept) < len(named):
        query = "&".join(pair for name, pair in kept if not _OF_A_SIGNATURE.fullmatch(name))
    return f"{place}?{query}" if query else place
