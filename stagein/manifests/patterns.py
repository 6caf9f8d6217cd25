"""Brace patterns, such as train-{000000..000146}.tar, as bash and WebDataset expand them."""

import re

from stagein.errors import ManifestError
from stagein.manifests.text import MAX_MANIFEST_BYTES
from stagein.sources.urls import LOCAL, WEB, protocol_of, url_parts

MAX_EXPANSION = 1_000_000
MAX_PATTERN_CHARACTERS = 4096
_BRACES = re.compile(r"\{[^{}]*(?:,|\.\.)[^{}]*\}")


def is_pattern(url: str) -> bool:
    """Whether it has the form of one. Braces in a web URL's query mean themselves."""
    pattern = _split_query(url)[0]
    return (
        "{" in pattern and len(pattern) <= MAX_PATTERN_CHARACTERS and bool(_BRACES.search(pattern))
    )


def could_be_a_name(url: str) -> bool:
    """False for braces in a host, a bucket or a repository, where nothing can be asked for."""
    if protocol_of(url) == "hf":
        return "{" not in "/".join(url.split("/")[: 5 if url.startswith("hf://datasets/") else 4])
    return protocol_of(url) == LOCAL or "{" not in url_parts(url).root


def expand(url: str, where: str, room: int = MAX_EXPANSION) -> list[str]:
    """The URLs of a pattern, if they are at most `room`."""
    import bracex

    pattern, query = _split_query(url)
    urls, characters = [], 0
    try:
        # In a name, "\" and "$" are no more special than any other character.
        escaped = re.sub(r"[\\$]", r"\\\g<0>", pattern)
        for expanded in bracex.iexpand(escaped, limit=max(room, 1)):
            urls.append(expanded + query)
            if (characters := characters + len(urls[-1])) > MAX_MANIFEST_BYTES:
                raise ManifestError(f"{where} expands to over {MAX_MANIFEST_BYTES >> 20} MiB")
    except bracex.ExpansionLimitException:
        raise ManifestError(f"{where} takes the expansion past {MAX_EXPANSION:,} URLs") from None
    except RecursionError:
        raise ManifestError(f"{where} has braces that are nested too deep") from None
    return urls


def fixed_folder(url: str) -> str:
    """What all of a pattern's URLs start with, up to its last slash."""
    return url[: url.rfind("/", 0, url.index("{")) + 1]


def _split_query(url: str) -> tuple[str, str]:
    before, mark, query = url.partition("?") if protocol_of(url) in WEB else (url, "", "")
    return before, mark + query
