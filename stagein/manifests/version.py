"""The `version` that a stage will give, where a manifest tells it beforehand."""

import json
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

from stagein.manifests.created import sha256_of_text
from stagein.model import Item, Manifest
from stagein.spool import json_list, sorted_spool


def version_keys(version: str, items: Iterable[Item]) -> dict[str, str]:
    """A manifest's keys for its version. The check ties it to the items, so an edit voids it."""
    identities = json_list(sorted_spool(item.identity for item in items))
    facts = chain([f"[{json.dumps(version)}, "], identities, ["]"])
    return {"version": version, "version_check": sha256_of_text(facts)[:32]}


def stated_version(document: Mapping[str, Any]) -> tuple[str, str] | None:
    """What a transfer manifest claims, with its check, for `Manifest.stated_version`."""
    version, check = document.get("version"), document.get("version_check")
    return (version, check) if isinstance(version, str) and isinstance(check, str) else None


def known_version(manifest: Manifest) -> str | None:
    """The stated version, if it was stated for exactly these items: none edited or left out."""
    if manifest.stated_version is None:
        return None
    version, check = manifest.stated_version
    return version if version_keys(version, manifest.items)["version_check"] == check else None
