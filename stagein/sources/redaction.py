"""Takes secrets out of text that is about to be shown or stored."""

import os
import re

SECRET_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_CONNECTION_STRING",
    "AZURE_STORAGE_SAS_TOKEN",
    "HF_TOKEN",
    "HUGGING_FACE_HUB_TOKEN",
    "PREFECT_API_AUTH_STRING",
    "PREFECT_API_KEY",
    "PREFECT_SERVER_API_AUTH_STRING",
)
# A shorter value, such as "test", would blank ordinary words.
SHORTEST_SECRET = 8

# Whatever is not a host and port may be a password, even with an unescaped "/" or "@" in it.
_HOST = r"(?:\[[^]]*\]|[^/:@?#]*)(?::\d*)?[/?#]"
_USERINFO = re.compile(rf"(?<=://)(?!{_HOST}|[^/]*::\w+://)[^@]*@(?:[^/?#@]*@)*")
_URL = re.compile(r"(?<!file)(?<!\bhf)://\S+")
_QUERY = re.compile(r"[?#].*?(?=[.,:;)'\">]*$)")


def redact(text: str) -> str:
    """`text` without the values of secret variables, and its URLs with only host and path."""
    text = _URL.sub(lambda url: _QUERY.sub("", _USERINFO.sub("", url[0])), text)
    for variable in SECRET_VARIABLES:
        secret = os.environ.get(variable, "").strip()
        if len(secret) >= SHORTEST_SECRET:
            text = text.replace(secret, "***")
    return text
