"""From a config's bytes to its TOML, and the types of its values."""

import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any
from zoneinfo import ZoneInfo

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, ValidationInfo

from stagein.decoding import NotText, decode
from stagein.destination.layout import Destination
from stagein.errors import UsageError
from stagein.fleet.schedule import parse_cron
from stagein.impostors import name_impostor
from stagein.sources import absolute_url, redact
from stagein.sources.urls import HUB, WEB, protocol_of
from stagein.units import parse_duration, parse_size

MAX_CONFIG_BYTES = 1 << 20
# What pasting from a page or a chat brings: no-break spaces around a key, and code fences.
_LINE_START = re.compile(r"^[^\S\n]*(?:```.*|([\w-]+)[^\S\n]*(=)[^\S\n]*)?", re.MULTILINE)


def read_toml(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"{error.strerror}. Give the path of the node's TOML config.") from None
    if len(content) > MAX_CONFIG_BYTES:
        raise UsageError("it is over 1 MiB. Give the path of the node's TOML config.")
    if impostor := name_impostor(content):
        raise UsageError(f"it is {impostor}, not TOML.")
    try:
        text = "".join(decode([content])).rstrip("\0\x1a")  # the end marks of old editors
    except NotText as error:
        raise UsageError(f"byte {error.offset} is not text. Save the file as UTF-8.") from None
    try:
        return tomllib.loads(_LINE_START.sub(r"\1\2", text))
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f'it is not valid TOML: {error}. Each key comes once, and text goes in "plain quotes".'
        ) from None


def require_name(value: object) -> str:
    """Refuses what cannot name a folder, a deployment and a Parquet partition."""
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,99}", value):
        raise UsageError(
            f"{value!r} cannot be a name. Use up to 100 of A-Z, a-z, 0-9, '.', '_' and '-', "
            "starting with a letter or digit."
        )
    return value


def _zone(value: object) -> ZoneInfo:
    try:
        return ZoneInfo(str(value).strip())
    except (KeyError, ValueError, OSError):
        raise UsageError(f'{value!r} is not a time zone. Write it like "Europe/Paris".') from None


def _url(text: str, info: ValidationInfo) -> str:
    """A relative path starts at the config's folder, which is the validation's context."""
    is_url = "://" in text
    return absolute_url(
        text if is_url else os.path.join(str(info.context), os.path.expanduser(text))
    )


def _folder(text: str, info: ValidationInfo) -> str:
    return str(Destination.at(text if "://" in text else _url(text, info)).root)


def _writable(url: str) -> str:
    if protocol_of(url) in (*WEB, HUB):
        raise UsageError(f"{redact(url)} cannot take the catalogs. Use a folder or an s3:// URL.")
    return url


def _address(value: object) -> str:
    found = re.fullmatch(r"([\w.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})", str(value).strip())
    if not found or int(found[2]) > 65535:
        raise UsageError('it must be "HOST:PORT", such as "0.0.0.0:7070" for every interface.')
    return found[0]


def _peer_url(url: str) -> str:
    """It is posted on the server, so it may hold no login and no query."""
    if not re.fullmatch(r"https?://[^\s/@?#]+[^\s@?#]*", url):
        raise UsageError('it must be like "http://gpu-017:7070", with no login and no query.')
    return url.rstrip("/")


def _file(text: str, info: ValidationInfo) -> str:
    path = os.path.join(str(info.context), os.path.expanduser(text))
    if not os.path.isfile(path):
        raise UsageError(f"there is no file {path}. Give the path of a PEM file.")
    return path


_one_or_more = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
Text = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[^\x00]+$")]
Texts = Annotated[tuple[Text, ...], _one_or_more]
Name = Annotated[str, BeforeValidator(require_name)]
Size = Annotated[int, BeforeValidator(lambda value: parse_size(str(value)))]
Rate = Annotated[Size, Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(parse_duration)]
Timeout = Annotated[Seconds, Field(gt=0)]
Zone = Annotated[ZoneInfo, BeforeValidator(_zone)]
Cron = Annotated[Text, AfterValidator(parse_cron)]
Url = Annotated[Text, AfterValidator(_url)]
Urls = Annotated[tuple[Url, ...], _one_or_more]
WritableUrl = Annotated[Url, AfterValidator(_writable)]
Address = Annotated[str, BeforeValidator(_address)]
PeerUrl = Annotated[Text, AfterValidator(_peer_url)]
File = Annotated[Text, AfterValidator(_file)]
Folder = Annotated[Text, AfterValidator(_folder)]
