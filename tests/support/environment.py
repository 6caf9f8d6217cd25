"""An environment that holds nothing of the user's and points at nothing beyond loopback."""

import os
from pathlib import Path

from tests.support.servers import NO_TELEMETRY

# HF_HUB_* and HF_ENDPOINT stay: they say how this machine reaches the Hub.
USER_SETTINGS = ("AWS_", "S3_", "PREFECT_", "FSSPEC_", "RCLONE_", "HF_TOKEN", "HUGGING_FACE_")
NOTHING_LISTENS = "http://127.0.0.1:1"


def isolate(home: Path) -> None:
    """Change this process's environment, and so that of all that it starts."""
    for name in [name for name in os.environ if name.startswith(USER_SETTINGS)]:
        del os.environ[name]
    # With it set, every command that a test starts compiles its imports again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ.update(
        NO_TELEMETRY,
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL=NOTHING_LISTENS,
        BOTO_CONFIG=os.devnull,
        FSSPEC_CONFIG_DIR=str(home / "fsspec"),
        HF_HOME=str(home / "huggingface"),
        HF_HUB_DISABLE_TELEMETRY="1",
        PREFECT_HOME=str(home / "prefect"),
        STAGEIN_HOME=str(home / "stagein"),
    )
