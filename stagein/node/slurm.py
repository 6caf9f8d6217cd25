"""Tells Slurm which data sets are ready on a node, as features that jobs can ask for."""

import re
import subprocess
from collections.abc import Iterable, Set
from typing import NamedTuple

from stagein.errors import SourceUnavailable, UsageError

PREFIX = "stagein-"  # every other feature is the site's
_KINDS = ("AvailableFeatures", "ActiveFeatures")


class FeatureChange(NamedTuple):
    features: list[str]
    added: list[str]
    removed: list[str]
    released_jobs: list[str]


def set_features(node: str, ready: Iterable[str]) -> FeatureChange:
    """Makes the node's features name just these data sets. It writes only if they differ."""
    ours = sorted(PREFIX + name for name in ready)
    before = _features_of(node)
    after = {
        kind: [one for one in features if not one.startswith(PREFIX)] + ours
        for kind, features in before.items()
    }
    if any(set(before[kind]) != set(after[kind]) for kind in _KINDS):
        # Both, since Slurm would otherwise make every available feature active.
        settings = (f"{kind}={','.join(features)}" for kind, features in after.items())
        _run("scontrol", "update", f"NodeName={node}", *settings)
    had = {one for one in before["ActiveFeatures"] if one.startswith(PREFIX)}
    added = set(ours) - had
    released = _release_jobs_that_need(added) if added else []
    return FeatureChange(ours, sorted(added), sorted(had - set(ours)), released)


def _features_of(node: str) -> dict[str, list[str]]:
    shown = _run("scontrol", "show", "node", node)
    if re.findall(r"(?m)^NodeName=(\S+)", shown) != [node]:
        raise UsageError(f"{node!r} is not the name of one Slurm node. Give it with --node.")
    listed = dict(re.findall(r"(?m)^ +(\w+Features)=(\S*)", shown))
    return {
        kind: [one for one in listed[kind].split(",") if one not in ("", "(null)")]
        for kind in _KINDS
    }


def _release_jobs_that_need(features: Set[str]) -> list[str]:
    """Slurm holds a queued job once too few nodes have its feature, and never looks again."""
    queue = _run("squeue", "--noheader", "--all", "--array", "--states=PD", "--format=%i %r %f")
    jobs = [
        job
        for job, constraint in re.findall(r"(?m)^(\S+) BadConstraints (.*)", queue)
        if features & set(re.findall(r"[\w.-]+", constraint))
    ]
    if jobs:
        _run("scontrol", "release", *jobs)
    return jobs


def _run(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, check=False, errors="replace")
    except OSError as error:
        raise UsageError(
            f"Cannot run {command[0]}: {error.strerror}. Put Slurm's commands on PATH."
        ) from None
    if done.returncode == 0:
        return done.stdout
    said = f"`{' '.join(command[:3])}` failed: {(done.stderr or done.stdout).strip().rstrip('.')}."
    if "Unable to contact" in said:
        raise SourceUnavailable(f"{said} See that slurmctld runs.")
    raise UsageError(f"{said} Run this as root on a Slurm node, and name that with --node.")
