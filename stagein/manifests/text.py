"""From a manifest's bytes, however they were saved or pasted, to its JSON object."""

import json
import re
from typing import Any

from stagein.errors import ManifestError
from stagein.impostors import name_impostor

MAX_MANIFEST_BYTES = 128 << 20
MAX_VALUES = 5_000_000
MAX_NESTING = 64
_START = re.compile(r"^[^\S\n]*\{", re.MULTILINE)
_ODD_INDENT = re.compile(r"^[^\S\n]+", re.MULTILINE)
# Each value but the outermost follows a comma or an opening bracket that is in no string.
_UP_TO_A_VALUE = r'(?:[^",{[]++|"(?:[^"\\]++|\\.)*+"|[{[]\s*+[]}])*+[,{[]'
# Closing fences from chat, and end-of-file marks from old editors.
_HARMLESS_TAIL = re.compile(r"[\s`\x00\x1a]*")


def require_size(size: int) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise ManifestError(
            f"it has {size:,} bytes, and a manifest may have {MAX_MANIFEST_BYTES:,} "
            f"({MAX_MANIFEST_BYTES >> 20} MiB)"
        )


def parse(content: bytes) -> dict[str, Any]:
    require_size(len(content))
    if impostor := name_impostor(content):
        raise ManifestError(f"it is {impostor}, not JSON")
    text = _decode(content).replace("\r\n", "\n").replace("\r", "\n")
    require_few_values(text)
    if "\xa0" in text:
        text = _ODD_INDENT.sub(" ", text)
    try:
        document, end = json.JSONDecoder(object_pairs_hook=_object).raw_decode(text, _start(text))
    except json.JSONDecodeError as error:
        cut = not text[error.pos :].strip() or error.msg.startswith("Unterminated")
        cause = "it is cut short" if cut else f"it is not valid JSON ({error.msg})"
        raise ManifestError(f"{cause} at line {error.lineno}, column {error.colno}") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        raise ManifestError("it holds a number with thousands of digits") from None
    if not _HARMLESS_TAIL.fullmatch(text, end):
        line = text.count("\n", 0, end) + 1
        raise ManifestError(f"more text follows the JSON, which ends at line {line}")
    _require_shallow(document)
    return dict(document)


def has_object(text: str) -> bool:
    """Whether a line begins a JSON object, as no line of a list does."""
    return bool(_START.search(text))


def require_few_values(text: str) -> None:
    """Counts them before they are built, which could take all memory."""
    if sum(map(text.count, ",{[")) >= MAX_VALUES:
        too_many = re.compile(f"(?:{_UP_TO_A_VALUE}){{{MAX_VALUES}}}+")
        if too_many.match(text, _start(text)):
            raise ManifestError(f"it has over {MAX_VALUES:,} values")


def _decode(content: bytes) -> str:
    encoding = json.detect_encoding(content)
    try:
        return content.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        raise ManifestError(f"it is not {encoding.upper()} text at byte {error.start}") from None


def _start(text: str) -> int:
    """Where the JSON begins, below any title."""
    if re.match(r"\s*\[\s*[\[\]{\"\d]", text):
        raise ManifestError("it is a JSON list, and a manifest is a JSON object")
    if line_start := _START.search(text):
        return line_start.end() - 1
    if "{" not in text:
        raise ManifestError("it holds no JSON object" if text.strip() else "it is empty")
    return text.index("{")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ManifestError(f"the key {key!r} appears twice")
            seen.add(key)
    return found


def _require_shallow(document: dict[str, Any]) -> None:
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        values = (v for held in level for v in (held.values() if isinstance(held, dict) else held))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise _too_deep()


def _too_deep() -> ManifestError:
    return ManifestError(f"it is nested over {MAX_NESTING} levels deep")
