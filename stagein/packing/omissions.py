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
    *("id_rsa", "id_dsa", "id_ecdsa", "id_ed25519", "id_ecdsa_sk", "id_ed25519_sk"),
    *(".env.local", ".env.production", ".envrc", ".vault-token", ".dockercfg"),
}
_CREDENTIAL_ENDINGS = (
    *("/.docker/config.json", "/.kube/config", "/.mc/config.json"),
    *("/.config/gcloud", "/.config/gh"),
)
_HUB_TOKEN_NAMES = {"token", "stored_tokens"}
_HUB_TOKEN = re.compile(rb"\bhf_\w")
# As `git clone https://user:TOKEN@host` and CI's checkouts leave them.
_GIT_SECRET = re.compile(
    rb"https?://[^/\s]*(:|hf_|gh[opsu]_|github_pat_)[^/\s]*@|(?i:authorization:)"
)
_SEARCHED_BYTES = 4096
_REPOSITORY = re.compile(r"(models|datasets|spaces)--")


def reason_to_omit(root: Path, path: str, target: str) -> str | None:
    """`target` is where the path lies once the links that are followed are resolved."""
    location, name = f"{root}/{path}", path.rpartition("/")[2]
    if _is_credential(location) or (target != location and _leads_to_credential(root, target)):
        return CREDENTIALS
    if name == ".git" or name.endswith(".incomplete"):
        above = (root / parent for parent in Path(path).parents)
        if _REPOSITORY.match(root.name) or any(map(_is_hub_cache, above)):
            return LITTER
    return None


def _leads_to_credential(root: Path, target: str) -> bool:
    """Whether it is one, or lies in a folder of them that the packed folder does not lie in."""
    folders = (above for above in Path(target).parents if not root.is_relative_to(above))
    return any(_is_credential(str(each)) for each in (target, *folders))


def _is_credential(location: str) -> bool:
    folder, _, name = location.rpartition("/")
    if name in _HUB_TOKEN_NAMES and os.path.isfile(location):  # a corpus may have a `token` too
        return _is_hub_cache(Path(folder)) or _holds(location, _HUB_TOKEN)
    if name == "config" and folder.endswith("/.git") and os.path.isfile(location):
        return _holds(location, _GIT_SECRET)
    return name in _CREDENTIAL_NAMES or location.endswith(_CREDENTIAL_ENDINGS)


def _holds(location: str, secret: re.Pattern[bytes]) -> bool:
    with open(location, "rb") as file:
        return bool(secret.search(file.read(_SEARCHED_BYTES)))


def _is_hub_cache(folder: Path) -> bool:
    """Whether it is an HF_HOME, the cache in one, or where `hf download` keeps its state."""
    return (
        folder.name.lstrip(".") == "huggingface"
        or (folder / "hub").is_dir()
        or any(map(_REPOSITORY.match, os.listdir(folder)))
    )
