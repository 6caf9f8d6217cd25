"""How the `webdataset` library groups a tar's files into samples."""

import re

_METADATA = re.compile(r"__[^/]*__($|/)")


def split_name(name: str) -> tuple[str, str] | None:
    """A regular file's key and field, or None if the library skips it."""
    base = name.rfind("/") + 1
    dot = name.find(".", base)
    if dot < 1 or (name[0] == "_" and _METADATA.match(name)):
        return None
    if dot == base or "\n" in name:
        # The library's pattern then takes in the folders above, which must have no dot either.
        reach = min(dot - 1, name.find("\n") if "\n" in name else dot)
        if "." in name[name.rfind("/", 0, reach) + 1 : dot]:
            return None
    return name[:dot], name[dot + 1 :].lower()
