"""Checksum lists, as GNU coreutils, BSD, `openssl dgst` and BagIt write them.

A line means what it means to `sha256sum -c`.
"""

import logging
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import unquote

from stagein.errors import ManifestError
from stagein.manifests import fields, lines, text
from stagein.manifests.context import ReadContext
from stagein.manifests.cross_checked import cross_checked
from stagein.model import Item, Manifest, SourceObject
from stagein.spool import Spool, sorted_spool

_WORD = "(?:md5|sha(?:1|224|256|384|512)|b2)"
# The names of lists that cover a whole folder, and the spellings to ask a web server for.
FOLDER_LIST = re.compile(
    rf"(?i)(?:{_WORD}sums?|checksums?)(?:\.txt|\.{_WORD})?|manifest-{_WORD}\.txt"
)
USUAL_NAMES = (
    *("SHA224SUMS", "SHA384SUMS", "B2SUMS", "CHECKSUMS", "checksums.txt"),
    *("sha256sum.txt", "md5sum.txt", "checksums.sha256", "checksums.md5"),
    *(
        name
        for word in ("sha256", "sha512", "sha1", "md5")
        for name in (
            f"{word.upper()}SUMS",
            f"{word.upper()}SUMS.txt",
            f"{word}sums.txt",
            f"manifest-{word}.txt",
        )
    ),
)
# The name of a list that lies beside the file that it is named after.
SIDECAR = re.compile(rf"(?is)(.+)\.{_WORD}(?:sums?)?")
_BAGIT = re.compile(rf"(?:tag)?manifest-{_WORD}\.txt")
_BLAKE2 = re.compile(r"(?i)\bb2(?:sums?)?(?:\.txt)?$")

_TAGGED = re.compile(r"(?s)([A-Z][\w/-]{1,15}) ?\((.*)\)[ \t]*=[ \t]*([0-9A-Fa-f]+)[ \t]*")
_UNTAGGED = re.compile(r"(?s)([0-9A-Fa-f]{16,})(?:[ \t](.*))?")
_ESCAPES = {"\\\\": "\\", "\\n": "\n", "\\r": "\r"}
_BY_DIGITS = {fields.DIGITS[name]: name for name in fields.DIGITS if name.startswith(("md", "sha"))}
_STANDARD_INPUT = ("", "-", "stdin")
_SIGNED, _SIGNATURE = "-----BEGIN PGP SIGNED MESSAGE-----", "-----BEGIN PGP SIGNATURE-----"
_log = logging.getLogger(__name__)


class Checksum(NamedTuple):
    path: str
    algorithm: str
    digest: str
    where: str


def recognises(line: str) -> bool:
    bare = line.lstrip(" \t").removeprefix("\\")
    return bool(_TAGGED.fullmatch(bare) or _UNTAGGED.fullmatch(bare))


def has_list_name(name: str) -> bool:
    return bool(FOLDER_LIST.fullmatch(name) or SIDECAR.fullmatch(name))


def parse(chunks: Iterable[bytes], list_path: str) -> Sequence[Checksum]:
    """The lines of the list at `list_path`, with their paths from the same folder as that."""
    entries, spaced = Spool[Checksum](), None
    for count, entry in enumerate(_written(_without_signature(chunks), list_path), 1):
        text.require_room(entries=count)
        spaced = spaced or (entry if entry.path[-1:] in (" ", "\t") else None)
        entries.append(_placed(entry, list_path))
    if not entries:
        raise ManifestError("it names no files")
    if spaced:
        _log.warning(
            "%s, %s: the name %r ends in a space, which is part of it, as for `sha256sum -c`.",
            list_path,
            spaced.where,
            spaced.path,
        )
    return entries


def usable_lines(chunks: Iterable[bytes], list_path: str) -> Sequence[Checksum]:
    """As `parse`, for a file that need not be a list: what is no checksum of a path is skipped."""
    entries = Spool[Checksum]()
    with suppress(ManifestError):
        for entry in _written(_without_signature(chunks), list_path, is_strict=False):
            with suppress(ManifestError):
                entries.append(_placed(entry, list_path))
    return entries


def read(lists: Mapping[str, Sequence[Checksum]], context: ReadContext) -> Manifest:
    """Every file that any of the lists names, each with all its digests, the best first."""
    listed = (
        (path, algorithm, digest, f"{where} of {list_path}" if len(lists) > 1 else where)
        for list_path, entries in lists.items()
        for path, algorithm, digest, where in entries
        # `sha256sum * > SHA256SUMS` names the list itself, with a digest that cannot be right.
        if path not in lists
    )
    by_path = groupby(sorted_spool(listed, itemgetter(0)), itemgetter(0))
    if not (items := Spool(_item(path, entries) for path, entries in by_path)):
        raise ManifestError("it names no files")
    fields.require_distinct(item.path for item in items)
    return Manifest("checksums", context.host, lines.created_of(items), items, context.data_urls)


def _item(path: str, entries: Iterable[tuple[str, str, str, str]]) -> Item:
    known: dict[str, tuple[str, str]] = {}
    for _, algorithm, digest, where in entries:
        first, first_at = known.setdefault(algorithm, (digest, where))
        if first != digest:
            raise ManifestError(f"{first_at} and {where} give {path!r} different checksums")
    digests = tuple([(name, known[name][0]) for name in fields.DIGITS if name in known])
    return cross_checked(Item(path, (SourceObject(path, None, digests),)), digests[1:]).identified()


def _written(
    numbered: Iterable[tuple[str, str]], list_path: str, is_strict: bool = True
) -> Iterator[Checksum]:
    """A list of one file is for the file beside it, whatever that was called where it was made."""
    list_name = posixpath.basename(list_path)
    written = _entries(numbered, list_name, is_strict)
    first = list(islice(written, 2))
    if len(first) == 1 and (sidecar := SIDECAR.fullmatch(list_name)):
        name = first[0].path
        if name in _STANDARD_INPUT or posixpath.basename(name) == sidecar[1]:
            first = [first[0]._replace(path=sidecar[1])]
    return chain(first, written)


def _placed(entry: Checksum, list_path: str) -> Checksum:
    folder, path = list_path.rpartition("/")[0], fields.path(entry.path, entry.where)
    return Checksum(f"{folder}/{path}" if folder else path, *entry[1:])


def _without_signature(chunks: Iterable[bytes]) -> Iterator[tuple[str, str]]:
    """The lines of a list that `gpg --clearsign` has wrapped. The signature is not checked."""
    is_signed = False
    for where, line in lines.numbered(chunks):
        if line == _SIGNED:
            is_signed = True
        elif is_signed and line == _SIGNATURE:
            return
        elif not (is_signed and line.startswith("Hash: ")):
            yield where, line


def _entries(
    numbered: Iterable[tuple[str, str]], list_name: str, is_strict: bool
) -> Iterator[Checksum]:
    """Each line's path is as it is written."""
    is_bag = _BAGIT.fullmatch(list_name)
    by_digits = _BY_DIGITS | ({128: "blake2b"} if _BLAKE2.search(list_name) else {})
    has_marks = None  # whether " " or "*" precedes each name; the first line decides

    def entry(where: str, line: str) -> Checksum:
        nonlocal has_marks
        bare = line.lstrip(" \t")
        is_escaped, bare = bare.startswith("\\"), bare.removeprefix("\\")
        if untagged := _UNTAGGED.fullmatch(bare):
            digest, name = untagged[1], untagged[2] or ""
            if not (algorithm := by_digits.get(len(digest))):
                raise ManifestError(
                    f"{where} has a checksum of {len(digest)} digits, which is neither MD5, SHA-1 "
                    "nor SHA-2"
                )
            is_marked = len(name) > 1 and name[0] in " *"
            has_marks = is_marked if has_marks is None else has_marks
            if is_bag:
                name = _bagit_name(name)
            elif has_marks and is_marked:
                name = name[1:]
        elif tagged := _TAGGED.fullmatch(bare):
            algorithm, name, digest = fields.algorithm(tagged[1], where), tagged[2], tagged[3]
            fields.digest(digest, f"{where}: the checksum", algorithm, fields.DIGITS[algorithm])
        else:
            raise ManifestError(f"{where} is not a checksum and a name, as `sha256sum` writes them")
        name = _unescaped(name, where) if is_escaped else name
        return Checksum(name, algorithm, digest.lower(), where)

    for where, line in numbered:
        try:
            yield entry(where, line)
        except ManifestError:
            if is_strict:
                raise


def _bagit_name(written: str) -> str:
    """RFC 8493 encodes only "%" and the ends of lines."""
    name = written.lstrip(" \t").removeprefix("*")
    return re.sub("(?i)%(25|0a|0d)", lambda code: unquote(code[0]), name)


def _unescaped(name: str, where: str) -> str:
    try:
        return re.sub(r"(?s)\\.?", lambda escape: _ESCAPES[escape[0]], name)
    except KeyError:
        raise ManifestError(rf"{where} has an escape other than \\, \n and \r") from None
