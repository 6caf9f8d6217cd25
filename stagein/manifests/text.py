"""From a manifest's bytes, however they were saved or pasted, to its JSON object.

The entries of `files` may be millions, so `read` sets them aside on disk, a run at a time. Python's
own parser reads both the runs and the rest, since names may hold lone surrogates.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from stagein.decoding import NotText, decode
from stagein.errors import ManifestError
from stagein.impostors import name_impostor
from stagein.spool import Spool

MAX_FILE_BYTES = 2 << 30
MAX_ENTRIES = 5_000_000
# Of what is held in memory: all but the entries of `files`, or of a checksum list.
MAX_MANIFEST_BYTES = 128 << 20
MAX_VALUES = 5_000_000
WINDOW_BYTES = 1 << 20
MAX_NESTING = 64
_START = re.compile(r"^[^\S\n]*\{", re.MULTILINE)
_ODD_INDENT = re.compile(r"^[^\S\n]+", re.MULTILINE)
# Each value but the outermost follows a comma or an opening bracket that is in no string.
_UP_TO_A_VALUE = r'(?:[^",{[]++|"(?:[^"\\]++|\\.)*+"|[{[]\s*+[]}])*+[,{[]'
# Closing fences from chat, and end-of-file marks from old editors.
_HARMLESS_TAIL = re.compile(r"[\s`\x00\x1a]*")
_FILES = re.compile(r'"files"\s*:\s*\{')
_BETWEEN_ENTRIES = re.compile(r'\}\s*(,)\s*"')
_MOST_GUESSES = 8
_MOST_IN_AN_ENTRY = 2 << 20  # characters; from a longer one on, all stay in memory


def require_size(size: int, most: int = MAX_MANIFEST_BYTES) -> None:
    if size > most:
        raise ManifestError(
            f"it has {size:,} bytes, and a manifest may have {most:,} ({most >> 20:,} MiB)"
        )


def require_room(size: int = 0, entries: int = 0) -> None:
    """The limits of a transfer manifest, and of a checksum list."""
    require_size(size, MAX_FILE_BYTES)
    if entries > MAX_ENTRIES:
        raise ManifestError(f"it has over {MAX_ENTRIES:,} entries")


def parse(content: bytes) -> dict[str, Any]:
    """The whole document, in memory."""
    require_size(len(content))
    return _document("".join(decoded([content])), _Entries())


def read(chunks: Iterable[bytes]) -> dict[str, Any]:
    """The document, in which a long `files` is a mapping on disk, to be read in order."""
    windows, entries, guesses = decoded(chunks), _Entries(), _MOST_GUESSES
    text = next(windows, "")
    searched = 0
    for window in windows:
        text += window
        while guesses and (opening := _FILES.search(text, searched)):
            searched, guesses = opening.end(), guesses - 1
            if _opens_files(head := text[:searched]):
                text, guesses = head + entries.take(head, text[searched:], windows), 0
        searched = max(searched, len(text) - len(window))
        if len(text) > MAX_MANIFEST_BYTES:
            raise ManifestError(
                f"it has over {MAX_MANIFEST_BYTES >> 20} MiB besides the entries of `files`"
            )
    document = _document(text, entries)
    if entries:
        entries.last = document["files"]
        require_room(entries=len(entries))
        document["files"] = entries
    return document


def decoded(chunks: Iterable[bytes], is_list: bool = False) -> Iterator[str]:
    """The text, a window at a time. In a list, a file's name may be any bytes."""
    windows = (c[at : at + WINDOW_BYTES] for c in chunks for at in range(0, len(c), WINDOW_BYTES))
    head = next(windows, b"")
    if impostor := name_impostor(head):
        raise ManifestError(f"it is {impostor}, not {'a list' if is_list else 'JSON'}")
    errors = "surrogateescape" if is_list else "strict"
    try:
        yield from decode(chain([head], windows), errors, keep_cr=is_list)
    except NotText as bad:
        raise ManifestError(f"it is not {bad.encoding.upper()} text at byte {bad.offset}") from None


class _Entries(Mapping[str, Any]):
    """The members of `files`: runs of their text, and the last few, which stay in the document."""

    def __init__(self) -> None:
        self.last: dict[str, Any] = {}
        self._runs = Spool[str](bulky=True)
        self._count = 0
        self._gap_start = self._gap_end = (1, 1)  # the line and column of all that was taken

    def take(self, head: str, text: str, windows: Iterator[str]) -> str:
        """Takes runs from `text` and what follows it. Returns the text after the last run."""
        self._gap_start = self._gap_end = _after(head, (1, 1))
        while True:
            try:
                length = self._take_run(text)
            except (ValueError, RecursionError):
                _document(head + text, self)  # finds the error again, and gives it its place
                return text
            if length is None or (not length and len(text) > _MOST_IN_AN_ENTRY):
                return text
            self._gap_end = _after(text[:length], self._gap_end)
            text = text[length:]
            if (window := next(windows, None)) is None:
                return text
            text += window

    def place(self, line: int, column: int) -> tuple[int, int]:
        """From a place in the text that is left, to the same in the file."""
        (start_line, start_column), (end_line, end_column) = self._gap_start, self._gap_end
        if (line, column) < self._gap_start:
            return line, column
        moved = end_column - start_column if line == start_line else 0
        return line + end_line - start_line, column + moved

    def _take_run(self, text: str) -> int | None:
        """Returns its length with its comma: 0 if there is none, and None if `files` ends here.

        A guess at a comma between two entries is right if all before it reads as an object.
        """
        for comma in islice(_commas_from_the_end(text), _MOST_GUESSES):
            run = f"{{{text[:comma]}}}"
            run = run if run.isascii() else _ODD_INDENT.sub(" ", run)
            try:
                entries, end = _parse_at(run, 0)
            except json.JSONDecodeError as error:
                if error.pos >= len(run) - 1 or error.msg.startswith("Unterminated"):
                    continue
                raise
            if end < len(run):
                return None
            if "[" in run or run.count("{") > len(entries) + 1:
                _require_shallow({"files": entries})
            self._count += len(entries)
            require_room(entries=self._count)
            self._runs.append(run)
            return comma + 1
        return 0

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        for entries in chain(map(json.loads, self._runs), [self.last]):
            yield from entries.items()

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.items())

    def __len__(self) -> int:
        return self._count + len(self.last)

    def __getitem__(self, wanted: str) -> Any:
        for name, entry in self.items():
            if name == wanted:
                return entry
        raise KeyError(wanted)


def _commas_from_the_end(text: str) -> Iterator[int]:
    end = len(text)
    while (end := text.rfind("}", 0, end)) >= 0:
        if between := _BETWEEN_ENTRIES.match(text, end):
            yield between.start(1)


def _after(text: str, start: tuple[int, int]) -> tuple[int, int]:
    """The line and column that follow `text`, which begins at `start`."""
    lines = text.count("\n")
    return start[0] + lines, len(text) - text.rfind("\n") if lines else start[1] + len(text)


def _opens_files(head: str) -> bool:
    """Whether it ends with the opening of the document's own `files`."""
    with suppress(ManifestError):
        return list(_document(head + "}}", _Entries()))[-1] == "files"
    return False


def _document(text: str, taken: _Entries) -> dict[str, Any]:
    require_few_values(text)
    if "\xa0" in text:
        text = _ODD_INDENT.sub(" ", text)
    try:
        document, end = _parse_at(text, _start(text))
    except json.JSONDecodeError as error:
        cut = not text[error.pos :].strip() or error.msg.startswith("Unterminated")
        cause = "it is cut short" if cut else f"it is not valid JSON ({error.msg})"
        line, column = taken.place(error.lineno, error.colno)
        raise ManifestError(f"{cause} at line {line}, column {column}") from None
    except RecursionError:
        raise _too_deep() from None
    except ValueError:
        raise ManifestError("it holds a number with thousands of digits") from None
    if not _HARMLESS_TAIL.fullmatch(text, end):
        line, _ = taken.place(*_after(text[:end], (1, 1)))
        raise ManifestError(f"more text follows the JSON, which ends at line {line}")
    _require_shallow(document)
    return dict(document)


def _parse_at(text: str, start: int) -> tuple[dict[str, Any], int]:
    return json.JSONDecoder(object_pairs_hook=_object).raw_decode(text, start)


def has_object(text: str) -> bool:
    """Whether a line begins a JSON object, as no line of a list does."""
    return bool(_START.search(text))


def require_few_values(text: str) -> None:
    """Counts them before they are built, which could take all memory."""
    if sum(map(text.count, ",{[")) >= MAX_VALUES:
        too_many = re.compile(f"(?:{_UP_TO_A_VALUE}){{{MAX_VALUES}}}+")
        if too_many.match(text, _start(text)):
            raise ManifestError(f"it has over {MAX_VALUES:,} values")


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
