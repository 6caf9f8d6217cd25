"""The `version` that a stage will give, where a manifest tells it beforehand."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from stagein.model import Item, Manifest


def version_keys(version: str, items: Iterable[Item]) -> dict[str, str]:
    """A manifest's keys for its version. The check ties it to the items, so an edit voids it."""
    facts = json.dumps([version, sorted(item.identity for item in items)])
    return {"version": version, "version_check": hashlib.sha256(facts.encode()).hexdigest()[:32]}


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
