"""What each data set was last synced with, so that a change while the node was down is seen.

Kubernetes restarts a node for every change of its config, so there that is the usual way.
"""

import hashlib
import json

from stagein.fleet.config import Config, Dataset
from stagein.node.state import StateFile
from stagein.options import Role
from stagein.staging.job import SyncOptions


def fingerprint(dataset: Dataset) -> str:
    """A hash of what the config asks for, since a source's URL may hold a secret.

    It leaves out defaults, so that an option which a new release adds is no change.
    """
    job, unset = dataset.job, SyncOptions(node=dataset.job.options.node)
    given = job.options.with_roles(Role.CONTENT, Role.GUARD)
    asked = {name: value for name, value in given.items() if value != getattr(unset, name)}
    asked |= {"source": job.source, "dest": str(job.destination.root)}
    return hashlib.sha256(json.dumps(asked, sort_keys=True).encode()).hexdigest()


class SyncedConfig:
    def __init__(self, node: str) -> None:
        self._file = StateFile(f"synced-{node}")

    def changed_in(self, config: Config) -> set[str]:
        """The data sets that were last synced otherwise. One that is new counts as unchanged."""
        now = {name: fingerprint(dataset) for name, dataset in config.datasets.items()}
        self._file.save(now | self._file.content)
        return {name for name in now if now[name] != self._file.content[name]}

    def note(self, dataset: Dataset) -> None:
        """Records a sync that has succeeded."""
        self._file.save(self._file.content | {dataset.name: fingerprint(dataset)})
