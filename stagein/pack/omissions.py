"""What is left out unless --include names it: credentials, and a Hugging Face cache's litter."""

import os
import re
from pathlib import Path

CREDENTIALS = "they may hold credentials"
LITTER = "they are no data of a Hugging Face cache"

_CREDENTIAL_NAMES = {
    *(".netrc", "_netrc", ".git-credentials", ".pgpass", ".env", ".pypirc", ".npmrc"),
    *(".s3cfg", ".boto", ".passwd-s3fs", "rclone.conf", "kaggle.json"),
    *("application_default_credentials.json", ".aws", ".azure", ".ssh", ".gnupg"),
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519"),
}
_CREDENTIAL_ENDINGS = ("/.docker/config.json", "/.kube/config", "/.config/gcloud")
_HUB_TOKEN_NAMES = {"token", "stored_tokens"}
_HUB_TOKEN = re.compile(rb"\bhf_\w")
_REPOSITORY = re.compile(r"(models|datasets|spaces)--")


def reason_to_omit(root: Path, path: str) -> str | None:
    location, name = f"{root}/{path}", path.rpartition("/")[2]
    if is_credential(location):
        return CREDENTIALS
    if name == ".git" or name.endswith(".incomplete"):
        above = (root / parent for parent in Path(path).parents)
        if _REPOSITORY.match(root.name) or any(map(_is_hub_cache, above)):
            return LITTER
    return None


def is_credential(location: str) -> bool:
    folder, _, name = location.rpartition("/")
    if name in _HUB_TOKEN_NAMES and os.path.isfile(location):  # a corpus may have a `token` too
        if _is_hub_cache(Path(folder)):
            return True
        with open(location, "rb") as file:
            return bool(_HUB_TOKEN.search(file.read(4096)))
    return name in _CREDENTIAL_NAMES or location.endswith(_CREDENTIAL_ENDINGS)


def _is_hub_cache(folder: Path) -> bool:
    """Whether it is an HF_HOME, the cache in one, or where `hf download` keeps its state."""
    return (
        folder.name.lstrip(".") == "huggingface"
        or (folder / "hub").is_dir()
        or any(map(_REPOSITORY.match, os.listdir(folder)))
    )
